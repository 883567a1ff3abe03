"""The kinds of lock, for asyncio."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeAlias, TypeVar

from .. import _faces, _native, _work
from .._blocks import OpenBlocks, caller
from .._native import Call
from .._options import Duration
from .._session import Session
from ..errors import Busy
from ..status import Leader
from ._guard import Acquiring, Guard
from ._waiting import wait

P = ParamSpec("P")
R = TypeVar("R")
Trying: TypeAlias = Coroutine[Any, Any, Guard | None]


class _Awaited(_faces.Face[Acquiring, Trying]):
    def _take(self, call: Call[_native.Guard]) -> Acquiring:
        return Acquiring(self._session, call)

    async def _take_unless_busy(self, call: Call[_native.Guard]) -> Guard | None:
        try:
            return await self._take(call)
        except Busy:
            return None


class Mutex(_Awaited, _faces.Mutex[Acquiring, Trying]):
    """As `fencepost.Mutex`, with `async with` and as a decorator of async functions."""

    def __init__(self, session: Session, name: str) -> None:
        super().__init__(session, name)
        self._blocks: OpenBlocks[Guard] = OpenBlocks()

    async def __aenter__(self) -> Guard:
        return self._blocks.enter(caller(), asyncio.current_task(), await self.lock().__aenter__())

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._blocks.leave(caller(), asyncio.current_task()).__aexit__(kind, error, traceback)

    def __call__(self, function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
        _work.require_async(function)

        @functools.wraps(function)
        async def locked(*args: P.args, **kwargs: P.kwargs) -> R:
            async with self.lock():
                return await function(*args, **kwargs)

        return locked


class RwLock(_Awaited, _faces.RwLock[Acquiring, Trying]):
    """As `fencepost.RwLock`."""


class Semaphore(_Awaited, _faces.Semaphore[Acquiring, Trying]):
    """As `fencepost.Semaphore`."""


class Election(_Awaited):
    """As `fencepost.Election`."""

    def campaign(self, value: str, *, timeout: Duration | None = None) -> Acquiring:
        """Wait to lead, until the guard is released. Onlookers see `value`."""
        return Mutex(self._session, self.name).lock(label=value, timeout=timeout)

    async def leader(self) -> Leader | None:
        """Who leads now. A leader that has died is named until its lease ends."""
        return await wait(self._session.client().leader(self.name))

    async def changed(self, known: Leader | None) -> Leader | None:
        """Wait until the leader is other than `known`, and give the new one."""
        return await wait(self._session.client().leader_changed(self.name, known))
