"""Fails on an import that points upward, a cycle among files, or a dependency that nothing uses."""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modules import Crate, Use, code_of

LIBRARY = Path("crates/fencepost/src")
# Lowest first. Each may use only those before it.
LAYERS = ["base", "sql", "store", "driver", "client", "lock", "once", "transaction", "blocking"]
# Files beside the layers, which only re-export.
FRONT = {"lib.rs", "schema.rs"}
# Every other folder in store/ is a store.
SHARED_BY_STORES = {"tls"}
SCHEMES = LIBRARY / "store/schemes.rs"


def layer_of(file: Path) -> int:
    top = file.relative_to(LIBRARY).parts[0]
    if top in FRONT:
        return len(LAYERS)
    if top not in LAYERS:
        sys.exit(f"{file} is in no layer: move it, or add its layer to {__file__}")
    return LAYERS.index(top)


def store_of(file: Path) -> str | None:
    match file.relative_to(LIBRARY).parts:
        case ("store", folder, _, *_) if folder not in SHARED_BY_STORES:
            return folder
        case _:
            return None


def upward(uses: list[Use]) -> Iterator[str]:
    for use in uses:
        if layer_of(use.used) > layer_of(use.user):
            yield f"{use.user}:{use.line}: uses {use.used}, which is in a higher layer"


def named_stores(uses: list[Use]) -> Iterator[str]:
    for use in uses:
        may_name_any = use.user == SCHEMES or layer_of(use.user) == len(LAYERS)
        if store_of(use.used) not in (None, store_of(use.user)) and not may_name_any:
            yield f"{use.user}:{use.line}: uses {use.used}, but only {SCHEMES} may name a store"


def is_parent(file: Path, other: Path) -> bool:
    is_index = file.name in ("mod.rs", "lib.rs", "main.rs")
    return other.is_relative_to(file.parent if is_index else file.with_suffix(""))


def cycles(uses: list[Use]) -> Iterator[str]:
    """One for each largest set of files that all lead to each other, with its shortest loop.

    A module and the files under it may use each other.
    """
    graph: dict[Path, list[Use]] = {}
    for use in uses:
        if not is_parent(use.user, use.used) and not is_parent(use.used, use.user):
            graph.setdefault(use.user, []).append(use)
    ways = {file: shortest_ways(graph, file) for file in graph}
    sets = {
        frozenset(other for other in ways[file] if file in ways.get(other, {})) for file in graph
    }
    for files in sorted(sorted(files) for files in sets if files):
        loop = min((ways[file][file] for file in files), key=len)
        steps = "".join(f"\n  {use.user}:{use.line}: uses {use.used.name}" for use in loop)
        yield f"a cycle among {', '.join(file.name for file in files)}, such as:{steps}"


def shortest_ways(graph: dict[Path, list[Use]], start: Path) -> dict[Path, list[Use]]:
    ways: dict[Path, list[Use]] = {}
    queue: list[tuple[Path, list[Use]]] = [(start, [])]
    for file, way in queue:
        for use in graph.get(file, []):
            if use.used not in ways:
                ways[use.used] = [*way, use]
                queue.append((use.used, ways[use.used]))
    return ways


def declared(manifest: dict[str, Any], kind: str) -> list[str]:
    tables = [manifest, *manifest.get("target", {}).values()]
    return [name for table in tables for name in table.get(kind, {})]


def unused_dependencies(packages: list[Path], shared: list[str]) -> Iterator[str]:
    """A dependency must be named in src/, and one for tests anywhere in the package."""
    wanted = set()
    for package in packages:
        manifest = tomllib.loads((package / "Cargo.toml").read_text())
        for kind, pattern in ("dependencies", "src/**/*.rs"), ("dev-dependencies", "**/*.rs"):
            code = "".join(code_of(file) for file in package.glob(pattern))
            named = set(re.findall(r"(?<![\w:])(?:::)?(\w+)::", code))
            named.update(re.findall(r"\buse (\w+)", code))
            for name in declared(manifest, kind):
                wanted.add(name)
                if name.replace("-", "_") not in named:
                    yield f"{package}/Cargo.toml: nothing uses {name}, of [{kind}]"
    yield from (f"Cargo.toml: no package uses {name}" for name in shared if name not in wanted)


def findings() -> list[str]:
    workspace = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]
    members = (path for pattern in workspace["members"] for path in Path().glob(pattern))
    packages = sorted(path for path in members if (path / "Cargo.toml").exists())
    roots = (package / "src" / root for package in packages for root in ("lib.rs", "main.rs"))
    uses = {root: Crate(root).uses() for root in roots if root.exists()}
    library = uses[LIBRARY / "lib.rs"]
    return [
        *upward(library),
        *named_stores(library),
        *(cycle for crate in uses.values() for cycle in cycles(crate)),
        *unused_dependencies(packages, workspace["dependencies"]),
    ]


def main() -> None:
    found = findings()
    for line in found:
        print(line)
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
