"""Locks and run-once from tasks, with cancellation."""

import asyncio
import sys

import pytest
from support import until_waiting

import fencepost
from fencepost.asyncio import Client


async def test_tasks_take_turns(url, name):
    async with Client(url) as client:
        inside = []

        @client.mutex(name)
        async def work(number):
            inside.append(number)
            await asyncio.sleep(0.001)
            return inside.pop(0), len(inside)

        assert await asyncio.gather(*map(work, range(20))) == [(it, 0) for it in range(20)]


async def test_every_kind_of_lock(url, name):
    async with Client(url) as client:
        await client.ping()
        async with client.mutex(name) as held:
            assert await client.mutex(name).try_lock() is None
            assert (await client.statuses(name))[0].holders[0].token == held.token
        async with client.rwlock(name).write() as guard:
            await guard.downgrade()
            await (await client.rwlock(name).try_read()).release()
            assert await client.rwlock(name).try_write() is None
        async with client.semaphore(f"{name}/permits", 2).acquire(permits=2):
            assert await client.semaphore(f"{name}/permits", 2).try_acquire() is None
        async with client.lock_all([name, f"{name}/b"]) as guard:
            assert guard.of(name).token > held.token
        async with client.election(name).campaign("host-a"):
            leader = await client.election(name).changed(None)
            assert leader.value == "host-a"
        assert await client.election(name).leader() is None


async def test_a_cancelled_task_leaves_the_queue(url, name):
    async with Client(url, lease=3600) as client:
        mutex = client.mutex(name)
        async with mutex.lock():
            first = asyncio.create_task(mutex.lock())
            await until_waiting(client, name, 1)
            second = asyncio.create_task(mutex.lock())
            await until_waiting(client, name, 2)
            first.cancel()
            await until_waiting(client, name, 1)
        await (await second).release()
        assert first.cancelled()


async def test_a_task_that_is_cancelled_as_it_is_granted_strands_nothing(on_redis, redis_url, name):
    async with Client(redis_url, lease=3600) as client:
        holder = on_redis.mutex(name).lock()
        waiter = asyncio.create_task(client.mutex(name).lock())
        await until_waiting(client, name, 1)
        # This blocks the loop, so the store has granted the lock before the task can hear of it.
        holder.release()
        assert len(on_redis.status(name).holders) == 1
        waiter.cancel()
        async with client.mutex(name).lock():
            assert waiter.cancelled()


async def test_a_loss_cancels_the_block(url, name):
    # A holder on ZooKeeper hears of a break only at its next renewal.
    async with Client(url, lease=15) as client:
        with pytest.raises(fencepost.Lost):
            async with client.mutex(name).lock() as held:
                await client.break_lock(name, held.token)
                await asyncio.Event().wait()
        if sys.version_info >= (3, 11):
            assert asyncio.current_task().cancelling() == 0
        async with client.mutex(name).lock() as successor:
            assert successor.token > held.token


async def test_another_cancellation_passes_through_and_releases(redis_url, name):
    async with Client(redis_url, lease=3600) as client:
        entered = asyncio.Event()

        async def hold():
            async with client.mutex(name).lock():
                entered.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(hold())
        await entered.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await client.status(name)).holders == ()


async def test_a_release_in_the_block_cancels_nothing(redis_url, name):
    async with Client(redis_url) as client, client.mutex(name).lock() as guard:
        await guard.release()
        await guard.wait_lost()
        assert (await client.status(name)).holders == ()


async def test_a_lock_that_is_lost_already_starts_no_block(redis_url, name):
    async with Client(redis_url) as client:
        guard = await client.mutex(name).lock(expire_after=1)
        await guard.wait_lost()
        with pytest.raises(fencepost.Lost):
            async with guard:
                pytest.fail("the block ran")


def test_one_client_serves_one_loop_after_another(redis_url, name):
    mutex = Client(redis_url).mutex(name)

    async def token():
        async with mutex as held:
            return held.token

    assert asyncio.run(token()) < asyncio.run(token())


async def test_duplicates_share_one_run(url, name):
    async with Client(url) as client:
        runs = []

        @client.run_once("recharge", key=lambda payment: payment)
        async def recharge(payment):
            runs.append(payment)
            return await asyncio.sleep(0.01, {"cents": 500})

        assert await asyncio.gather(*(recharge(name) for _ in range(8))) == [{"cents": 500}] * 8
        assert runs == [name]
        once = client.once("recharge", name)
        assert await once.record() == fencepost.Record("finished", {"cents": 500})
        assert await once.forget()


async def test_work_that_loses_its_lock_is_cancelled_and_counts_as_interrupted(redis_url, name):
    async with Client(redis_url, namespace=name[:20]) as client:
        once = client.once("export", name)

        async def work(attempt):
            (status,) = await client.statuses("fencepost:once:")
            await client.break_lock(status.name, attempt.token)
            await asyncio.Event().wait()

        with pytest.raises(fencepost.Lost):
            await once.run(work)
        with pytest.raises(fencepost.OutcomeUnknown):
            await once.run(work)


async def test_work_may_say_that_it_is_safe_to_retry(redis_url, name):
    async def decline(_):
        raise fencepost.SafeToRetry

    async with Client(redis_url) as client:
        with pytest.raises(fencepost.SafeToRetry):
            await client.once("export", name).run(decline)
        assert await client.once("export", name).run(lambda _: 7) == fencepost.Outcome(7, False)


async def test_an_inner_run_cannot_say_that_the_outer_is_safe_to_retry(redis_url, name):
    async def decline(_):
        raise fencepost.SafeToRetry

    async with Client(redis_url) as client:
        with pytest.raises(fencepost.SafeToRetry):
            await client.once("charge", name).run(lambda _: client.once("mail", name).run(decline))
        with pytest.raises(fencepost.OutcomeUnknown):
            await client.once("charge", name).run(decline)


async def test_a_generator_as_work_leaves_the_key_unused(name):
    async def work(_):
        yield

    async with Client("memory:") as client:
        with pytest.raises(TypeError, match="generator"):
            await client.once("export", name).run(work)
        assert await client.once("export", name).record() is None


async def test_a_generator_that_released_the_mutex_leaves_the_next_block_alone(name):
    async def dependency():
        async with mutex as held:
            await held.release()
            yield

    async with Client("memory:") as client:
        mutex, earlier = client.mutex(name), dependency()
        await anext(earlier)
        async with mutex as held:
            await anext(earlier, None)
            held.check()


def test_a_blocking_function_is_not_decorated():
    with pytest.raises(TypeError, match="not async"):
        Client("memory:").mutex("a")(print)
