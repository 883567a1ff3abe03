"""Locks that a task holds."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any

from .. import _connections, _exchange, _native
from .._holding import BaseGuard, BaseHeld, judge_release
from .._options import Duration
from .._session import Session
from ..errors import Error, Lost
from ._loss import LossWatch
from ._waiting import wait

if TYPE_CHECKING:
    from typing_extensions import Self


class Held(BaseHeld):
    """A view of a lock that is held, which cannot release it."""

    def __init__(self, held: _native.Held, watch: LossWatch) -> None:
        super().__init__(held)
        self._watch = watch

    def fence(
        self, connection: object, *, idle_timeout: Duration | None = None
    ) -> Coroutine[Any, Any, None]:
        """As `fencepost.Held.fence`, on any connection that `fencepost.asyncio.transaction` takes."""
        request = self._fence_request(idle_timeout)
        adapting = _connections.adapt_async(connection)

        async def fence() -> None:
            try:
                await _exchange.perform(await adapting, request)
            except Lost:
                self._watch.excuse_current_task()
                raise

        return fence()

    async def wait_lost(self) -> None:
        """Wait until the lock is lost or released."""
        try:
            await wait(self._held.lost())
        except Lost:
            return


class Guard(BaseGuard, Held):
    """A lock that is held, and renewed in the background until it is released.

    Under `async with` it releases at the end of the block. If the lock is lost before, the block
    is cancelled, and raises `Lost`.
    """

    def __init__(self, session: Session, guard: _native.Guard) -> None:
        super().__init__(session, guard)
        self._watch = LossWatch()

    def of(self, name: str) -> Held:
        """One of the locks of `lock_all`, for its token or stamp."""
        return Held(self._held.of(name), self._watch)

    async def release(self) -> None:
        """As `fencepost.Guard.release`. If this is cancelled, the release still goes on."""
        self._watch.stop()
        await wait(self._give_up().release())

    async def downgrade(self) -> None:
        """Turn a write lock into a read lock, with no gap. If that fails, it is released."""
        call = self._guard.downgrade()
        self._watch.stop()
        self._give_up()
        self._keep(await wait(call))
        self._watch.follow(self._held)

    async def __aenter__(self) -> Self:
        try:
            self._watch.enter(self._held)
        except Lost as loss:
            await self.__aexit__(Lost, loss, None)
            raise
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._watch.leave(error)
        finally:
            try:
                await self.release()
            except Error as failure:
                judge_release(failure, error is not None)


class Acquiring(Coroutine[Any, Any, Guard]):
    """A wait for a lock. Await it for the guard, or give it to `async with`."""

    def __init__(self, session: Session, call: _native.Call[_native.Guard]) -> None:
        async def lock() -> Guard:
            return Guard(session, await wait(call))

        self._waiting = lock()

    def __await__(self) -> Generator[Any, None, Guard]:
        return self._waiting.__await__()

    def send(self, value: Any) -> Any:
        return self._waiting.send(value)

    def throw(self, *error: Any) -> Any:
        return self._waiting.throw(*error)

    def close(self) -> None:
        self._waiting.close()

    async def __aenter__(self) -> Guard:
        self._guard = await self._waiting
        return await self._guard.__aenter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._guard.__aexit__(kind, error, traceback)
