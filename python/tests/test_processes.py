"""Forks, signals, the GIL and the exit."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
from support import STORES, output_of, python, until

import fencepost


def test_a_child_neither_holds_nor_releases_its_parents_lock(url, name):
    program = """
        import os, sys, warnings, fencepost
        warnings.simplefilter("ignore", DeprecationWarning)
        client, name = fencepost.Client(sys.argv[1]), sys.argv[2]
        owner, once = fencepost.Owner(), client.once("fork", name)
        with client.mutex(name).lock(owner=owner) as held:
            if (child := os.fork()) == 0:
                try:
                    held.fence(None)
                except fencepost.Lost as loss:
                    print(loss, held.remaining)
                held.release()
                print(client.mutex(name).try_lock(owner=owner))
                once.run(lambda _: "the child's")
                with client.mutex(name + "/own"):
                    print(client.status(name + "/own").holders[0].pid == os.getpid())
                # This runs the parent's `__exit__`, and the exit handlers.
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            print([holder.token for holder in client.status(name).holders] == [held.token])
            print(once.record().value)
    """
    lost = "the lock is the parent process's: take it anew 0.0"
    assert output_of(program, url, name) == [lost, "None", "True", "7", "True", "the child's"]


def test_a_client_that_was_never_used_works_in_each_generation(url, name):
    program = """
        import os, sys, warnings, fencepost
        warnings.simplefilter("ignore", DeprecationWarning)
        mutex = fencepost.Client(sys.argv[1]).mutex(sys.argv[2])
        for generation in range(3):
            if child := os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            with mutex:
                print(generation)
    """
    assert output_of(program, url, name) == ["0", "1", "2"]


def test_workers_forked_from_a_busy_parent_take_turns(url, name, tmp_path):
    program = """
        import asyncio, multiprocessing, pathlib, sys, threading, warnings, fencepost
        warnings.simplefilter("ignore", DeprecationWarning)
        url, name, counter = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
        client, async_client = fencepost.Client(url), fencepost.asyncio.Client(url)

        def count():
            counter.write_text(str(int(counter.read_text()) + 1))

        async def count_in_a_task():
            async with async_client.mutex(name):
                count()

        def work(_):
            client.mutex(name)(count)()
            asyncio.run(count_in_a_task())

        def stay_busy():
            while not done.is_set():
                client.mutex(name + "/parent").lock().release()

        counter.write_text("0")
        work(0)
        done = threading.Event()
        threading.Thread(target=stay_busy).start()
        with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
            pool.map(work, range(12), chunksize=1)
        done.set()
        print(counter.read_text())
    """
    assert output_of(program, url, name, tmp_path / "counter") == ["26"]


def test_an_unused_client_leaves_no_thread_to_fork_with(redis_url):
    program = "import sys, fencepost; client = fencepost.Client(sys.argv[1]); print(); input()"
    with python(program, redis_url) as process:
        process.stdout.readline()
        until(lambda: len(os.listdir(f"/proc/{process.pid}/task")) == 1)
        assert process.poll() is None


HOLDER_WITH_A_CHILD = """
    import os, sys, warnings, fencepost
    warnings.simplefilter("ignore", DeprecationWarning)
    client = fencepost.Client(sys.argv[1], lease=3600)
    guard = client.mutex("parent").lock()
    if os.fork() == 0:
        client.mutex("child").lock().release()
        print(os.getpid())
    sys.stdin.read()
