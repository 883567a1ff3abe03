"""The kinds of lock, for threads."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _faces, _native, _work
from ._blocking import wait
from ._blocks import OpenBlocks, caller
from ._guard import Guard
from ._native import Call
from ._options import Duration
from ._session import Session
from .errors import Busy
from .status import Leader

P = ParamSpec("P")
R = TypeVar("R")


class _Blocking(_faces.Face[Guard, Guard | None]):
    def _take(self, call: Call[_native.Guard]) -> Guard:
        return Guard(self._session, wait(call))

    def _take_unless_busy(self, call: Call[_native.Guard]) -> Guard | None:
        try:
            return self._take(call)
        except Busy:
            return None


class Mutex(_Blocking, _faces.Mutex[Guard, Guard | None]):
    """A lock with one holder at a time, in the order of asking. It is not re-entrant.

    It is also a context manager and a decorator, both of which wait without a timeout.
    """

    def __init__(self, session: Session, name: str) -> None:
        super().__init__(session, name)
        self._blocks: OpenBlocks[Guard] = OpenBlocks()

    def __enter__(self) -> Guard:
        return self._blocks.enter(caller(), threading.get_ident(), self.lock())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._blocks.leave(caller(), threading.get_ident()).__exit__(kind, error, traceback)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        _work.require_plain(function)

        @functools.wraps(function)
        def locked(*args: P.args, **kwargs: P.kwargs) -> R:
            with self.lock():
                return _work.finished(function(*args, **kwargs))

        return locked


class RwLock(_Blocking, _faces.RwLock[Guard, Guard | None]):
    """A lock for many readers or one writer, in the order of asking, so writers never starve."""


class Semaphore(_Blocking, _faces.Semaphore[Guard, Guard | None]):
    """A lock with up to `limit` permits out at a time, in the order of asking."""


class Election(_Blocking):
    """Candidates lead one at a time, in the order in which they stood."""

    def campaign(self, value: str, *, timeout: Duration | None = None) -> Guard:
        """Wait to lead, until the guard is released. Onlookers see `value`."""
        return Mutex(self._session, self.name).lock(label=value, timeout=timeout)

    def leader(self) -> Leader | None:
        """Who leads now. A leader that has died is named until its lease ends."""
        return wait(self._session.client().leader(self.name))

    def changed(self, known: Leader | None) -> Leader | None:
        """Wait until the leader is other than `known`, and give the new one."""
        return wait(self._session.client().leader_changed(self.name, known))
