"""Waiting for a native call in a thread, or in a greenlet under gevent."""

import importlib
import sys
import threading
from datetime import timedelta
from typing import TypeVar, cast

from ._module import native
from ._native import Call
from ._options import Duration
from .errors import Closed

T = TypeVar("T")

is_exiting = False


def wait(call: Call[T]) -> T:
    """Ctrl-C, or any exception of a signal handler, ends the wait and drops the call."""
    return cast(T, wait_at_most(call, None))


def wait_at_most(call: Call[T], timeout: Duration | None) -> T | None:
    monkey = sys.modules.get("gevent.monkey")
    try:
        if monkey is not None and monkey.is_module_patched("socket"):
            return _wait_in_greenlet(call, timeout)
        return call.wait(timeout)
    except Closed:
        # The one exception with which a thread ends without a traceback.
        if is_exiting and threading.current_thread().daemon:
            raise SystemExit from None
        raise


def _wait_in_greenlet(call: Call[T], timeout: Duration | None) -> T | None:
    """A native wait would stop every greenlet, the lock's holder among them."""
    gevent, socket = map(importlib.import_module, ("gevent", "gevent.socket"))
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    try:
        doorbell = native.Doorbell()
        with gevent.Timeout(seconds, False):
            while (ready := call.poll(doorbell, 0)) is None:
                socket.wait_read(doorbell.fileno())
                doorbell.answer()
            return ready[0]
        return None
    finally:
        call.cancel()
