"""Each kind of lock, from threads."""

import logging
import os
import pickle
import socket
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
from support import output_of, until

import fencepost


def test_threads_take_turns_and_tokens_rise(client, name, threads):
    mutex, tokens, sold = client.mutex(name), [], 0

    def sell(_):
        nonlocal sold
        with mutex as held:
            before = sold
            tokens.append(held.token)
            time.sleep(0.001)
            sold = before + 1

    list(threads.map(sell, range(48)))
    assert sold == 48
    assert tokens == sorted(set(tokens))


def test_waiters_are_served_in_order(client, name, threads):
    order, waits = [], []

    @client.mutex(name)
    def arrive(number):
        order.append(number)

    with client.mutex(name):
        for number in range(4):
            waits.append(threads.submit(arrive, number))
            until(lambda: len(client.status(name).waiters) == len(waits))
    assert [wait.result() for wait in waits] == [None] * 4
    assert order == [0, 1, 2, 3]


def test_a_busy_lock_names_its_holder(client, name):
    mutex = client.mutex(name)
    with mutex.lock(label="checkout") as held:
        assert mutex.try_lock() is None
        with pytest.raises(TimeoutError) as raised:
            mutex.lock(timeout=0)
        (holder,) = client.status(name).holders
        assert (holder.token, holder.pid, holder.mode) == (held.token, os.getpid(), "exclusive")
        assert 0 <= holder.held_for <= holder.age < 60
        assert not holder.broken
        assert [status.name for status in client.statuses(name)] == [name]
    # As Celery and multiprocessing pass it on.
    busy = pickle.loads(pickle.dumps(raised.value))
    assert (type(busy), busy.name, busy.transient) == (fencepost.Busy, name, True)
    assert [holder.label for holder in busy.holders] == ["checkout"]
    assert client.status(name) == fencepost.Status(name, (), ())


def test_readers_share_and_a_writer_downgrades(client, name):
    config = client.rwlock(name)
    with config.write() as guard:
        assert config.try_read() is None
        guard.downgrade()
        with config.read():
            assert config.try_write() is None
        with pytest.raises(fencepost.Invalid, match="exclusive"):
            _ = guard.stamp
    config.try_write().release()


def test_a_semaphore_counts_permits(client, name):
    exports = client.semaphore(name, 3)
    with exports.acquire(permits=2):
        assert exports.try_acquire(permits=2) is None
        with exports.try_acquire():
            assert exports.try_acquire() is None


def test_lock_all_holds_each_name(client, name):
    with client.lock_all(f"{name}/{it}" for it in "ba") as guard:
        for each in f"{name}/a", f"{name}/b":
            assert client.status(each).holders[0].token == guard.of(each).token
        with pytest.raises(fencepost.Invalid, match=r"of\(name\)"):
            _ = guard.token
    assert client.statuses(name) == []


def test_an_election_passes_the_lead_on(client, name, threads):
    election = client.election(name)
    assert election.leader() is None
    with election.campaign("host-a") as lead:
        first = election.leader()
        assert (first.value, first.token) == ("host-a", lead.token)
        rival = threads.submit(election.campaign, "host-b")
    with rival.result():
        assert election.changed(first).value == "host-b"


def test_a_block_whose_lock_was_broken_raises_lost(client, name):
    with pytest.raises(fencepost.Lost), client.mutex(name).lock() as held:
        assert client.break_lock(name, held.token).token == held.token


def test_a_timeout_ends_the_wait(on_redis, name):
    with on_redis.mutex(name):
        started = time.monotonic()
        with pytest.raises(fencepost.Error) as raised:
            on_redis.mutex(name).lock(timeout=timedelta(seconds=1))
        assert time.monotonic() - started >= 1
        assert raised.value.transient
        until(lambda: not on_redis.status(name).waiters)


def test_a_loss_is_seen_logged_and_hides_no_other_exception(on_redis, name, caplog):
    with pytest.raises(KeyError), on_redis.mutex(name).lock(expire_after=1) as held:
        assert held.wait_lost()
        assert held.remaining == 0
        with pytest.raises(fencepost.Lost, match=name):
            held.check()
        raise KeyError
    (record,) = until(lambda: [it for it in caplog.records if name in it.message])
    assert (record.name, record.levelname) == ("fencepost", "WARNING")
    assert "lock lost" in record.message


def test_debug_lines_follow_the_level(on_redis, name, caplog):
    on_redis.mutex(f"{name}/quiet").lock().release()
    caplog.set_level(logging.DEBUG, "fencepost")
    on_redis.mutex(f"{name}/loud").lock().release()
    until(lambda: any("granted" in it and f"{name}/loud" in it for it in caplog.messages))
    assert f"{name}/quiet" not in caplog.text


def test_a_lock_released_in_its_block_is_no_loss(on_redis, name):
    with on_redis.mutex(name).lock() as guard:
        assert not guard.wait_lost(timeout=0.01)
        guard.release()
        assert on_redis.status(name).holders == ()


