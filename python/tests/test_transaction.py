"""The fence, the row lock and run-once, on each kind of blocking connection."""

import contextlib
import sqlite3

import django.db
import psycopg
import pytest
import sqlalchemy.orm
from databases import DIALECTS, KINDS
from support import REPOSITORY

import fencepost
from fencepost import Outcome, Record, transaction


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def dialect(kind):
    return kind.partition("-")[2]


@pytest.fixture
def db(open_database, kind, committed):
    with open_database(kind) as db:
        yield db


@pytest.fixture
def stale(on_redis, successor, name, open_database, dialect):
    """A holder that has not heard of its successor, who has fenced."""
    stale = on_redis.mutex(name).lock()
    with successor.mutex(name) as held, open_database(dialect) as db, db.transaction():
        held.fence(db.connection)
    yield stale
    with pytest.raises(fencepost.Lost, match="later holder"):
        stale.release()


def never():
    pytest.fail("the work ran")


def test_a_holder_fences_many_transactions(db, dialect, committed, on_redis, name):
    with on_redis.lock_all([f"{name}'; --%s:x\\", name]) as held:
        with db.transaction():
            held.fence(db.connection, idle_timeout=60)
            db.write("first")
        with db.transaction():
            transaction.fence(db.connection, held.of(name).stamp)
            db.write("second")
    assert committed(dialect) == ["first", "second"]


def test_an_earlier_holders_stamp_is_refused(db, on_redis, name):
    with on_redis.mutex(name) as held:
        stamp = held.stamp
    with on_redis.mutex(name) as held, db.transaction():
        held.fence(db.connection)
    with pytest.raises(fencepost.Lost, match="has seen"), db.transaction():
        transaction.fence(db.connection, stamp)


def test_a_stale_holder_is_refused(db, dialect, committed, stale):
    with pytest.raises(fencepost.Lost) as raised, db.transaction():
        db.write("early")
        stale.fence(db.connection)
    assert raised.value.fenced
    assert stale.remaining == 0
    with db.transaction():
        db.write("afterwards")
    assert committed(dialect) == ["afterwards"]


def test_a_stale_holder_that_ignores_the_refusal_commits_nothing(db, dialect, committed, stale):
    # Whether the write or the commit fails, and with what, is up to the database and its driver.
    with contextlib.suppress(Exception), db.transaction():
        db.write("early")
        with pytest.raises(fencepost.Lost):
            stale.fence(db.connection)
        db.write("late")
    assert committed(dialect) == []


def test_a_refusal_inside_run_once_work_reaches_the_caller(db, dialect, committed, stale, name):
    with pytest.raises(fencepost.Lost), db.transaction():
        db.write("early")
        transaction.once(db.connection, "sale", name).run(lambda: stale.fence(db.connection))
    assert committed(dialect) == []


def test_autocommit_is_refused(open_database, kind, on_redis, name):
    with open_database(kind, autocommit=True) as db, on_redis.mutex(name) as held:
        for call in (
            lambda: held.fence(db.connection),
            lambda: transaction.lock(db.connection, name),
            lambda: transaction.once(db.connection, "recharge", name).run(never),
        ):
            with pytest.raises(fencepost.Invalid, match="not in a transaction"):
                call()


def test_a_row_lock_lasts_until_the_commit(db, open_database, dialect, name):
    with open_database(dialect) as rival:
        with db.transaction():
            transaction.lock(db.connection, name)
            with rival.transaction():
                assert not transaction.try_lock(rival.connection, name)
        with rival.transaction():
            assert transaction.try_lock(rival.connection, name)
            with db.transaction(), pytest.raises(fencepost.Busy):
                transaction.lock(db.connection, name, timeout=0.05)


