"""Run-once on a store."""

import asyncio
import dataclasses
import datetime
import decimal
import hashlib
import json
import subprocess
import time
import uuid

import pytest
import redis
from support import BUILT

import fencepost
from fencepost import Outcome, Record


def never(_):
    pytest.fail("the work ran")


def test_duplicates_share_one_run(client, name, threads):
    runs = []

    def work(attempt):
        runs.append(attempt.after_interruption)
        time.sleep(0.01)
        return ["credited", 500]

    outcomes = list(threads.map(lambda _: client.once("recharge", name).run(work), range(8)))
    assert runs == [False]
    assert [it.value for it in outcomes] == [["credited", 500]] * 8
    assert sorted(it.replayed for it in outcomes) == [False] + [True] * 7


def test_an_exception_counts_as_an_interruption(client, name):
    once = client.once("recharge", name)
    with pytest.raises(ZeroDivisionError):
        once.run(lambda _: 1 / 0)
    with pytest.raises(fencepost.OutcomeUnknown):
        once.run(never)
    assert once.record() == Record("interrupted", None)
    retry = client.once("recharge", name, retry_interrupted=True)
    assert retry.run(lambda attempt: attempt.after_interruption) == Outcome(True, False)
    assert once.forget()
    assert once.record() is None


def test_work_may_say_that_it_is_safe_to_retry(client, name):
    class Declined(fencepost.SafeToRetry):
        pass

    def decline(_):
        raise Declined

    with pytest.raises(Declined):
        client.once("recharge", name).run(decline)
    assert client.once("recharge", name).run(lambda _: None) == Outcome(None, False)
    assert client.once("recharge", name).run(never) == Outcome(None, True)


def test_an_inner_run_cannot_say_that_the_outer_is_safe_to_retry(on_redis, name):
    declined = fencepost.SafeToRetry()

    def decline(_):
        raise declined

    for scope in "charge", "refund":
        with pytest.raises(fencepost.SafeToRetry):
            on_redis.once(scope, name).run(lambda _: on_redis.once("mail", name).run(decline))
        assert on_redis.once("mail", name).record() is None
        assert on_redis.once(scope, name).record() == Record("interrupted", None)


def test_the_decorator_takes_key_and_fingerprint_from_the_arguments(on_redis, name):
    runs = []

    @on_redis.run_once(name, key=lambda payment, cents: payment, fingerprint=lambda _, cents: cents)
    def recharge(payment, cents):
        runs.append(payment)
        return cents

    assert [recharge(7, 500), recharge("7", cents=500), recharge(8, 1)] == [500, 500, 1]
    assert runs == [7, 8]
    with pytest.raises(fencepost.FingerprintMismatch):
        recharge(7, 501)


def test_the_first_caller_gets_what_later_ones_do(on_redis, name):
    receipt = dataclasses.make_dataclass("Receipt", ["id", "amount", "day", "lines"])(
        uuid.UUID(int=1), decimal.Decimal("0.10"), datetime.date(2026, 1, 2), (2**70, "é\0\ud800")
    )
    expected = {
        "id": "00000000-0000-0000-0000-000000000001",
        "amount": "0.10",
        "day": "2026-01-02",
        "lines": [2**70, "é\0\ud800"],
    }
    once = on_redis.once("recharge", name)
    assert once.run(lambda _: receipt) == Outcome(expected, False)
    assert once.run(never) == Outcome(expected, True)


@pytest.mark.parametrize("result", [object(), float("nan"), "x" * 1_000_000], ids=type)
def test_a_result_that_cannot_be_kept_does_not_run_again(on_redis, name, result):
    for work in (lambda _: result), never:
        with pytest.raises(fencepost.ResultNotKept):
            on_redis.once("recharge", name).run(work)


def test_a_mistake_in_the_call_leaves_the_key_unused(on_redis, name):
    once = on_redis.once("recharge", name)
    with pytest.raises(TypeError, match="one argument"):
        once.run(lambda: 1)
    with pytest.raises(TypeError, match="coroutine"):
        once.run(lambda _: asyncio.sleep(0))
    with pytest.raises(fencepost.Invalid, match="set has no JSON"):
        on_redis.once("recharge", name, fingerprint={1, 2}).run(never)
    with pytest.raises(TypeError, match="None"):
        on_redis.once("recharge", None)
    assert once.run(lambda _: 1) == Outcome(1, False)


def test_a_timeout_limits_the_wait_for_another_run(on_redis, name):
    def work(_):
        assert on_redis.once("export", name).record() == Record("running", None)
        with pytest.raises(fencepost.Busy):
            on_redis.once("export", name, timeout=0).run(never)

    assert not on_redis.once("export", name).run(work).replayed


@pytest.mark.parametrize("option", ["keep", "every"])
def test_a_key_runs_again_when_its_time_is_up(on_redis, name, option):
    once = on_redis.once("report", name, **{option: 0.05})
    assert once.run(lambda _: 1).value == 1
    while (outcome := once.run(lambda _: 2)).replayed:
        assert outcome.value == 1
    assert outcome.value == 2


def test_the_fingerprint_is_the_hash_that_rust_takes(on_redis, redis_url, name):
    request = {"b": [1, 2.5, None], "a": "é", "raw": b"\1\2"}
    on_redis.once(name, "key", fingerprint=request).run(lambda _: name)
    as_rust_writes_it = '{"a":"é","b":[1,2.5,null],"raw":[1,2]}'
    stored = json.dumps({"fingerprint": hashlib.sha256(as_rust_writes_it.encode()).hexdigest()})
    with redis.Redis.from_url(redis_url) as server:
        values = [
            b"".join(server.hvals(key)) if server.type(key) == b"hash" else server.get(key)
            for key in server.scan_iter("*fencepost:once:*")
            if server.type(key) in (b"hash", b"string")
        ]
    assert any(stored[1:-1].replace(" ", "").encode() in value for value in values)


def test_the_command_shares_locks_and_records(client, url, name):
    def command(verb, key, *options):
        words = [BUILT / "fencepost", verb, key, "--store", url, *options, "--", "echo", "ran"]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout

    with client.mutex(name):
        assert command("run", name, "-n") == (75, "")
    assert command("once", f"{name}-1") == (0, "ran\n")
    assert client.once("fencepost once", f"{name}-1").run(never).replayed
    client.once("fencepost once", f"{name}-2").run(lambda _: None)
    assert command("once", f"{name}-2") == (0, "")
