"""kazoo's locks, driven by one command a line, each answered by one line.

    lock KIND PATH          held
    try KIND PATH           held | busy
    unlock KIND PATH        released
    token KIND PATH         the czxid of its node
    count KIND PATH FILE N  counted, having raised the number in FILE N times

KIND is mutex, read or write, each set up as docs/manual/kazoo.md says. For lock and unlock it
may also be election: to lead, and to resign.
Its argument is the connect string.
"""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kazoo.client import KazooClient
from kazoo.recipe.lock import Lock

FENCEPOST = ["fp1-.*"]
FENCEPOST_BUT_READERS = ["fp1-.*(?<!__READ__)"]


class Peer:
    def __init__(self, client: KazooClient) -> None:
        self.client = client
        self.held: dict[tuple[str, str], Lock] = {}
        self.resignations: dict[str, Callable[[], None]] = {}

    def obey(self, verb: str, kind: str, path: str, *rest: str) -> str:
        if (verb, kind) == ("lock", "election"):
            self.resignations[path] = self.lead(path)
            return "held"
        if (verb, kind) == ("unlock", "election"):
            self.resignations.pop(path)()
            return "released"
        if verb in ("lock", "try"):
            lock = self.new_lock(kind, path)
            if not lock.acquire(blocking=verb == "lock"):
                return "busy"
            self.held[kind, path] = lock
            return "held"
        if verb == "unlock":
            self.held.pop((kind, path)).release()
            return "released"
        if verb == "token":
            _, stat = self.client.get(f"{path}/{self.held[kind, path].node}")
            return str(stat.czxid)
        if verb == "count":
            self.count(kind, path, Path(rest[0]), int(rest[1]))
            return "counted"
        raise ValueError(f"unknown command {verb}")

    def new_lock(self, kind: str, path: str) -> Lock:
        recipe, patterns = {
            "mutex": (self.client.Lock, FENCEPOST),
            "write": (self.client.WriteLock, FENCEPOST),
            "read": (self.client.ReadLock, FENCEPOST_BUT_READERS),
        }[kind]
        return recipe(path, "python", extra_lock_patterns=patterns)

    def lead(self, path: str) -> Callable[[], None]:
        """Returns once elected, with the function that resigns."""
        leads, resigns = threading.Event(), threading.Event()

        def serve() -> None:
            leads.set()
            resigns.wait()

        election = self.client.Election(path)
        election.lock = self.new_lock("mutex", path)
        threading.Thread(target=election.run, args=[serve], daemon=True).start()
        leads.wait()
        return resigns.set

    def count(self, kind: str, path: str, file: Path, times: int) -> None:
        for _ in range(times):
            with self.new_lock(kind, path):
                seen = int(file.read_text())
                # Long enough that a second holder would lose an update.
                time.sleep(0.001)
                file.write_text(str(seen + 1))


def main(hosts: str) -> None:
    client = KazooClient(hosts, timeout=10)
    client.start()
    peer = Peer(client)
    print("ready", flush=True)
    for line in sys.stdin:
        print(peer.obey(*line.split()), flush=True)
    client.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
