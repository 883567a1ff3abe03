"""The kinds of lock, written once for threads and for asyncio.

`G` is what a call that waits gives, and `T` what one that only tries does.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native
from ._module import native
from ._native import Call, Options
from ._options import HoldOptions, Owner, WaitOptions
from ._session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

G = TypeVar("G")
T = TypeVar("T")


class Face(abc.ABC, Generic[G, T]):
    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self.name = name

    @abc.abstractmethod
    def _take(self, call: Call[_native.Guard]) -> G: ...

    @abc.abstractmethod
    def _take_unless_busy(self, call: Call[_native.Guard]) -> T: ...

    def __repr__(self) -> str:
        return f"<fencepost {type(self).__name__} {self.name!r}>"


def _waiting(options: WaitOptions) -> Options:
    return _options(**options)


def _trying(options: HoldOptions) -> Options:
    return _options(timeout=None, max_waiters=0, **options)


def _options(*, owner: Owner | None = None, **others: Any) -> Options:
    if owner is not None and not isinstance(owner, Owner):
        raise TypeError(f"owner must be a fencepost.Owner, not {owner!r}")
    return native.Options(owner=owner._in_this_process() if owner else None, **others)


def lock_all(session: Session, names: Iterable[str], options: WaitOptions) -> Call[_native.Guard]:
    if isinstance(names, str):
        raise TypeError(f"lock_all takes a list of names, not the one name {names!r}")
    return session.client().lock_all(list(names), _waiting(options))


class Mutex(Face[G, T]):
    def lock(self, **options: Unpack[WaitOptions]) -> G:
        """Wait in line for the lock, and give its guard.

        Args:
            timeout: Raise `Busy` after this long, or `Unreachable` if the store is down.
                Without it the call waits, also through outages.
            max_waiters: Raise `Busy` at once if this many of the client's calls wait already.
            label: What the lock is for, shown to whoever asks for its status or finds it busy.
            expire_after: Hold it no longer than this. By default it is renewed until released.
            owner: An `Owner`, whose locks nest. Without one, a second call waits for the first.
        """
        return self._take(self._session.client().lock(self.name, _waiting(options)))

    def try_lock(self, **options: Unpack[HoldOptions]) -> T:
        """Give a guard if nobody holds the lock or waits for it, and otherwise None."""
        return self._take_unless_busy(self._session.client().lock(self.name, _trying(options)))


class RwLock(Face[G, T]):
    def read(self, **options: Unpack[WaitOptions]) -> G:
        """Wait until every earlier writer is done. The options are those of `Mutex.lock`."""
        return self._take(self._session.client().read(self.name, _waiting(options)))

    def write(self, **options: Unpack[WaitOptions]) -> G:
        """Wait until every earlier reader and writer is done."""
        return self._take(self._session.client().write(self.name, _waiting(options)))

    def try_read(self, **options: Unpack[HoldOptions]) -> T:
        """Give a guard if no writer holds or waits, and otherwise None."""
        return self._take_unless_busy(self._session.client().read(self.name, _trying(options)))

    def try_write(self, **options: Unpack[HoldOptions]) -> T:
        """Give a guard if nobody holds or waits, and otherwise None."""
        return self._take_unless_busy(self._session.client().write(self.name, _trying(options)))


class Semaphore(Face[G, T]):
    def __init__(self, session: Session, name: str, limit: int, changing_limit: bool) -> None:
        super().__init__(session, name)
        self.limit = limit
        self._changing_limit = changing_limit

    def acquire(self, *, permits: int = 1, **options: Unpack[WaitOptions]) -> G:
        """Wait for up to 100 permits, all or none. The options are those of `Mutex.lock`.

        Do not call it in a loop to get several: two such callers can deadlock.
        """
        return self._take(self._call(permits, _waiting(options)))

    def try_acquire(self, *, permits: int = 1, **options: Unpack[HoldOptions]) -> T:
        """Give a guard if the permits are free and nobody waits, and otherwise None."""
        return self._take_unless_busy(self._call(permits, _trying(options)))

    def _call(self, permits: int, options: Options) -> Call[_native.Guard]:
        client = self._session.client()
        return client.acquire(self.name, self.limit, self._changing_limit, permits, options)