def test_run_once_commits_with_its_writes(db, dialect, committed, name):
    def once(cents=500):
        return transaction.once(db.connection, "recharge", name, fingerprint={"cents": cents})

    def credit():
        db.write("credit")
        return "it's 100% :done"

    with pytest.raises(KeyError), db.transaction():
        assert not once().run(credit).replayed
        raise KeyError
    with db.transaction():
        assert once().record() is None
        assert once().run(credit) == Outcome("it's 100% :done", False)
    with db.transaction():
        assert once().run(never) == Outcome("it's 100% :done", True)
        assert once().record() == Record("finished", "it's 100% :done")
        with pytest.raises(fencepost.FingerprintMismatch):
            once(501).run(never)
        assert once().forget()
    assert committed(dialect) == ["credit"]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_work_that_raises_is_undone_and_the_rest_stays(db, dialect, committed, name, error):
    def inner():
        db.write("inner")
        raise error

    def outer():
        db.write("outer")
        with pytest.raises(error):
            transaction.once(db.connection, "inner", name).run(inner)
        return transaction.once(db.connection, "inner", name).run(lambda: 7).value

    with db.transaction():
        assert transaction.once(db.connection, "outer", name).run(outer) == Outcome(7, False)
    assert committed(dialect) == ["outer"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_duplicates_in_many_threads_credit_once(open_database, dialect, committed, name, threads):
    def callback(number):
        with open_database(dialect) as db, db.transaction():
            once = transaction.once(db.connection, "recharge", name)
            return once.run(lambda: db.write(number) or number).value

    (winner,) = set(threads.map(callback, range(8)))
    assert committed(dialect) == [str(winner)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_refusal_passes_through_djangos_inner_blocks(open_database, dialect, committed, stale):
    with open_database(f"django-{dialect}") as db, db.transaction():
        db.write("early")
        with pytest.raises(fencepost.Lost), db.transaction():
            stale.fence(db.connection)
    assert committed(dialect) == []


def test_django_drops_the_commit_hooks_of_work_that_is_undone(open_database, name):
    called = []

    def work():
        django.db.transaction.on_commit(lambda: called.append("undone"))
        raise KeyError

    with open_database("django-postgres") as db, db.transaction():
        with pytest.raises(KeyError):
            transaction.once(db.connection, "mail", name).run(work)
        django.db.transaction.on_commit(lambda: called.append("kept"))
    assert called == ["kept"]


def test_work_that_django_rolls_back_unasked_is_not_recorded(open_database, committed, name):
    def work():
        db.write("credit")
        # As `Model.save` does.
        with contextlib.suppress(django.db.IntegrityError):
            with django.db.transaction.mark_for_rollback_on_error():
                db.write("credit")

    with open_database("django-postgres") as db, db.transaction():
        once = transaction.once(db.connection, "recharge", name)
        with pytest.raises(django.db.transaction.TransactionManagementError):
            once.run(work)
        assert once.run(lambda: db.write("again")) == Outcome(None, False)
    assert committed("postgres") == ["again"]


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_connection_that_work_gave_back_to_the_pool_is_left_alone(database_urls, name, ending):
    def work():
        getattr(session, ending)()
        assert transaction.once(other, "other", name).run(lambda: 7).value == 7

    url = database_urls["postgres"].replace("postgres:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, pool_size=1)
    with sqlalchemy.orm.Session(engine) as session, sqlalchemy.orm.Session(engine) as other:
        with pytest.raises(fencepost.Invalid, match="ended the session's transaction"):
            transaction.once(session, "recharge", name).run(work)
        assert transaction.once(other, "other", name).run(never) == Outcome(7, True)
    engine.dispose()


def test_a_sessions_pending_objects_follow_the_work(open_database, committed, name):
    class Base(sqlalchemy.orm.DeclarativeBase):
        pass

    class Entry(Base):
        __tablename__ = "ledger"
        entry = sqlalchemy.orm.mapped_column(sqlalchemy.String, primary_key=True)

    def fail():
        db.connection.add(Entry(entry="undone"))
        raise KeyError

    with open_database("session-postgres") as db, db.transaction():
        once = transaction.once(db.connection, "orm", name)
        db.connection.add(Entry(entry="before"))
        with pytest.raises(KeyError):
            once.run(fail)
        once.run(lambda: db.connection.add(Entry(entry="work")))
    assert committed("postgres") == ["before", "work"]


def test_a_transaction_block_on_an_autocommit_connection_is_taken(open_database, name):
    with open_database("postgres", autocommit=True) as db, db.connection.transaction():
        assert transaction.try_lock(db.connection, name)


def test_pipeline_mode_is_refused(open_database, name):
    with open_database("postgres") as db, db.connection.pipeline():
        with pytest.raises(fencepost.Invalid, match="pipeline"):
            transaction.lock(db.connection, name)


def test_a_record_that_rust_wrote_is_replayed():
    rows = REPOSITORY / "crates/fencepost/tests/fixtures/transaction-v1.sql"
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(transaction.schema("sqlite") + rows.read_text())
        outcome = transaction.once(db, "recharge", "payment-1", fingerprint=100).run(never)
        assert outcome == Outcome("credited", True)
        with pytest.raises(fencepost.FingerprintMismatch):
            transaction.once(db, "recharge", "payment-1", fingerprint=101).run(never)


def test_a_dead_connection_is_unreachable_and_a_cursor_no_connection(open_database, name):
    with open_database("postgres") as db:
        with db.connection.cursor() as cursor, pytest.raises(TypeError, match=r"psycopg\.Cursor"):
            transaction.lock(cursor, name)
    with pytest.raises(fencepost.Unreachable) as raised:
        transaction.lock(db.connection, name)
    assert isinstance(raised.value.__cause__, psycopg.OperationalError)
