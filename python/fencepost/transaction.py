"""The row lock, the fence and run-once inside a transaction that you begin and commit.

`connection` is one of psycopg, psycopg2, PyMySQL, mysqlclient or sqlite3, Django's `connection`,
or a SQLAlchemy connection or session. Under autocommit with no transaction open, each call raises
`Invalid`. Any may raise `RetryTransaction`: roll back, and run the transaction again.
"""

from collections.abc import Callable

from . import _results, _work
from ._connections import adapt
from ._exchange import perform_now
from ._module import native
from ._options import Duration
from ._results import Key, Outcome, Record
from .errors import Busy

__all__ = ["Once", "create_tables", "fence", "lock", "once", "schema", "try_lock"]


def lock(connection: object, name: str, *, timeout: Duration | None = None) -> None:
    """Lock `name` until the transaction ends. Take it before you read anything.

    It has nothing to do with `Client.mutex` of the same name. After `timeout` it raises `Busy`.
    """
    perform_now(adapt(connection), native.Request.lock(name, timeout))


def try_lock(connection: object, name: str) -> bool:
    """Take the `lock` unless another transaction has it, and say whether it did."""
    try:
        lock(connection, name, timeout=0)
    except Busy:
        return False
    return True


def fence(connection: object, stamp: str, *, idle_timeout: Duration | None = None) -> None:
    """`Held.fence` for code that has only the guard's `stamp`. Take it only from those you trust."""
    perform_now(adapt(connection), native.Request.fence_stamp(stamp, idle_timeout))


class Once:
    """One key's work, from `once`."""

    def __init__(self, connection: object, settings: _results.Settings) -> None:
        self._connection = connection
        self._settings = settings

    def run(self, work: Callable[[], object]) -> Outcome:
        """Run `work` in a savepoint and record its result as JSON, or give the recorded one.

        An exception from `work` undoes its writes and records nothing, so the key runs again.
        """
        _work.require_plain(work)

        async def run_work() -> object:
            return _work.finished(work())

        request = native.Request.run(self._settings())
        return _results.outcome(*perform_now(adapt(self._connection), request, run_work))

    def record(self) -> Record | None:
        """The key's record as this transaction sees it."""
        return _results.record(
            perform_now(adapt(self._connection), native.Request.record(self._settings()))
        )

    def forget(self) -> bool:
        """Remove the key's record, so that the work runs again, and say whether there was one."""
        return bool(perform_now(adapt(self._connection), native.Request.forget(self._settings())))


def once(
    connection: object,
    scope: str,
    key: Key,
    *,
    fingerprint: object = None,
    keep: Duration | None = None,
    timeout: Duration | None = None,
) -> Once:
    """Work whose record commits with its writes, so that they apply exactly once for this `key`.

    The work runs again after a rollback, so keep calls to other services out of it.

    Args:
        fingerprint: The request. The same key with another raises `FingerprintMismatch`.
        keep: How long the record is kept. By default, for good.
        timeout: Raise `Busy` after waiting this long for another transaction that has the key.
    """
    return Once(connection, _results.settings(scope, key, fingerprint, keep=keep, timeout=timeout))


def create_tables(connection: object) -> None:
    """Make this module's tables if they are missing. On MySQL that commits the transaction.

    PostgreSQL and SQLite otherwise make them in the first transaction that needs them.
    """
    perform_now(adapt(connection), native.Request.create_tables())


def schema(dialect: str) -> str:
    """The SQL of all fencepost's tables and its routine, for "postgres", "mysql" or "sqlite"."""
    return native.schema(dialect)
