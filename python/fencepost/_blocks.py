"""The guards of the `with mutex:` blocks that are open."""

from typing import Generic, TypeVar

G = TypeVar("G")


class OpenBlocks(Generic[G]):
    """A mutex can be in several blocks at once, since one that has lost it goes on."""

    def __init__(self) -> None:
        self._blocks: list[tuple[object, G]] = []

    def enter(self, runner: object, guard: G) -> G:
        self._blocks.append((runner, guard))
        return guard

    def leave(self, runner: object) -> G:
        """The runner's own block. A generator's block can end elsewhere than it began."""
        blocks = self._blocks.copy()
        block = next((it for it in reversed(blocks) if it[0] == runner), blocks[0])
        self._blocks.remove(block)
        return block[1]
