"""One exception for each thing that a caller can do next."""

from .status import Participant


class Error(Exception):
    """Any failure of fencepost. The message is complete in itself, and never shows a password."""

    name: str | None = None
    """The lock that it is about."""
    holders: tuple[Participant, ...] = ()
    """For `Busy`, who held the lock, if the store could say."""
    fenced: bool = False
    """For `Lost`, whether it was a database that refused the token."""
    transient: bool = False
    """Whether the same call may work if it is made again."""


class Busy(Error, TimeoutError):
    """Someone else had the lock for as long as the caller would wait."""


class Lost(Error):
    """The lock is no longer held. Work done under it may or may not have applied."""


class Unreachable(Error, ConnectionError):
    """The store did not answer, or cannot serve for now."""


class Refused(Error):
    """The store refused the credentials or a permission."""


class Invalid(Error, ValueError):
    """A name, URL, option or call that can never work as given."""


class Closed(Error):
    """The client is closed."""


class Incompatible(Error):
    """Stored data has a newer format, or a fence row is from another kind of store."""


class RetryTransaction(Error):
    """The database aborted the transaction. Roll it back and run it again."""


class FingerprintMismatch(Error):
    """A run-once key was used before with another fingerprint."""


class OutcomeUnknown(Error):
    """An earlier run of this key stopped midway. Its work may or may not have applied."""


class ResultNotKept(Error):
    """The work ran, but its result is not JSON or is too large. It will not run again."""


class StoreError(Error):
    """The store failed in a way that no other class describes. The message has its words."""


class SafeToRetry(Exception):
    """Raise this, or a subclass, from run-once work that has had no effect.

    The next caller then runs the work afresh. Any other exception leaves the outcome unknown.
    So does this one for run-once work further out, which it says nothing about.
    """
