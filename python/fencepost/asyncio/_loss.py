"""Cancelling a block of code when its lock is lost."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

from .._native import Held
from ..errors import Lost
from ._waiting import switchboard


class LossWatch:
    """It cancels only a task that is suspended in the block, so nothing after the block is hit."""

    def __init__(self) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._loss: Lost | None = None
        self._stop: Callable[[], None] | None = None
        self._earlier_cancellations = 0

    def enter(self, held: Held) -> None:
        self._task = asyncio.current_task()
        if sys.version_info >= (3, 11) and self._task is not None:
            self._earlier_cancellations = self._task.cancelling()
        self.follow(held)

    def follow(self, held: Held) -> None:
        """Watch `held`, if a block is open. It raises if that is lost already."""
        self.stop()
        if (task := self._task) is None:
            return
        board, call = switchboard(), held.lost()
        number = next(board.numbers)

        def look() -> None:
            try:
                call.poll(board.doorbell, number)
            except Lost as loss:
                self.stop()
                self._loss = loss
                task.cancel()

        def stop() -> None:
            call.cancel()
            del board.callbacks[number]

        call.poll(board.doorbell, number)
        board.callbacks[number], self._stop = look, stop

    def stop(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()

    def excuse_current_task(self) -> None:
        """It has been told of the loss, and a cancellation would only cut its rollback short."""
        if self._task is asyncio.current_task():
            self.stop()

    def leave(self, error: object) -> None:
        """Raises `Lost` in place of a cancellation that was ours alone."""
        self.stop()
        task, loss, self._task, self._loss = self._task, self._loss, None, None
        if task is None or loss is None:
            return
        if sys.version_info >= (3, 11) and task.uncancel() > self._earlier_cancellations:
            return
        if isinstance(error, asyncio.CancelledError):
            raise loss from None
