"""Sharing locks with redis-py and kazoo, on their real clients."""

from urllib.parse import urlsplit

import pytest
import redis
from kazoo.client import KazooClient
from support import until

import fencepost


def test_redis_py_and_we_exclude_each_other(on_redis, redis_url, name, threads):
    with redis.Redis.from_url(redis_url) as server:
        theirs = server.lock(name, timeout=600)
        with on_redis.mutex(name):
            assert not theirs.acquire(blocking=False)
        with theirs:
            assert on_redis.mutex(name).try_lock() is None
            assert [holder.foreign for holder in on_redis.status(name).holders] == [True]
            ours = threads.submit(on_redis.mutex(name).lock)
            until(lambda: on_redis.status(name).waiters)
        with ours.result():
            assert not theirs.acquire(blocking=False)


@pytest.fixture
def zookeeper(url_of):
    url = url_of("zookeeper")
    kazoo = KazooClient(urlsplit(url).netloc + urlsplit(url).path, timeout=60)
    kazoo.start(timeout=60)
    with fencepost.Client(url) as client:
        yield client, kazoo
    kazoo.stop()
    kazoo.close()


@pytest.mark.parametrize("kind", ["Lock", "WriteLock", "ReadLock"])
def test_kazoo_and_we_exclude_each_other(zookeeper, name, threads, kind):
    (client, kazoo), path = zookeeper, f"/{name}"
    kazoo.ensure_path(path)
    pattern = "fp1-.*(?<!__READ__)" if kind == "ReadLock" else "fp1-.*"
    theirs = getattr(kazoo, kind)(path, extra_lock_patterns=[pattern])
    with client.mutex(path):
        assert not theirs.acquire(blocking=False)
    with theirs:
        assert client.mutex(path).try_lock() is None
        ours = threads.submit(client.mutex(path).lock)
        until(lambda: client.status(path).waiters)
    with ours.result():
        assert not theirs.acquire(blocking=False)
