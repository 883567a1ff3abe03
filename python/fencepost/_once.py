"""Run-once on a store, for threads."""

import time
from collections.abc import Callable

from . import _native, _results, _work
from ._blocking import wait
from ._guard import Held
from ._results import Outcome, Record
from ._session import Session
from .errors import SafeToRetry


class Attempt(Held):
    """What run-once work knows about its run, and the view of its key's lock."""

    after_interruption: bool
    """Whether an earlier run stopped midway, so that some of the work may have been done."""

    def __init__(self, claim: _native.Claim) -> None:
        super().__init__(claim.held())
        self.after_interruption = claim.after_interruption


class Once:
    """One key's work, from `Client.once`."""

    def __init__(self, session: Session, settings: _results.Settings) -> None:
        self._session = session
        self._settings = settings

    def run(self, work: Callable[[Attempt], object]) -> Outcome:
        """Run `work` and keep its result as JSON, unless that has been done.

        While another caller runs it, this waits. An exception from `work` counts as an
        interruption, unless it is a `SafeToRetry`.

        Raises:
            OutcomeUnknown: An earlier run was interrupted, and `work` was not started.
            FingerprintMismatch: The key was used for another request.
            ResultNotKept: The work has run, but its result is not JSON or is too large.
        """
        _work.require_plain(work)
        _work.require_attempt_parameter(work)
        claim = wait(self._session.client().begin(self._settings()))
        if isinstance(claim, str):
            return _results.outcome(claim, replayed=True)
        started = time.monotonic()
        try:
            attempt = Attempt(claim)
            attempt.check()
            result = _results.encode_result(_work.finished(work(attempt), _work.NotRun))
            wait(claim.finish(result))
        except SafeToRetry as error:
            if _work.is_own(error, started):
                wait(claim.fail())
            raise
        finally:
            claim.abandon()
        return _results.outcome(result, replayed=False)

    def record(self) -> Record | None:
        """The key's record, or None if the work has not run, or ran too long ago."""
        return _results.record(wait(self._session.client().record(self._settings())))

    def forget(self) -> bool:
        """Remove the key's record, so that the work runs again, and say whether there was one."""
        return wait(self._session.client().forget(self._settings()))
