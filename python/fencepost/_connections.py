"""Finding the driver under what a caller gives as `connection`, and keeping its ORM in step."""

import contextlib
import importlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from ._drivers import Driver, driver_of, is_a


class Connection:
    """A driver's connection with nothing above it."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    @contextlib.asynccontextmanager
    async def around_work(self) -> AsyncIterator[None]:
        """Lets an ORM know that the writes of run-once work are undone if it raises."""
        yield

    def forbid_commit(self) -> None:
        self.driver.forbid_commit()

    def is_given_back(self) -> bool:
        """Whether the driver's connection has gone back to a pool, and may be someone else's."""
        return False


class _Django(Connection):
    def __init__(self, wrapper: Any) -> None:
        wrapper.validate_thread_sharing()
        wrapper.validate_no_broken_transaction()
        wrapper.ensure_connection()
        super().__init__(_driver(wrapper.connection, is_async=False))
        self._wrapper = wrapper

    @contextlib.asynccontextmanager
    async def around_work(self) -> AsyncIterator[None]:
        with importlib.import_module("django.db.transaction").atomic(self._wrapper.alias):
            yield
            # Or `atomic` would undo the writes in silence, and the key be recorded without them.
            self._wrapper.validate_no_broken_transaction()

    def forbid_commit(self) -> None:
        super().forbid_commit()
        if self._wrapper.in_atomic_block:
            self._wrapper.set_rollback(True)
            # They are gone, and an inner `atomic` that looked for its own would hide our error.
            self._wrapper.savepoint_ids[:] = [None] * len(self._wrapper.savepoint_ids)


class _Session(Connection):
    """SQLAlchemy's session, whose savepoints also flush and expire its objects."""

    def __init__(self, driver: Driver, session: Any, lent: Any, *, is_async: bool) -> None:
        super().__init__(driver)
        self._session = session
        self._lent = lent
        self._is_async = is_async

    def is_given_back(self) -> bool:
        return bool(self._lent.closed)

    @contextlib.asynccontextmanager
    async def around_work(self) -> AsyncIterator[None]:
        savepoint = await self._done(self._session.begin_nested())
        try:
            yield
            await self._done(savepoint.commit())
        except BaseException:
            # If the savepoint is gone, the library finds that too, and knows better why.
            with contextlib.suppress(importlib.import_module("sqlalchemy.exc").SQLAlchemyError):
                await self._done(savepoint.rollback())
            raise

    async def _done(self, call: Any) -> Any:
        return await call if self._is_async else call


def adapt(given: Any) -> Connection:
    if is_a(given, "django.db.backends.base.base", "BaseDatabaseWrapper") or is_a(
        given, "django.utils.connection", "ConnectionProxy"
    ):
        return _Django(given)
    if is_a(given, "sqlalchemy.orm", "Session") or is_a(given, "sqlalchemy.orm", "scoped_session"):
        lent = given.connection()
        session = _Session(adapt(lent).driver, given, lent, is_async=False)
        # Now, since a flush inside our savepoint would be undone behind the session's back.
        given.flush()
        return session
    if is_a(given, "sqlalchemy.engine", "Connection"):
        if not given.in_transaction():
            given.begin()
        given = given.connection.driver_connection
    return Connection(_driver(given, is_async=False))


def adapt_async(given: Any) -> Awaitable[Connection]:
    """It raises at the call, so that blocking code which cannot await is told."""
    asyncio = "sqlalchemy.ext.asyncio"
    if is_a(given, asyncio, "AsyncSession") or is_a(given, asyncio, "async_scoped_session"):
        return _adapt_async_session(given)
    if is_a(given, asyncio, "AsyncConnection"):
        return _adapt_async_connection(given)
    return _ready(Connection(_driver(given, is_async=True)))


async def _ready(connection: Connection) -> Connection:
    return connection


async def _adapt_async_session(session: Any) -> Connection:
    lent = await session.connection()
    connection = await _adapt_async_connection(lent)
    await session.flush()
    return _Session(connection.driver, session, lent, is_async=True)


async def _adapt_async_connection(connection: Any) -> Connection:
    # SQLAlchemy begins asyncpg's transaction only at a statement of its own.
    await connection.exec_driver_sql("SELECT 1")
    raw = await connection.get_raw_connection()
    return Connection(_driver(raw.driver_connection, is_async=True))


def _driver(raw: object, *, is_async: bool) -> Driver:
    if (driver := driver_of(raw, is_async=is_async)) is not None:
        return driver
    if is_async:
        wanted = (
            "a connection of asyncpg or async psycopg, or SQLAlchemy's on one of them. In a thread "
            "with a blocking one, call fencepost.transaction.fence(connection, held.stamp)"
        )
    else:
        wanted = (
            "a connection of psycopg, psycopg2, PyMySQL, mysqlclient or sqlite3, or Django's or "
            "SQLAlchemy's on one of them. An async one needs fencepost.asyncio"
        )
    kind = type(raw)
    raise TypeError(f"fencepost cannot use a {kind.__module__}.{kind.__name__}: give it {wanted}")
