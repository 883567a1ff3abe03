"""Running the library's statements on the caller's connection. Every decision is the library's."""

from collections.abc import Awaitable, Callable
from typing import Any

from ._connections import Connection
from ._module import native
from ._native import Exchange, Request
from ._results import encode_result
from .errors import Invalid

Work = Callable[[], Awaitable[object]]

_at_work: dict[int, tuple[Connection, Exchange]] = {}
"""By connection. Calls from inside run-once work join its exchange, which knows its savepoints."""


def perform_now(connection: Connection, request: Request, work: Work | None = None) -> Any:
    """`perform` on a blocking connection, where nothing suspends."""
    try:
        perform(connection, request, work).send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("a call on a blocking connection was suspended")


async def perform(connection: Connection, request: Request, work: Work | None = None) -> Any:
    driver = connection.driver
    outer = _outer_exchange(connection)
    exchange = outer or native.Exchange(driver.dialect, request)
    kind, value, must_roll_back = outer.nest(request) if outer else exchange.start()
    # What Python code raises has to wait until the library has taken back what it had begun.
    interruption: BaseException | None = None
    failure: Exception | None = None

    while kind in ("statement", "work"):
        try:
            if kind == "work" and work is not None:
                step = exchange.worked(encode_result(await _run(connection, exchange, work)))
            else:
                step = exchange.rows(await driver.run(value))
        except GeneratorExit:
            raise
        except BaseException as error:  # noqa: BLE001 (It is raised below.)
            if kind == "work" and isinstance(error, Exception):
                failure, step = error, exchange.worked(None)
            elif kind == "work":
                interruption, step = error, exchange.worked(None)
            elif driver.is_own(error):
                step = exchange.failed(*driver.describe(error), error)
            else:
                interruption, step = error, exchange.failed(None, "interrupted", error)
        kind, value, must_roll_back = step
        if connection.is_given_back():
            raise interruption or Invalid(
                "the work has ended the session's transaction: commit or roll back after `run`"
            ) from failure

    if must_roll_back:
        connection.forbid_commit()
    if interruption is not None:
        raise interruption
    if kind == "failed":
        value.__context__ = failure
        raise value
    if failure is not None:
        raise failure
    return value


def _outer_exchange(connection: Connection) -> Exchange | None:
    outer = _at_work.get(id(connection.driver.raw))
    return None if outer is None or outer[0].is_given_back() else outer[1]


async def _run(connection: Connection, exchange: Exchange, work: Work) -> object:
    key, entry = id(connection.driver.raw), (connection, exchange)
    if _outer_exchange(connection) is None:
        _at_work[key] = entry
    try:
        async with connection.around_work():
            return await work()
    finally:
        if _at_work.get(key) is entry:
            del _at_work[key]
