"""Servers, child processes and waiting, for the tests and the benchmark."""

import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
BUILT = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
STORES = ["redis", "zookeeper", "postgres", "mysql", "local"]
PATIENCE = 60


@contextlib.contextmanager
def serve(store, *flags):
    """Starts a server on loopback with the Rust tests' own code, and gives its URL."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([BUILT / "serve", store, *flags], **pipes) as server:
        url = server.stdout.readline().strip()
        assert url, f"{store} did not start"
        yield url


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        time.sleep(0.01)
    return value


async def until_waiting(client, name, count):
    deadline = time.monotonic() + PATIENCE
    while len((await client.status(name)).waiters) != count:
        assert time.monotonic() < deadline, f"{name} never had {count} waiters"
        await asyncio.sleep(0.01)


@contextlib.contextmanager
def python(program, *arguments):
    """Starts a program in an interpreter of its own, with pipes to talk to it."""
    command = [sys.executable, "-I", "-u", "-c", textwrap.dedent(program), *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(program, *arguments):
    """Runs a program, which must succeed. On a busy machine it may log that a store was slow."""
    with python(program, *arguments) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    alarms = [it for it in errors.splitlines() if not it.startswith("a request to the store")]
    assert (process.returncode, alarms) == (0, []), errors
    return output.splitlines()
