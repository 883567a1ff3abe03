"""The guards of the `with mutex:` blocks that are open."""

import sys
from types import FrameType
from typing import Generic, TypeVar

G = TypeVar("G")


class OpenBlocks(Generic[G]):
    """A mutex can be in several blocks at once, since one that has lost it goes on."""

    def __init__(self) -> None:
        self._blocks: list[tuple[FrameType, object, G]] = []

    def enter(self, frame: FrameType, runner: object, guard: G) -> G:
        self._blocks.append((frame, runner, guard))
        return guard

    def leave(self, frame: FrameType, runner: object) -> G:
        """The frame's own block, since a generator can move between threads or tasks.

        An `ExitStack` leaves from another frame than it entered from, and gets the runner's.
        """
        blocks = self._blocks.copy()
        own = [it for it in blocks if it[0] is frame] or [it for it in blocks if it[1] == runner]
        block = own[-1] if own else blocks[0]
        self._blocks.remove(block)
        return block[2]


def caller() -> FrameType:
    """From `__enter__` and its like, the frame that has the `with` statement."""
    return sys._getframe(1).f_back or sys._getframe(1)