def test_a_dropped_guard_warns_and_releases(on_redis, name):
    with pytest.warns(RuntimeWarning, match="dropped"):
        assert on_redis.mutex(name).try_lock()
    until(lambda: not on_redis.status(name).holders)


def test_an_owners_locks_nest(on_redis, name):
    mutex, owner = on_redis.mutex(name), fencepost.Owner()
    with mutex.lock(owner=owner) as outer:
        with mutex.lock(owner=owner) as inner:
            assert inner.token == outer.token
        assert mutex.try_lock() is None


def test_a_block_that_lost_the_mutex_does_not_release_its_successor(on_redis, name, threads):
    mutex, entered, finish = on_redis.mutex(name), threading.Event(), threading.Event()

    def succeed():
        with mutex:
            entered.set()
            finish.wait()

    with pytest.raises(fencepost.Lost), mutex as held:
        on_redis.break_lock(name, held.token, now=True)
        successor = threads.submit(succeed)
        entered.wait()
    assert len(on_redis.status(name).holders) == 1
    finish.set()
    successor.result()


def test_namespaces_keep_names_apart(on_redis, redis_url, name):
    with fencepost.Client(redis_url, namespace="shop") as shop, shop.mutex(name):
        assert on_redis.status(name).holders == ()
        assert len(on_redis.status(f"shop:{name}").holders) == 1


def test_a_client_connects_at_its_first_use():
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        client = fencepost.Client(f"redis://:hunter2@127.0.0.1:{nobody_listens.getsockname()[1]}")
        with pytest.raises(fencepost.Unreachable) as raised:
            client.ping()
        client.close()
    assert "hunter2" not in str(raised.value)
    with pytest.raises(fencepost.Closed):
        client.mutex("a").lock()


async def coroutine_function():
    pass


def generator_function():
    yield


def test_a_generator_that_lost_the_mutex_leaves_the_next_block_alone(on_redis, name):
    """FastAPI begins and ends such a dependency on any thread of its pool."""
    mutex = on_redis.mutex(name)

    def dependency():
        with mutex as held:
            yield held

    stale = dependency()
    on_redis.break_lock(name, next(stale).token, now=True)
    with mutex as held:
        with pytest.raises(fencepost.Lost):
            next(stale, None)
        held.check()


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda c: fencepost.Client("reddis://127.0.0.1"), fencepost.Invalid, "reddis"),
        (lambda c: fencepost.Client("memory:", lease=0.01), ValueError, "lease"),
        (lambda c: c.mutex("").lock(), fencepost.Invalid, "empty"),
        (lambda c: c.mutex(42).lock(), TypeError, "str"),
        (lambda c: c.mutex("a").lock(timeout=-1), fencepost.Invalid, "give None"),
        (lambda c: c.mutex("a").lock(timeout=float("nan")), fencepost.Invalid, "NaN"),
        (lambda c: c.mutex("a").lock(timeout="2s"), TypeError, "seconds or a timedelta"),
        (lambda c: c.mutex("a").lock(blocking=False), TypeError, "blocking"),
        (lambda c: c.mutex("a").try_lock(timeout=1), TypeError, "timeout"),
        (lambda c: c.semaphore("a", -1).acquire(), fencepost.Invalid, "limit"),
        (lambda c: c.semaphore("a", 2).acquire(permits=3), fencepost.Invalid, "never"),
        (lambda c: c.lock_all("stock"), TypeError, "list of names"),
        (lambda c: c.mutex("a")(coroutine_function), TypeError, "fencepost.asyncio"),
        (lambda c: c.mutex("a")(generator_function), TypeError, "generator"),
        (lambda c: c.mutex("a")(lambda: coroutine_function())(), TypeError, "fencepost.asyncio"),
        (lambda c: c.mutex("a")(lambda: generator_function())(), TypeError, "generator"),
        (lambda c: c.mutex("a")(contextmanager(generator_function))(), TypeError, "generator"),
        (lambda c: c.once("a", "k", fingerprint=[10**20]).run(id), fencepost.Invalid, "64 bits"),
    ],
)
def test_a_mistake_is_named(mistake, kind, words):
    with fencepost.Client("memory:") as client, pytest.raises(kind, match=words):
        mistake(client)


@pytest.mark.parametrize("forever", [float("inf"), 1e300, timedelta.max])
def test_a_huge_duration_is_no_limit(on_redis, name, forever):
    with on_redis.mutex(name).lock(timeout=forever, expire_after=forever) as held:
        assert held.remaining > 60


def test_greenlets_take_turns_under_gevent(redis_url, name):
    program = """
        from gevent import monkey; monkey.patch_all()
        import sys, gevent, fencepost
        mutex = fencepost.Client(sys.argv[1]).mutex(sys.argv[2])

        def work():
            with mutex as held:
                print("in")
                held.wait_lost(timeout=0.01)
                print("out")

        gevent.joinall([gevent.spawn(work) for _ in range(3)], raise_error=True)
    """
    assert output_of(program, redis_url, name) == ["in", "out"] * 3
