"""Each kind of connection that fencepost takes, behind one face."""

import contextlib
import functools
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import django.conf
import django.db
import psycopg
import psycopg.rows
import psycopg2
import psycopg2.extras
import pymysql
import sqlalchemy
import sqlalchemy.orm

DIALECTS = ["postgres", "mysql", "sqlite"]
KINDS = [
    "psycopg-postgres",
    "psycopg2-postgres",
    "pymysql-mysql",
    "sqlite3-sqlite",
    *(f"{layer}-{dialect}" for layer in ("django", "core", "session") for dialect in DIALECTS),
]
PLAINEST = {"postgres": "psycopg", "mysql": "pymysql", "sqlite": "sqlite3"}


@dataclass
class Database:
    connection: Any
    transaction: Callable[[], contextlib.AbstractContextManager]
    execute: Callable[[str], object]

    def write(self, entry):
        self.execute(f"INSERT INTO ledger VALUES ('{entry}')")


def connect(kind, url, *, autocommit=False):
    """Rows are dicts where a driver offers that, since fencepost must not depend on their form."""
    layer, dialect = kind.split("-")
    if layer == "django":
        return _django(dialect)
    if layer in ("core", "session"):
        return _sqlalchemy(layer, url, autocommit)
    if layer == "psycopg":
        return _plain(
            psycopg.connect(url, autocommit=autocommit, row_factory=psycopg.rows.dict_row)
        )
    if layer == "psycopg2":
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
        connection.autocommit = autocommit
        return _plain(connection)
    if layer == "pymysql":
        login = {key.lower(): value for key, value in _login(url).items()}
        login.update(database=login.pop("name"), ssl_disabled=True)
        cursor = pymysql.cursors.DictCursor
        return _plain(pymysql.connect(**login, autocommit=autocommit, cursorclass=cursor))
    level = None if autocommit else ""
    connection = sqlite3.connect(_login(url)["NAME"], timeout=60, isolation_level=level)
    connection.row_factory = lambda _, row: {"entry": row[0]}
    return _plain(connection)


def configure_django(urls):
    pymysql.install_as_MySQLdb()
    engines = {"postgres": "postgresql", "mysql": "mysql", "sqlite": "sqlite3"}
    databases = {
        dialect: {"ENGINE": f"django.db.backends.{engines[dialect]}", **_login(url)}
        for dialect, url in urls.items()
    }
    django.conf.settings.configure(DATABASES={"default": databases["postgres"], **databases})
    django.setup()


def _login(url):
    parts = urlsplit(url)
    login = {"USER": parts.username, "PASSWORD": parts.password, "NAME": parts.path[1:]}
    return {**login, "HOST": parts.hostname, "PORT": parts.port}


def _execute(connection, sql):
    with contextlib.closing(connection.cursor()) as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else None


@contextlib.contextmanager
def _committing(connection):
    try:
        yield
        connection.commit()
    except BaseException:
        connection.rollback()
        raise


@contextlib.contextmanager
def _plain(connection):
    with contextlib.closing(connection):
        execute = functools.partial(_execute, connection)
        yield Database(connection, lambda: _committing(connection), execute)


@contextlib.contextmanager
def _django(dialect):
    alias = "default" if dialect == "postgres" else dialect
    connection = django.db.connection if alias == "default" else django.db.connections[alias]
    with contextlib.closing(connection):
        execute = functools.partial(_execute, connection)
        yield Database(connection, lambda: django.db.transaction.atomic(alias), execute)


@contextlib.contextmanager
def _sqlalchemy(layer, url, autocommit):
    url = url.replace("postgres:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
    with engine.connect() if layer == "core" else sqlalchemy.orm.Session(engine) as connection:
        yield Database(
            connection,
            lambda: _committing(connection),
            lambda sql: connection.execute(sqlalchemy.text(sql)),
        )
