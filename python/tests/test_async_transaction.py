"""The fence, the row lock and run-once, on each kind of async connection."""

import asyncio
import contextlib

import asyncpg
import psycopg
import pytest
import sqlalchemy
from databases import Database
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import fencepost
from fencepost import Outcome
from fencepost.asyncio import Client, transaction


@pytest.fixture(params=["asyncpg", "psycopg", "core+asyncpg", "session+asyncpg", "session+psycopg"])
def connect(request, database_urls, committed):
    url, (layer, _, driver) = database_urls["postgres"], request.param.partition("+")

    @contextlib.asynccontextmanager
    async def connect(*, autocommit=False):
        if driver:
            options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
            address = url.replace("postgres:", f"postgresql+{driver}:")
            engine = create_async_engine(address, poolclass=sqlalchemy.NullPool, **options)
            async with engine.connect() if layer == "core" else AsyncSession(engine) as it:
                yield Database(it, it.begin, lambda sql: it.execute(sqlalchemy.text(sql)))
            return
        it = await (
            asyncpg.connect(url)
            if layer == "asyncpg"
            else psycopg.AsyncConnection.connect(url, autocommit=True)
        )
        try:
            yield Database(it, it.transaction, it.execute)
        finally:
            await it.close()

    return connect


def write(db, entry):
    return db.execute(f"INSERT INTO ledger VALUES ('{entry}')")


async def test_a_stale_holder_is_refused(connect, committed, redis_url, successor, name):
    async with Client(redis_url, lease=3600) as client, connect() as db:
        with pytest.raises(fencepost.Lost) as raised:
            async with client.mutex(name).lock() as stale:
                async with db.transaction():
                    await stale.fence(db.connection)
                with successor.mutex(name) as held:
                    async with db.transaction():
                        await transaction.fence(db.connection, held.stamp)
                        await write(db, "successor")
                async with db.transaction():
                    await write(db, "stale")
                    await stale.fence(db.connection)
        assert raised.value.fenced
        async with db.transaction():
            await write(db, "afterwards")
    assert committed("postgres") == ["afterwards", "successor"]


async def test_a_refusal_in_a_nested_transaction_commits_nothing(
    connect, committed, on_redis, successor, name
):
    with on_redis.mutex(name) as stale, successor.mutex(name) as held:
        async with connect() as db:
            async with db.transaction():
                await transaction.fence(db.connection, held.stamp)
            with pytest.raises(Exception) as raised:  # Each driver has its own.
                async with db.transaction():
                    await write(db, "stale")
                    async with getattr(db.connection, "begin_nested", db.transaction)():
                        await transaction.fence(db.connection, stale.stamp)
    error = raised.value
    while not isinstance(error, fencepost.Lost | None):
        error = error.__context__
    assert error.fenced
    assert committed("postgres") == []


async def test_autocommit_is_refused(connect, redis_url, name):
    async with Client(redis_url) as client, client.mutex(name) as held:
        async with connect(autocommit=True) as db:
            with pytest.raises(fencepost.Invalid, match="not in a transaction"):
                await held.fence(db.connection)


async def test_a_row_lock_lasts_until_the_commit(connect, name):
    async with connect() as db, connect() as rival, rival.transaction():
        async with db.transaction():
            await transaction.lock(db.connection, name)
            assert not await transaction.try_lock(rival.connection, name)
        assert await transaction.try_lock(rival.connection, name)


async def test_duplicates_credit_once(connect, committed, name):
    async def callback(number):
        async def credit():
            await write(db, number)
            return number

        async with connect() as db, db.transaction():
            return (await transaction.once(db.connection, "recharge", name).run(credit)).value

    (winner,) = set(await asyncio.gather(*map(callback, range(6))))
    assert committed("postgres") == [str(winner)]
    async with connect() as db, db.transaction():
        once = transaction.once(db.connection, "recharge", name)
        assert (await once.record()).value == winner
        assert await once.forget()


async def test_work_that_is_cancelled_is_undone(connect, committed, name):
    async def work():
        await write(db, "cancelled")
        has_written.set()
        await asyncio.Event().wait()

    has_written = asyncio.Event()
    async with connect() as db, db.transaction():
        once = transaction.once(db.connection, "recharge", name)
        await write(db, "before")
        task = asyncio.create_task(once.run(work))
        await has_written.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await once.run(lambda: 7) == Outcome(7, False)
    assert committed("postgres") == ["before"]


@pytest.mark.parametrize("connect", ["session+asyncpg"], indirect=True)
async def test_work_that_ends_its_sessions_transaction_is_told(connect, name):
    async with connect() as db:
        with pytest.raises(fencepost.Invalid, match="ended the session's transaction"):
            await transaction.once(db.connection, "recharge", name).run(db.connection.commit)


async def test_a_wait_for_a_key_can_be_cancelled(connect, open_database, name):
    async def wait_for_the_key():
        async with connect() as db, db.transaction():
            await transaction.once(db.connection, "recharge", name).run(lambda: 2)

    with open_database("postgres") as holder, holder.transaction():
        fencepost.transaction.once(holder.connection, "recharge", name).run(lambda: 1)
        task = asyncio.create_task(wait_for_the_key())
        while not holder.execute("SELECT 1 FROM pg_locks WHERE NOT granted"):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_blocking_connection_is_refused_without_an_await(open_database):
    async with Client("memory:") as client, client.mutex("a") as held:
        with open_database("sqlite") as db, pytest.raises(TypeError, match=r"held\.stamp"):
            held.fence(db.connection)
