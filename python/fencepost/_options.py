"""The keyword arguments that several calls share."""

import os
from datetime import timedelta
from typing import TypeAlias, TypedDict

from . import _native
from ._module import native

Duration: TypeAlias = float | timedelta
"""Seconds, or a timedelta."""


class Owner:
    """An identity whose locks nest instead of waiting for each other. Pass it as `owner=`."""

    def __init__(self) -> None:
        self._owners: dict[int, _native.Owner] = {}

    def _in_this_process(self) -> _native.Owner:
        return self._owners.setdefault(os.getpid(), native.Owner())


class HoldOptions(TypedDict, total=False):
    """Of every call that takes a lock. `Mutex.lock` explains them."""

    label: str | None
    expire_after: Duration | None
    owner: Owner | None


class WaitOptions(HoldOptions, total=False):
    """Of every call that waits for a lock."""

    timeout: Duration | None
    max_waiters: int | None


class OnceOptions(TypedDict, total=False):
    """Of run-once on a store. `Client.once` explains them."""

    keep: Duration | None
    timeout: Duration | None
    every: Duration | None
    retry_interrupted: bool
