"""Passing the library's log on to `logging`."""

import contextlib
import logging
import os
import threading

from ._blocking import wait
from ._module import native
from .errors import Invalid

logger = logging.getLogger("fencepost")

THREAD_NAME = "fencepost-log"

_forwarders: dict[int, threading.Thread] = {}


def start() -> None:
    """Makes sure that this process has its forwarding thread."""
    thread = threading.Thread(target=_forward, name=THREAD_NAME, daemon=True)
    if _forwarders.setdefault(os.getpid(), thread) is thread:
        # An interpreter that is exiting starts no thread.
        with contextlib.suppress(RuntimeError):
            thread.start()


def follow_level() -> None:
    native.set_verbose(logger.isEnabledFor(logging.DEBUG))


def flush() -> None:
    for level, line in native.take_log():
        logger.log(level, "%s", line)


def _forward() -> None:
    # Under gevent this is a greenlet, which a forked child inherits with a call that it cannot use.
    with contextlib.suppress(Invalid):
        while True:
            wait(native.log_waiting())
            flush()


os.register_at_fork(after_in_child=_forwarders.clear)
