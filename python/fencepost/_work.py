"""Checks on the functions that users give us. Each mistake here would otherwise be silent."""

import contextlib
import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .errors import SafeToRetry

T = TypeVar("T")


class NotRun(SafeToRetry, TypeError):
    """The work gave a coroutine, so none of its body has run."""


def require_plain(function: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{function!r} is async: use fencepost.asyncio")
    refuse_generator(function)


def require_async(function: Callable[..., Any]) -> None:
    refuse_generator(function)
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"{function!r} is not async: use fencepost.Client")


def require_attempt_parameter(work: Callable[..., Any]) -> None:
    """Before the key is claimed, since afterwards a TypeError counts as an interruption."""
    try:
        inspect.signature(work).bind(None)
    except TypeError as error:
        raise TypeError(f"the work must take one argument, the attempt: {error}") from None
    except ValueError:
        pass  # Some built-in functions do not tell their signature.


def finished(result: T, not_run: type[TypeError] = TypeError) -> T:
    """The result of work, unless it shows that the work has yet to run."""
    if inspect.iscoroutine(result):
        result.close()
        raise not_run("the work gave a coroutine, which nothing would await: use fencepost.asyncio")
    # What `contextmanager` makes of a generator is one too.
    wrapped = contextlib.ContextDecorator, contextlib.AsyncContextDecorator
    if inspect.isgenerator(result) or inspect.isasyncgen(result) or isinstance(result, wrapped):
        raise TypeError("the work gave a generator, which would run only after its lock is gone")
    return result


async def awaited(result: object, not_run: type[TypeError] = TypeError) -> object:
    return finished(await result if inspect.isawaitable(result) else result, not_run)


def is_own(error: SafeToRetry, started: float) -> bool:
    """Whether no run inside this one has had it, for which alone it would speak."""
    earlier: float = vars(error).get("_fencepost_seen_at", started)
    vars(error)["_fencepost_seen_at"] = time.monotonic()
    return earlier <= started


def refuse_generator(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function!r} is a generator, which runs only after the call has ended")
