"""Run-once keys, fingerprints and results, as the library stores them."""

import dataclasses
import datetime
import decimal
import json
import uuid
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from . import _native
from ._module import native

Key: TypeAlias = str | int | uuid.UUID


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of a run-once call."""

    value: Any
    """The work's result as read back from JSON, so the first caller gets what later ones do."""
    replayed: bool
    """Whether an earlier call ran the work."""


@dataclasses.dataclass(frozen=True)
class Record:
    """What is known about a run-once key."""

    state: Literal["running", "interrupted", "finished"]
    value: Any
    """The result, once the work has finished."""


@dataclasses.dataclass(frozen=True)
class Unwritable:
    """In place of JSON. The library decides what follows from that."""

    reason: str


Settings: TypeAlias = Callable[[], _native.Once]


def settings(scope: str, key: Key, fingerprint: object, **options: Any) -> Settings:
    text, request = _key_text(key), _encode_fingerprint(fingerprint)
    return lambda: native.Once(scope, text, request, **options)


def _key_text(key: Key) -> str:
    if isinstance(key, bool) or not isinstance(key, Key):
        raise TypeError(f"a run-once key is a str, an int or a UUID, not {key!r}")
    return key if isinstance(key, str) else str(key)


def encode_result(value: object) -> str | Unwritable:
    return _encode(value, _plain)


def _encode_fingerprint(request: object) -> str | Unwritable | None:
    # Bytes are a list of numbers in Rust too.
    def plain(value: object) -> object:
        return list(value) if isinstance(value, bytes) else _plain(value)

    text = None if request is None else _encode(request, plain)
    if isinstance(text, str):
        numbers: list[str] = []
        json.loads(text, parse_int=numbers.append)
        # The library would round it, and take two requests for one.
        if not all(-(2**63) <= int(number) < 2**64 for number in numbers):
            return Unwritable("an integer has more than 64 bits: give it as a string")
    return text


def outcome(result: object, replayed: bool) -> Outcome:
    return Outcome(_decode(result), replayed)


def record(found: tuple[Any, str | None] | None) -> Record | None:
    return None if found is None else Record(found[0], _decode(found[1]))


def _decode(result: object) -> Any:
    return json.loads(result) if isinstance(result, str) else None


def _encode(value: object, plain: Callable[[object], object]) -> str | Unwritable:
    try:
        return json.dumps(value, default=plain, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        return Unwritable(str(error))


def _plain(value: object) -> object:
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
