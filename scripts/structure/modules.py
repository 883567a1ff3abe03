"""Reads a Rust crate far enough to tell which of its files uses which.

A file uses another if it has a path to an item there, in a `use` or anywhere else. A re-export
counts as the file that it leads to. Calling a method does not count, and neither does test code.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ItemPath = tuple[str, ...]

NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \bb?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
FOR_TESTS = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]")
MODULE = re.compile(r"\bmod\s+(\w+)\s*([;{])")
USE = re.compile(r"\buse\s+([^;<]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


@dataclass
class Module:
    file: Path
    # What each `use` brings in, by the name that it gets here.
    imports: dict[str, ItemPath] = field(default_factory=dict)
    # Every path in it, with its line.
    paths: list[tuple[ItemPath, int]] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class Use:
    user: Path
    used: Path
    line: int


def blank(text: str) -> str:
    """Keeps offsets and line numbers."""
    return re.sub(r"[^\n]", " ", text)


def code_of(file: Path) -> str:
    """The file without its comments and literals."""
    return NOT_CODE.sub(lambda found: blank(found[0]), file.read_text())


def end_of_item(code: str, start: int) -> int:
    depth = 0
    for at in range(start, len(code)):
        depth += (code[at] in "{([") - (code[at] in "})]")
        if depth < 0:
            return at
        if depth == 0 and code[at] in ";}":
            return at + 1
    return len(code)


def without(code: str, start: int, end: int) -> str:
    return code[:start] + blank(code[start:end]) + code[end:]


def leaves(tree: str) -> Iterator[tuple[str, ItemPath]]:
    """The names and paths in a `use`, such as `a::{b, c::{self, d as e}}`."""
    prefixes: list[ItemPath] = [()]
    path: ItemPath = ()
    for token in re.findall(r"\w+\s+as\s+\w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                words = path[-1].split()
                whole = prefixes[-1] + path[:-1] + (() if words[0] == "self" else (words[0],))
                yield (words[-1] if len(words) > 1 else whole[-1]), whole
            path = ()
            if token == "}":
                prefixes.pop()
        else:
            path += (token,)


class Crate:
    def __init__(self, root: Path) -> None:
        self.modules: dict[ItemPath, Module] = {}
        self._read((), root, root.parent)

    def _read(self, name: ItemPath, file: Path, folder: Path) -> None:
        code = code_of(file)
        while found := FOR_TESTS.search(code):
            code = without(code, found.start(), end_of_item(code, found.end()))
        self._parse(name, file, folder, code)

    def _parse(self, name: ItemPath, file: Path, folder: Path, code: str) -> None:
        module = self.modules[name] = Module(file)
        while found := MODULE.search(code):
            child, end = found[1], end_of_item(code, found.start())
            if found[2] == "{":
                body = blank(code[: found.end()]) + code[found.end() : end - 1]
                self._parse((*name, child), file, folder / child, body)
            for candidate in folder / f"{child}.rs", folder / child / "mod.rs":
                if found[2] == ";" and candidate.exists():
                    self._read((*name, child), candidate, folder / child)
            code = without(code, found.start(), end)
        for found in USE.finditer(code):
            for alias, path in leaves(found[1]):
                module.imports[alias] = path
                module.paths.append((path, code.count("\n", 0, found.start()) + 1))
        code = USE.sub(lambda found: blank(found[0]), code)
        for found in PATH.finditer(code):
            path = tuple(found[0].split("::"))
            module.paths.append((path, code.count("\n", 0, found.start()) + 1))

    def _resolve(self, start: ItemPath, path: ItemPath, hops: int = 0) -> ItemPath | None:
        """The module that defines what `path` names in `start`, unless another crate does."""
        here = start
        for index, segment in enumerate(path):
            imported = self.modules[here].imports.get(segment)
            if segment == "crate":
                here = ()
            elif segment == "super":
                here = here[:-1]
            elif (*here, segment) in self.modules:
                here = (*here, segment)
            elif imported and segment != "*" and imported[0] != segment and hops < 16:
                return self._resolve(here, imported + path[index + 1 :], hops + 1)
            elif segment != "self":
                return here if index > 0 else None
        return here

    def uses(self) -> list[Use]:
        """One for each pair of files, at the first line that shows it."""
        first: dict[tuple[Path, Path], int] = {}
        for name, module in self.modules.items():
            for path, line in module.paths:
                target = self._resolve(name, path)
                if target is not None and self.modules[target].file != module.file:
                    pair = (module.file, self.modules[target].file)
                    first[pair] = min(line, first.get(pair, line))
        return sorted(Use(user, used, line) for (user, used), line in first.items())
