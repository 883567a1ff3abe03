"""redis-py or kazoo in the torture test.

It takes the arguments and speaks the lines that crates/torture/src/peers.rs describes.
"""

import sys
from collections.abc import Callable

import redis
from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, LockTimeout

# It raises unless the lock was still held.
Release = Callable[[], object]
Library = Callable[[str], Release | None]

# Without these, kazoo does not see fencepost's nodes.
FENCEPOST_NODES = ("lock-", "__WRIT__", "__READ__", r"of\d+-")


def with_redis(server: str, lease: float, wait: float) -> Library:
    """Lock by SET NX with an expiry."""
    client = redis.Redis.from_url(f"redis://{server}")

    def lock(name: str) -> Release | None:
        mutex = client.lock(name, timeout=lease, sleep=0.01, blocking_timeout=wait)
        release: Release = mutex.release
        return release if mutex.acquire() else None

    return lock


def with_kazoo(servers: str, lease: float, wait: float) -> Library:
    """Lock by an ephemeral sequential node."""
    retry = {"max_tries": -1, "max_delay": 0.2}
    client = KazooClient(servers, timeout=lease, connection_retry=retry, command_retry=retry)
    client.start(timeout=60)

    def remove_nodes(name: str, prefix: str) -> None:
        for node in client.get_children(name) if client.exists(name) else []:
            if node.startswith(prefix):
                client.delete(f"{name}/{node}", recursive=True)

    def lock(name: str) -> Release | None:
        # A new one each time, since a used one fails once the server has swept its directory.
        mutex = client.Lock(name, extra_lock_patterns=FENCEPOST_NODES)
        try:
            if mutex.acquire(timeout=wait):
                # kazoo's own release is silent about a node that has gone.
                return lambda: client.retry(client.delete, f"{name}/{mutex.node}")
        except (LockTimeout, KazooException) as error:
            print(repr(error), file=sys.stderr)
        # kazoo tries only once to remove its node, which would then last as long as the session.
        client.retry(remove_nodes, name, mutex.prefix)
        return None

    return lock


def main() -> None:
    """Take a lock for each name on standard input."""
    library, servers, lease_ms, wait_ms = sys.argv[1:]
    connect = {"redis-py": with_redis, "kazoo": with_kazoo}[library]
    lock = connect(servers, int(lease_ms) / 1000, int(wait_ms) / 1000)
    print("ready", flush=True)
    while name := sys.stdin.readline().strip():
        outcome = "failed"
        try:
            if release := lock(name):
                print("held", flush=True)
                sys.stdin.readline()
                release()
                outcome = "released"
        except (redis.RedisError, KazooException) as outage:
            print(repr(outage), file=sys.stderr)
        print(outcome, flush=True)


if __name__ == "__main__":
    main()
