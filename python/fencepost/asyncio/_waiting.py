"""Waiting for native calls in an event loop."""

import asyncio
import itertools
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

from .._module import native
from .._native import Call

T = TypeVar("T")


class Switchboard:
    """A loop's one doorbell, and whom to call back for each number that rings."""

    def __init__(self) -> None:
        self.doorbell = native.Doorbell()
        self.callbacks: dict[int, Callable[[], None]] = {}
        self.numbers = itertools.count()

    def answer(self) -> None:
        for number in self.doorbell.answer():
            if (callback := self.callbacks.get(number)) is not None:
                callback()


_switchboards: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Switchboard]
_switchboards = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_switchboards.clear)


def switchboard() -> Switchboard:
    loop = asyncio.get_running_loop()
    if (board := _switchboards.get(loop)) is None:
        board = _switchboards[loop] = Switchboard()
        loop.add_reader(board.doorbell.fileno(), board.answer)
    return board


async def wait(call: Call[T]) -> T:
    """The task itself takes the result, so no cancellation can fall between the two."""
    board, woken = switchboard(), asyncio.Event()
    number = next(board.numbers)
    board.callbacks[number] = woken.set
    try:
        while (ready := call.poll(board.doorbell, number)) is None:
            await woken.wait()
            woken.clear()
        return ready[0]
    finally:
        call.cancel()
        del board.callbacks[number]
