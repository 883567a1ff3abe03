import asyncio
import contextlib
import functools
import inspect
import uuid
from concurrent.futures import ThreadPoolExecutor

import databases
import pytest
from support import STORES, serve

import fencepost


@pytest.fixture(scope="session")
def url_of():
    """Starts each store when it is first needed."""
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda store: servers.enter_context(serve(store)))


@pytest.fixture(params=STORES)
def url(request, url_of):
    return url_of(request.param)


@pytest.fixture
def redis_url(url_of):
    return url_of("redis")


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def client(url):
    with fencepost.Client(url) as client:
        yield client


@pytest.fixture
def on_redis(redis_url):
    """For what does not depend on the store. Its lease is so long that no test sees a renewal."""
    with fencepost.Client(redis_url, lease=3600) as client:
        yield client


@pytest.fixture
def successor(redis_url):
    """Its grants come later than `on_redis`'s, whose holders hear nothing of them.

    So it is for a holder that is paused just after it has checked its guard.
    """
    with fencepost.Client(f"{redis_url}/1") as client:
        yield client


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{it: pyfuncitem.funcargs[it] for it in inspect.signature(test).parameters}))
    return True


def pytest_terminal_summary(terminalreporter):
    """The line from which scripts/test counts."""
    passed, failed, errors = (
        len(terminalreporter.stats.get(outcome, ())) for outcome in ("passed", "failed", "error")
    )
    verdict = "FAILED" if failed or errors else "ok"
    terminalreporter.write_line(
        f"test result: {verdict}. {passed} passed; {failed + errors} failed"
    )


@pytest.fixture(scope="session")
def database_urls(url_of, tmp_path_factory):
    file = tmp_path_factory.mktemp("sqlite") / "shop.db"
    urls = {"postgres": url_of("postgres"), "mysql": url_of("mysql"), "sqlite": f"sqlite:///{file}"}
    for dialect, url in urls.items():
        with databases.connect(f"{databases.PLAINEST[dialect]}-{dialect}", url) as db:
            with db.transaction():
                fencepost.transaction.create_tables(db.connection)
                db.execute("CREATE TABLE ledger (entry varchar(100) PRIMARY KEY)")
    databases.configure_django(urls)
    return urls


@pytest.fixture(scope="session")
def open_database(database_urls):
    """Connects by kind, or by dialect alone for its plainest driver."""

    def open_database(kind, **options):
        dialect = kind.rpartition("-")[2]
        kind = kind if "-" in kind else f"{databases.PLAINEST[dialect]}-{dialect}"
        return databases.connect(kind, database_urls[dialect], **options)

    return open_database


@pytest.fixture(scope="session")
def onlookers(open_database):
    with contextlib.ExitStack() as stack:
        connect = functools.partial(open_database, autocommit=True)
        yield {it: stack.enter_context(connect(it)) for it in databases.DIALECTS}


@pytest.fixture
def committed(onlookers):
    """Empties the ledgers, and gives a function that reads one from a connection of its own."""
    for db in onlookers.values():
        db.execute("DELETE FROM ledger")
    return lambda dialect: sorted(
        row["entry"] for row in onlookers[dialect].execute("SELECT entry FROM ledger")
    )
