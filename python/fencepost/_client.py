"""The client for threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec

from . import _faces, _work
from ._blocking import wait
from ._guard import Guard
from ._locks import Election, Mutex, RwLock, Semaphore
from ._once import Once
from ._options import Duration, OnceOptions, WaitOptions
from ._results import Key, settings
from ._session import Session
from .status import Participant, Status

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")


class Client:
    """A connection to one store, and the thread that renews its locks.

    Make one and share it between threads. It connects at its first use, and anew in a forked child.

    Args:
        url: `redis://`, `zk://`, `postgres://`, `mysql://`, `local:` for one host, or `memory:`.
        lease: How long the store keeps this client's locks after it last heard from it. The
            default is 15 seconds, and 40 on ZooKeeper. It does not limit how long a lock is held.
        namespace: Keeps these names apart from those of other namespaces on the same store.
    """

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

    def lock_all(self, names: Iterable[str], **options: Unpack[WaitOptions]) -> Guard:
        """Lock the mutexes of all these names or of none, in an order that cannot deadlock.

        The options are those of `Mutex.lock`.
        """
        return Guard(self._session, wait(_faces.lock_all(self._session, names, options)))

    def once(
        self, scope: str, key: Key, *, fingerprint: object = None, **options: Unpack[OnceOptions]
    ) -> Once:
        """Work that is to run once for this `key`. The `scope` names the kind of work.

        Args:
            fingerprint: The request. The same key with another raises `FingerprintMismatch`.
            keep: How long the result is kept, a week by default.
            timeout: Raise `Busy` after waiting this long for another caller's run.
            every: Let the key succeed once in each such period.
            retry_interrupted: After an interruption run the work again, perhaps doing it twice.
        """
        return Once(self._session, settings(scope, key, fingerprint, **options))

    def run_once(
        self,
        scope: str,
        *,
        key: Callable[..., Key],
        fingerprint: Callable[..., object] | None = None,
        **options: Unpack[OnceOptions],
    ) -> Callable[[Callable[P, object]], Callable[P, Any]]:
        """`once` as a decorator. `key` and `fingerprint` are given the function's arguments.

        The function then gives the outcome's value, whichever call ran it.
        """

        def decorate(function: Callable[P, object]) -> Callable[P, Any]:
            _work.require_plain(function)

            @functools.wraps(function)
            def once(*args: P.args, **kwargs: P.kwargs) -> Any:
                request = fingerprint(*args, **kwargs) if fingerprint else None
                call = self.once(scope, key(*args, **kwargs), fingerprint=request, **options)
                return call.run(lambda _: function(*args, **kwargs)).value

            return once

        return decorate

    def status(self, name: str) -> Status:
        """Who holds a name and who waits for it, other libraries' clients included."""
        return wait(self._session.client().status(name))

    def statuses(self, prefix: str = "") -> list[Status]:
        """The status of each name with this prefix that a fencepost client holds or waits for."""
        return wait(self._session.client().statuses(prefix))

    def break_lock(self, name: str, token: int, *, now: bool = False) -> Participant | None:
        """Take a lock away from the holder with this token, and give that holder if it held.

        The next in line is granted once the holder has stopped, or its lease has run out. With
        `now` it is granted at once, and only the fence keeps the old holder's writes out.
        """
        return wait(self._session.client().break_lock(name, token, now))

    def ping(self) -> None:
        """Raise unless the store answers and accepts the login."""
        wait(self._session.client().ping())

    def close(self) -> None:
        """Fail the calls that wait, and disconnect. The process's exit does this too.

        Release your guards first: it waits 10 seconds for them, and then raises `Busy`.
        """
        wait(self._session.client().close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()
