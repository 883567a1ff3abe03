"""How each database driver runs a statement and reports an error.

No driver is imported here: whoever has a connection has imported its driver.
"""

import abc
import contextlib
import importlib
import sys
from collections.abc import Iterable
from typing import Any, cast

from .errors import Invalid


def is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


class Driver(abc.ABC):
    """One connection. `run` is async for all, and never suspends for those that block."""

    dialect: str

    def __init__(self, raw: Any, package: str) -> None:
        self.raw = raw
        self.package = sys.modules[package]

    async def run(self, sql: str) -> list[str]:
        """The first column of each row, as text."""
        with contextlib.closing(self._cursor()) as cursor:
            cursor.execute(sql)
            return _texts(cursor.fetchall() if cursor.description else ())

    def is_own(self, error: BaseException) -> bool:
        """Whether the driver raised it, and not a signal handler or a cancellation."""
        return isinstance(error, self.package.Error)

    @abc.abstractmethod
    def describe(self, error: Any) -> tuple[str | None, str]:
        """The database's code and message. There is no code if the connection failed."""

    def forbid_commit(self) -> None:  # noqa: B027 (On a server, the library's statements do it.)
        """See to it that the open transaction cannot commit."""

    def _cursor(self) -> Any:
        """One whose rows are tuples, whatever the connection's default is."""
        return self.raw.cursor()


class _Postgres(Driver):
    dialect = "postgres"

    def describe(self, error: Any) -> tuple[str | None, str]:
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        return code, str(error).partition("\n")[0]


class _Psycopg2(_Postgres):
    def _cursor(self) -> Any:
        return self.raw.cursor(cursor_factory=self.package.extensions.cursor)


class _Psycopg(_Postgres):
    async def run(self, sql: str) -> list[str]:
        with self.raw.cursor(row_factory=self.package.rows.tuple_row) as cursor:
            cursor.execute(sql, prepare=False)
            return _texts(cursor.fetchall() if cursor.description else ())


class _AsyncPsycopg(_Postgres):
    async def run(self, sql: str) -> list[str]:
        async with self.raw.cursor(row_factory=self.package.rows.tuple_row) as cursor:
            await cursor.execute(sql, prepare=False)
            return _texts(await cursor.fetchall() if cursor.description else ())


class _Asyncpg(_Postgres):
    async def run(self, sql: str) -> list[str]:
        # These give no rows, and so can do with one round trip.
        if sql.startswith(("SAVEPOINT ", "RELEASE ", "ROLLBACK", "DO ")):
            await self.raw.execute(sql)
            return []
        # Unnamed, so that it neither stays on the server nor pushes others out of the cache.
        statement = await self.raw.prepare(sql, name="")
        return _texts(await statement.fetch())

    def is_own(self, error: BaseException) -> bool:
        lost = self.package.PostgresError, self.package.InterfaceError, ConnectionError
        return isinstance(error, lost)


class _MySql(Driver):
    dialect = "mysql"
    _CLIENT_ERRORS = range(2000, 3000)

    def describe(self, error: Any) -> tuple[str | None, str]:
        match error.args:
            case (int(number), str(message)) if number and number not in self._CLIENT_ERRORS:
                return str(number), message
        return None, str(error)

    def _cursor(self) -> Any:
        return self.raw.cursor(importlib.import_module(f"{self.package.__name__}.cursors").Cursor)


class _Sqlite(Driver):
    dialect = "sqlite"
    _CODES_BEFORE_3_11 = (("database is locked", 5), ("database table is locked", 6))

    def __init__(self, raw: Any, package: str) -> None:
        super().__init__(raw, package)
        # By default, sqlite3 would begin the transaction only at the caller's first write.
        is_lazy = raw.isolation_level is not None and getattr(raw, "autocommit", -1) == -1
        if is_lazy and not raw.in_transaction:
            raw.execute(f"BEGIN {raw.isolation_level}")

    def describe(self, error: Any) -> tuple[str | None, str]:
        message = str(error)
        guess = next((code for text, code in self._CODES_BEFORE_3_11 if text in message), 1)
        return str(getattr(error, "sqlite_errorcode", guess)), message

    def forbid_commit(self) -> None:
        """sqlite3 has no commit hook, so an authorizer refuses commits until the rollback."""
        sqlite, is_rolled_back = self.package, False

        def authorize(action: int, verb: str | None, name: str | None, *_: object) -> Any:
            nonlocal is_rolled_back
            if action == sqlite.SQLITE_TRANSACTION:
                is_rolled_back |= verb == "ROLLBACK"
                may_commit = verb == "COMMIT"
            else:
                is_release = action == sqlite.SQLITE_SAVEPOINT and verb == "RELEASE"
                may_commit = is_release and not str(name).startswith("fencepost_")
            return sqlite.SQLITE_DENY if may_commit and not is_rolled_back else sqlite.SQLITE_OK

        if self.raw.in_transaction:
            self.raw.set_authorizer(authorize)

    def _cursor(self) -> Any:
        cursor = self.raw.cursor()
        cursor.row_factory = None
        return cursor


_BLOCKING = (
    ("psycopg", "Connection", _Psycopg),
    ("psycopg2.extensions", "connection", _Psycopg2),
    ("pymysql.connections", "Connection", _MySql),
    ("MySQLdb.connections", "Connection", _MySql),
    ("sqlite3", "Connection", _Sqlite),
)
_ASYNC = (("psycopg", "AsyncConnection", _AsyncPsycopg), ("asyncpg", "Connection", _Asyncpg))


def driver_of(raw: object, *, is_async: bool) -> Driver | None:
    for module, name, driver in _ASYNC if is_async else _BLOCKING:
        if is_a(raw, module, name):
            if module == "psycopg" and cast("Any", raw).pgconn.pipeline_status:
                raise Invalid("the connection is in pipeline mode, where no reply can be read")
            return driver(raw, module.partition(".")[0])
    return None


def _texts(rows: Iterable[Any]) -> list[str]:
    cells = (row[0] for row in rows if row[0] is not None)
    return [cell.decode() if isinstance(cell, bytes | bytearray) else str(cell) for cell in cells]