"""


def test_a_child_does_not_keep_its_dead_parents_local_lock(tmp_path):
    url = f"local:{tmp_path}"
    with python(HOLDER_WITH_A_CHILD, url) as parent, fencepost.Client(url) as client:
        child = int(parent.stdout.readline())
        assert client.mutex("parent").try_lock() is None
        parent.kill()
        with client.mutex("parent").lock(timeout=60):
            assert Path(f"/proc/{child}").exists()


def test_a_child_takes_its_own_locks_on_the_local_database(tmp_path):
    """Without them, SQLite would let another process reset the files under it."""
    with python(HOLDER_WITH_A_CHILD, f"local:{tmp_path}") as parent:
        child = int(parent.stdout.readline())
        locked = {
            int(line.split()[-3].rpartition(":")[2])
            for file in Path(f"/proc/{child}/fdinfo").iterdir()
            for line in file.read_text().splitlines()
            if line.startswith("lock:") and "POSIX" in line and f" {child} " in line
        }
        for file in "fencepost.db", "fencepost.db-shm":
            assert (tmp_path / file).stat().st_ino in locked


@pytest.mark.parametrize(
    "wait",
    [
        "fencepost.Client(url, lease=3600).mutex(name).lock()",
        "asyncio.run(fencepost.asyncio.Client(url, lease=3600).mutex(name).lock())",
    ],
    ids=["thread", "asyncio"],
)
def test_ctrl_c_interrupts_a_wait_and_leaves_the_queue(on_redis, redis_url, name, wait):
    program = f"""
        import asyncio, signal, sys, fencepost
        # A shell starts its background jobs with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        url, name = sys.argv[1:]
        {wait}
    """
    with on_redis.mutex(name), python(program, redis_url, name) as waiter:
        until(lambda: on_redis.status(name).waiters)
        waiter.send_signal(signal.SIGINT)
        assert waiter.communicate()[1].endswith("KeyboardInterrupt\n")
        until(lambda: not on_redis.status(name).waiters)


def test_code_that_keeps_the_gil_for_three_leases_keeps_its_locks(url_of, name):
    lease = 3
    with contextlib.ExitStack() as stack:
        urls = [url_of(store) for store in STORES]
        clients = [stack.enter_context(fencepost.Client(url, lease=lease)) for url in urls]
        guards = [stack.enter_context(client.mutex(name)) for client in clients]
        started = time.monotonic()
        # Unlike CDLL, PyDLL does not let go of the GIL.
        ctypes.PyDLL(None).sleep(3 * lease)
        assert time.monotonic() - started >= 3 * lease
        for client, guard in zip(clients, guards, strict=True):
            guard.check()
            assert [holder.token for holder in client.status(name).holders] == [guard.token]


def test_the_exit_releases_what_is_still_held(client, url, name):
    program = """
        import sys, fencepost
        guard = fencepost.Client(sys.argv[1], lease=3600).mutex(sys.argv[2]).lock()
        print("held")
    """
    assert output_of(program, url, name) == ["held"]
    until(lambda: not client.status(name).holders)


def test_the_exit_frees_no_lock_under_a_daemon_thread(redis_url, name):
    program = """
        import atexit
        atexit.register(lambda: print(guard.remaining > 0))  # It runs after ours.
        import sys, threading, fencepost
        guard = fencepost.Client(sys.argv[1], lease=3600).mutex(sys.argv[2]).lock()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    assert output_of(program, redis_url, name) == ["True"]


def test_the_exit_is_quiet_with_daemon_threads_that_hold_wait_and_loop(on_redis, redis_url, name):
    program = """
        import sys, threading, fencepost
        client, name = fencepost.Client(sys.argv[1], lease=3600), sys.argv[2]

        def hold():
            with client.mutex(name) as held:
                is_held.set()
                while True:
                    held.wait_lost(timeout=0.001)

        def loop():
            while True:
                client.mutex(name + "/loop").lock().release()

        is_held = threading.Event()
        for target in hold, hold, loop:
            threading.Thread(target=target, daemon=True).start()
        while not (is_held.is_set() and client.status(name).waiters):
            pass
    """
    assert output_of(program, redis_url, name) == []
    until(lambda: not on_redis.status(name).waiters)
    # Its thread was still working when the process ended.
    assert len(on_redis.status(name).holders) == 1


def test_the_exit_does_not_hang_on_a_store_that_is_gone():
    program = """
        import sys, fencepost
        sys.path.append(sys.argv[1])
        from support import serve
        with serve("redis") as url:
            guard = fencepost.Client(url).mutex("a").lock()
        print("held")
    """
    with python(program, Path(__file__).parent) as process:
        output, errors = process.communicate()
    assert (process.returncode, output) == (0, "held\n")
    assert "Traceback" not in errors
