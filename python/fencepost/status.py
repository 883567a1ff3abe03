"""What an onlooker can see of a lock."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Participant:
    """One holder or waiter. A field is None where the store does not know it.

    The texts are as their writer gave them, so escape them before you print them.
    """

    mode: Literal["exclusive", "shared", "permit"]
    token: int | None
    """A holder's fencing token. Waiters have none."""
    host: str | None
    pid: int | None
    user: str | None
    command: str | None
    label: str | None
    limit: int | None
    """A semaphore's limit, as this participant gave it."""
    held_for: float | None
    """Seconds. Until a holder's first renewal, this may include its wait."""
    age: float | None
    """Seconds since it joined the queue."""
    foreign: bool
    """Whether it is a client of another library."""
    broken: bool
    """Whether its lock was broken, so that it only keeps its place until it has stopped."""


@dataclass(frozen=True)
class Status:
    """Who holds a name, and who waits for it, next in line first."""

    name: str
    holders: tuple[Participant, ...]
    waiters: tuple[Participant, ...]


@dataclass(frozen=True)
class Leader:
    """Who led an election when the store was asked. Two terms of one candidate are not equal."""

    value: str
    """What it campaigned with."""
    token: int | None
    """The fencing token of its term. Another library's client may have none."""
    host: str | None
    pid: int | None
