"""`fencepost.transaction` for asyncio.

`connection` is one of asyncpg or async psycopg, or SQLAlchemy's async connection or session on
one of them. After a cancellation, roll the transaction back.
"""

from collections.abc import Callable

from .. import _results, _work
from .._connections import adapt_async
from .._exchange import perform
from .._module import native
from .._options import Duration
from .._results import Key, Outcome, Record
from ..errors import Busy

__all__ = ["Once", "create_tables", "fence", "lock", "once", "try_lock"]


async def lock(connection: object, name: str, *, timeout: Duration | None = None) -> None:
    """As `fencepost.transaction.lock`."""
    await perform(await adapt_async(connection), native.Request.lock(name, timeout))


async def try_lock(connection: object, name: str) -> bool:
    """Take the `lock` unless another transaction has it, and say whether it did."""
    try:
        await lock(connection, name, timeout=0)
    except Busy:
        return False
    return True


async def fence(connection: object, stamp: str, *, idle_timeout: Duration | None = None) -> None:
    """As `fencepost.transaction.fence`."""
    await perform(await adapt_async(connection), native.Request.fence_stamp(stamp, idle_timeout))


class Once:
    """One key's work, from `once`."""

    def __init__(self, connection: object, settings: _results.Settings) -> None:
        self._connection = connection
        self._settings = settings

    async def run(self, work: Callable[[], object]) -> Outcome:
        """As `fencepost.transaction.Once.run`, for async work."""
        connection, request = (
            await adapt_async(self._connection),
            native.Request.run(self._settings()),
        )
        return _results.outcome(*await perform(connection, request, lambda: _work.awaited(work())))

    async def record(self) -> Record | None:
        """The key's record as this transaction sees it."""
        connection = await adapt_async(self._connection)
        return _results.record(await perform(connection, native.Request.record(self._settings())))

    async def forget(self) -> bool:
        """Remove the key's record, so that the work runs again, and say whether there was one."""
        connection = await adapt_async(self._connection)
        return bool(await perform(connection, native.Request.forget(self._settings())))


def once(
    connection: object,
    scope: str,
    key: Key,
    *,
    fingerprint: object = None,
    keep: Duration | None = None,
    timeout: Duration | None = None,
) -> Once:
    """As `fencepost.transaction.once`."""
    return Once(connection, _results.settings(scope, key, fingerprint, keep=keep, timeout=timeout))


async def create_tables(connection: object) -> None:
    """As `fencepost.transaction.create_tables`."""
    await perform(await adapt_async(connection), native.Request.create_tables())
