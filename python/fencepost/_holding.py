"""What guards have in common under threads and under asyncio."""

import sys
import warnings

from . import _native
from ._log import logger
from ._module import native
from ._options import Duration
from ._session import Session, forget_at_exit, release_at_exit
from .errors import Error, Lost


class BaseHeld:
    def __init__(self, held: _native.Held) -> None:
        self._held = held

    @property
    def token(self) -> int:
        """The fencing token. Each exclusive grant of a name has a greater one than the last."""
        return self._held.token()

    @property
    def stamp(self) -> str:
        """An exclusive grant as one string, by which another process or language can fence."""
        return self._held.stamp()

    @property
    def remaining(self) -> float:
        """For how many seconds the lock is safe if no further renewal gets through."""
        return self._held.remaining()

    def check(self) -> None:
        """Raise `Lost` if the lock can no longer be counted on. This does not ask the store.

        A process can be paused right after a check, so only the fence protects a write.
        """
        self._held.check()

    def _fence_request(self, idle_timeout: Duration | None) -> _native.Request:
        if not isinstance(self._held, native.Held):
            # It is the parent's, from another copy of the module, and this says so.
            self._held.check()
        return native.Request.fence(self._held, idle_timeout)


class BaseGuard(BaseHeld):
    def __init__(self, session: Session, guard: _native.Guard) -> None:
        # So that the fork and exit handlers know of the client while this lives.
        self._session = session
        self._keep(guard)

    def _keep(self, guard: _native.Guard) -> None:
        self._guard = guard
        self._held = guard.held()
        release_at_exit(guard)

    def _give_up(self) -> _native.Guard:
        forget_at_exit(self._guard)
        return self._guard

    def __repr__(self) -> str:
        return f"<fencepost guard with {self.remaining:.1f} s remaining>"

    def __del__(self) -> None:
        if self._guard.is_open() and not sys.is_finalizing():
            self._give_up().release().cancel()
            warnings.warn(
                "a fencepost guard was dropped, which released its lock: "
                "keep it until release(), or use `with`",
                RuntimeWarning,
                stacklevel=2,
            )


def judge_release(failure: Error, block_has_raised: bool) -> None:
    """At the end of a block. Its work is done, so only a loss is worth an exception."""
    if not isinstance(failure, Lost):
        logger.warning("the block has ended, but its lock was not released cleanly: %s", failure)
    elif not block_has_raised:
        raise failure
