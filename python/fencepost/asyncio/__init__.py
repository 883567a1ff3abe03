"""The same locks and run-once for asyncio, with `await` and `async with`.

Any call can be cancelled: it gives up its place in line, and whatever it was just granted. When a
lock is lost, the `async with` block or run-once work under it is cancelled, and raises `Lost`.
"""

from . import transaction
from ._client import Client
from ._guard import Acquiring, Guard, Held
from ._locks import Election, Mutex, RwLock, Semaphore
from ._once import Attempt, Once

__all__ = [
    "Acquiring",
    "Attempt",
    "Client",
    "Election",
    "Guard",
    "Held",
    "Mutex",
    "Once",
    "RwLock",
    "Semaphore",
    "transaction",
]
