"""Measures the package beside redis-py and kazoo. `scripts/bench-python` runs it."""

import argparse
import asyncio
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import redis
import redis.asyncio
from kazoo.client import KazooClient
from support import serve

import fencepost

NAME = "/bench"
LEASE = 15


@dataclass(frozen=True)
class Work:
    title: str
    threads: int
    """With none, one asyncio task does the work."""
    inside: float = 0
    outside: float = 0


@dataclass(frozen=True)
class Round:
    rate: float
    longest_wait: float


WORK = {
    "redis": [
        Work("Redis, a free lock", 1),
        Work("Redis, a free lock, asyncio", 0),
        Work("Redis, 16 threads on one name", 16),
        Work("Redis, 16 threads, 1 ms inside and 1 ms outside", 16, 0.001, 0.001),
    ],
    "zookeeper": [Work("ZooKeeper, a free lock", 1), Work("ZooKeeper, 16 threads on one name", 16)],
}


@contextlib.contextmanager
def ours(url):
    with fencepost.Client(url) as client:
        yield lambda: client.mutex(NAME).lock()


@contextlib.contextmanager
def redis_py(url):
    with redis.Redis.from_url(url) as server:
        yield lambda: server.lock(NAME, timeout=LEASE)


@contextlib.contextmanager
def kazoo(url):
    client = KazooClient(urlsplit(url).netloc)
    client.start()
    # On a path of its own, since the server removes the empty directories that we make.
    lock_path = f"{NAME}-kazoo"
    yield lambda: client.Lock(lock_path)
    client.stop()
    client.close()


@contextlib.asynccontextmanager
async def ours_async(url):
    async with fencepost.asyncio.Client(url) as client:
        yield lambda: client.mutex(NAME).lock()


@contextlib.asynccontextmanager
async def redis_py_async(url):
    async with redis.asyncio.Redis.from_url(url) as server:
        yield lambda: server.lock(NAME, timeout=LEASE)


def in_threads(connect, url, work, seconds):
    def contend(_):
        waits = []
        while (asked := time.perf_counter()) < started + seconds:
            with lock():
                waits.append(time.perf_counter() - asked)
                if work.inside:
                    time.sleep(work.inside)
            if work.outside:
                time.sleep(work.outside)
        return waits

    with connect(url) as lock, ThreadPoolExecutor(work.threads) as threads:
        with lock():
            started = time.perf_counter()
        waits = [wait for each in threads.map(contend, range(work.threads)) for wait in each]
        # Not over the time until the last thread has woken, which would count against a poller.
        return Round(len(waits) / seconds, max(waits))


async def in_a_task(connect, url, seconds):
    async with connect(url) as lock:
        async with lock():
            started, waits = time.perf_counter(), []
        while (asked := time.perf_counter()) < started + seconds:
            async with lock():
                waits.append(time.perf_counter() - asked)
        return Round(len(waits) / seconds, max(waits))


def compare(store, url, work, options):
    def measure(side):
        if work.threads:
            connect = (ours, redis_py if store == "redis" else kazoo)[side]
            return in_threads(connect, url, work, options.seconds)
        return asyncio.run(in_a_task((ours_async, redis_py_async)[side], url, options.seconds))

    rounds = [], []
    for number in range(options.warm_up + options.rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            rounds[side].append(measure(side))
    rounds = [side[options.warm_up :] for side in rounds]
    print_row(work.title, [[it.rate for it in side] for side in rounds], "/s")
    if work.threads > 1:
        waits = [[it.longest_wait * 1000 for it in side] for side in rounds]
        print_row(f"{work.title}: longest wait", waits, " ms")


def print_row(title, sides, unit):
    medians = [statistics.median(side) for side in sides]
    cells = [
        f"{median:.0f}{unit} ±{(max(side) - min(side)) / 2 / median:.0%}"
        for side, median in zip(sides, medians, strict=True)
    ]
    print(f"| {title} | {cells[0]} | {cells[1]} | {medians[0] / medians[1]:.3g} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose titles have all of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=2, help="rounds that are not counted")
    parser.add_argument("--seconds", type=float, default=3, help="the length of a round")
    options = parser.parse_args()

    print("| Work | Ours | Peer's | Ratio |\n|---|--:|--:|--:|")
    for store, rows in WORK.items():
        rows = [it for it in rows if all(w.lower() in it.title.lower() for w in options.words)]
        if rows:
            with serve(store, "--measured") as url:
                for work in rows:
                    compare(store, url, work, options)


if __name__ == "__main__":
    main()
