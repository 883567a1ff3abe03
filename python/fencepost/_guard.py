"""Locks that a thread holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _connections, _exchange
from ._blocking import wait, wait_at_most
from ._holding import BaseGuard, BaseHeld, judge_release
from ._options import Duration
from .errors import Error, Lost

if TYPE_CHECKING:
    from typing_extensions import Self


class Held(BaseHeld):
    """A view of a lock that is held, which cannot release it."""

    def fence(self, connection: object, *, idle_timeout: Duration | None = None) -> None:
        """Have the database refuse this transaction if a later holder has been there.

        Call it first in the transaction, and commit before the lock is released.

        Args:
            connection: Any that `fencepost.transaction` takes.
            idle_timeout: PostgreSQL ends the transaction if it sends nothing for this long, so
                that a holder which freezes does not block its successor.

        Raises:
            Lost: Nothing that the transaction wrote or goes on to write can commit.
            Invalid: The lock is shared, or the connection is under autocommit.
        """
        request = self._fence_request(idle_timeout)
        _exchange.perform_now(_connections.adapt(connection), request)

    def wait_lost(self, timeout: Duration | None = None) -> bool:
        """Wait until the lock is lost or released, and say whether that happened in time."""
        try:
            wait_at_most(self._held.lost(), timeout)
        except Lost:
            return True
        return False


class Guard(BaseGuard, Held):
    """A lock that is held, and renewed in the background until it is released.

    As a context manager it releases at the end of the block. Nothing can stop a block from
    outside, so one whose lock was lost runs to its end, and then raises `Lost`.
    """

    def of(self, name: str) -> Held:
        """One of the locks of `lock_all`, for its token or stamp."""
        return Held(self._held.of(name))

    def release(self) -> None:
        """Release the lock, and wait for the store to confirm it. A second call does nothing.

        Raises:
            Lost: The work under the lock may have overlapped another holder's.
            Unreachable: It was held throughout, and the release goes on in the background.
        """
        wait(self._give_up().release())

    def downgrade(self) -> None:
        """Turn a write lock into a read lock, with no gap. If that fails, it is released."""
        call = self._guard.downgrade()
        self._give_up()
        self._keep(wait(call))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self.release()
        except Error as failure:
            judge_release(failure, error is not None)
