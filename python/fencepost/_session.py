"""A client's life in each process: its first use, a fork, and the exit."""

import atexit
import contextlib
import os
import threading
import time
import weakref

from . import _blocking, _log, _native
from ._module import native, note_use
from ._options import Duration
from .errors import Error

EXIT_SECONDS = 2
"""How long the exit waits for the store to confirm the last releases."""

_sessions: dict[int, weakref.ref["Session"]] = {}
_released_at_exit: set[_native.Guard] = set()


class Session:
    """A client's settings, from which each process starts a native client of its own."""

    def __init__(self, url: str, lease: Duration | None, namespace: str | None) -> None:
        self._settings = url, lease, namespace
        self.clients: dict[int, _native.Client] = {}
        # Only to check the settings. A parent that has no thread of ours forks more safely.
        native.Client(*self._settings)
        key = id(self)
        forget = _sessions.pop
        _sessions[key] = weakref.ref(self, lambda _: forget(key, None))

    def client(self) -> _native.Client:
        _log.follow_level()
        pid = os.getpid()
        if pid not in self.clients:
            note_use(self._settings[0])
            # Of two threads that get here, both use the first one's.
            self.clients.setdefault(pid, native.Client(*self._settings))
            _log.start()
        return self.clients[pid]


def release_at_exit(guard: _native.Guard) -> None:
    _released_at_exit.add(guard)


def forget_at_exit(guard: _native.Guard) -> None:
    _released_at_exit.discard(guard)


def _living() -> list[Session]:
    return [session for ref in _sessions.copy().values() if (session := ref()) is not None]


def _leave_parent() -> None:
    for session in _living():
        while session.clients:
            # On `local:`, our copy would keep the parent's locks after its death.
            if (file := session.clients.popitem()[1].liveness_file()) is not None:
                with contextlib.suppress(OSError):
                    os.close(file)


def _finish() -> None:
    _blocking.is_exiting = True
    deadline = time.monotonic() + EXIT_SECONDS
    # A daemon thread works on during the exit, perhaps under a lock that another thread took.
    if not any(it.daemon and it.name != _log.THREAD_NAME for it in threading.enumerate()):
        for guard in _released_at_exit.copy():
            guard.release().cancel()
    # Closing also takes waiters out of their queues, and sends releases that are still on their way.
    for session in _living():
        if (client := session.clients.get(os.getpid())) is not None:
            with contextlib.suppress(Error):
                client.close().wait(max(0, deadline - time.monotonic()))
    _log.flush()


os.register_at_fork(after_in_child=_leave_parent)
atexit.register(_finish)
