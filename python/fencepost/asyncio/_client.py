"""The client for asyncio."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec

from .. import _faces, _work
from .._options import Duration, OnceOptions, WaitOptions
from .._results import Key, settings
from .._session import Session
from ..status import Participant, Status
from ._guard import Acquiring
from ._locks import Election, Mutex, RwLock, Semaphore
from ._once import Once
from ._waiting import wait

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")


class Client:
    """As `fencepost.Client`. It is tied to no event loop, so it can be made at import."""

    def __init__(
        self, url: str, *, lease: Duration | None = None, namespace: str | None = None
    ) -> None:
        self._session = Session(url, lease, namespace)

    def mutex(self, name: str) -> Mutex:
        """The mutex of this name, which has 1 to 512 bytes."""
        return Mutex(self._session, name)

    def rwlock(self, name: str) -> RwLock:
        """The read-write lock of this name. A mutex of the same name counts as a writer."""
        return RwLock(self._session, name)

    def semaphore(self, name: str, limit: int, *, changing_limit: bool = False) -> Semaphore:
        """The semaphore of this name. Its users must agree on the limit, or allow it to change."""
        return Semaphore(self._session, name, limit, changing_limit)

    def election(self, name: str) -> Election:
        """The election of this name."""
        return Election(self._session, name)

    def lock_all(self, names: Iterable[str], **options: Unpack[WaitOptions]) -> Acquiring:
        """Lock the mutexes of all these names or of none, in an order that cannot deadlock."""
        return Acquiring(self._session, _faces.lock_all(self._session, names, options))

    def once(
        self, scope: str, key: Key, *, fingerprint: object = None, **options: Unpack[OnceOptions]
    ) -> Once:
        """Work that is to run once for this `key`, as `fencepost.Client.once`."""
        return Once(self._session, settings(scope, key, fingerprint, **options))

    def run_once(
        self,
        scope: str,
        *,
        key: Callable[..., Key],
        fingerprint: Callable[..., object] | None = None,
        **options: Unpack[OnceOptions],
    ) -> Callable[[Callable[P, Awaitable[object]]], Callable[P, Coroutine[Any, Any, Any]]]:
        """As `fencepost.Client.run_once`, for async functions."""

        def decorate(
            function: Callable[P, Awaitable[object]],
        ) -> Callable[P, Coroutine[Any, Any, Any]]:
            _work.require_async(function)

            @functools.wraps(function)
            async def once(*args: P.args, **kwargs: P.kwargs) -> Any:
                request = fingerprint(*args, **kwargs) if fingerprint else None
                call = self.once(scope, key(*args, **kwargs), fingerprint=request, **options)
                return (await call.run(lambda _: function(*args, **kwargs))).value

            return once

        return decorate

    async def status(self, name: str) -> Status:
        """Who holds a name and who waits for it, other libraries' clients included."""
        return await wait(self._session.client().status(name))

    async def statuses(self, prefix: str = "") -> list[Status]:
        """The status of each name with this prefix that a fencepost client holds or waits for."""
        return await wait(self._session.client().statuses(prefix))

    async def break_lock(self, name: str, token: int, *, now: bool = False) -> Participant | None:
        """As `fencepost.Client.break_lock`."""
        return await wait(self._session.client().break_lock(name, token, now))

    async def ping(self) -> None:
        """Raise unless the store answers and accepts the login."""
        await wait(self._session.client().ping())

    async def close(self) -> None:
        """As `fencepost.Client.close`."""
        await wait(self._session.client().close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self.close()
