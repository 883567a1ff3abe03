"""The native module that this process may use.

Two stores keep state for the whole process, which a fork breaks and nothing can reset. ZooKeeper's
client has a reactor whose thread is gone. SQLite has a table of file locks that the child does not
hold, so that another process could reset the database under it. If a parent has used either, its
child loads a copy of the module, whose state is fresh.

The classes of two copies do not mix, so no native object is made ahead of its use.
"""

import importlib.machinery
import importlib.util
import os
import shutil
import tempfile
from typing import IO, TYPE_CHECKING, Any

from . import _native
from .errors import StoreError

_SCHEMES_WITH_STATE = ("zk", "local")

_module: Any = _native
_used_by: int | None = None
"""The process whose state `_module` has, if it has any."""
_copies: dict[int, Any] = {}


def note_use(url: str) -> None:
    global _module, _used_by
    if url.strip().lower().startswith(_SCHEMES_WITH_STATE):
        _module, _used_by = _current(), os.getpid()


def _current() -> Any:
    if _used_by is None or _used_by == (pid := os.getpid()):
        return _module
    if pid not in _copies:
        # Of two threads that get here, both use the first one's.
        _copies.setdefault(pid, _load_copy())
    return _copies[pid]


def _load_copy() -> Any:
    try:
        copy, path = _scratch_file()
        with copy, open(_native.__file__, "rb") as original:
            shutil.copyfileobj(original, copy)
            copy.flush()
            loader = importlib.machinery.ExtensionFileLoader(_native.__name__, path)
            spec = importlib.machinery.ModuleSpec(_native.__name__, loader, origin=path)
            module = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
            return module
    except (OSError, ImportError) as error:
        raise StoreError(
            f"this process was forked after ZooKeeper or local: was used, and cannot load the "
            f"copy of fencepost's module that it needs ({error}): use them only after the fork"
        ) from error


def _scratch_file() -> tuple[IO[bytes], str]:
    """With a path that no ancestor has loaded. In memory, since /tmp may be mounted noexec."""
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("fencepost")
        return open(file, "wb"), f"/proc/{os.getpid()}/fd/{file}"
    named = tempfile.NamedTemporaryFile(suffix=".so")  # noqa: SIM115 (The caller closes it.)
    return named, named.name


class _Current:
    def __getattr__(self, name: str) -> Any:
        return getattr(_current(), name)


if TYPE_CHECKING:
    native = _native
else:
    native = _Current()
