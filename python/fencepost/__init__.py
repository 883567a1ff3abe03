"""Fair, fenced distributed locks and run-once, on the store you already run.

>>> import fencepost
>>> client = fencepost.Client("memory:")
>>> with client.mutex("stock/42").lock(timeout=2) as held:
...     held.check()
>>> client.once("recharge", "payment-7").run(lambda attempt: 100)
Outcome(value=100, replayed=False)

`fencepost.asyncio` has the same for asyncio, and `fencepost.transaction` has the row lock and
run-once inside a transaction of your own.
"""

from . import asyncio as asyncio
from . import transaction
from ._client import Client
from ._guard import Guard, Held
from ._locks import Election, Mutex, RwLock, Semaphore
from ._native import __version__ as __version__
from ._once import Attempt, Once
from ._options import Owner
from ._results import Outcome, Record
from .errors import (
    Busy,
    Closed,
    Error,
    FingerprintMismatch,
    Incompatible,
    Invalid,
    Lost,
    OutcomeUnknown,
    Refused,
    ResultNotKept,
    RetryTransaction,
    SafeToRetry,
    StoreError,
    Unreachable,
)
from .status import Leader, Participant, Status

# Without `asyncio`, which a star import would put in place of the standard module.
__all__ = [
    "Attempt",
    "Busy",
    "Client",
    "Closed",
    "Election",
    "Error",
    "FingerprintMismatch",
    "Guard",
    "Held",
    "Incompatible",
    "Invalid",
    "Leader",
    "Lost",
    "Mutex",
    "Once",
    "Outcome",
    "OutcomeUnknown",
    "Owner",
    "Participant",
    "Record",
    "Refused",
    "ResultNotKept",
    "RetryTransaction",
    "RwLock",
    "SafeToRetry",
    "Semaphore",
    "Status",
    "StoreError",
    "Unreachable",
    "transaction",
]
