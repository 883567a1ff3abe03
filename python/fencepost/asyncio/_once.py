"""Run-once on a store, for asyncio."""

import time
from collections.abc import Callable

from .. import _native, _results, _work
from .._results import Outcome, Record
from .._session import Session
from ..errors import SafeToRetry
from ._guard import Held
from ._loss import LossWatch
from ._waiting import wait


class Attempt(Held):
    """What run-once work knows about its run, and the view of its key's lock."""

    after_interruption: bool
    """Whether an earlier run stopped midway, so that some of the work may have been done."""

    def __init__(self, claim: _native.Claim, watch: LossWatch) -> None:
        super().__init__(claim.held(), watch)
        self.after_interruption = claim.after_interruption


class Once:
    """One key's work, from `Client.once`."""

    def __init__(self, session: Session, settings: _results.Settings) -> None:
        self._session = session
        self._settings = settings

    async def run(self, work: Callable[[Attempt], object]) -> Outcome:
        """As `fencepost.Once.run`, for async work. If its lock is lost, the work is cancelled.

        A cancellation during the work counts as an interruption. After it, the result is recorded.
        """
        _work.refuse_generator(work)
        _work.require_attempt_parameter(work)
        claim = await wait(self._session.client().begin(self._settings()))
        if isinstance(claim, str):
            return _results.outcome(claim, replayed=True)
        started = time.monotonic()
        try:
            result = _results.encode_result(await _until_lost(claim, work))
            await wait(claim.finish(result))
        except SafeToRetry as error:
            if _work.is_own(error, started):
                await wait(claim.fail())
            raise
        finally:
            claim.abandon()
        return _results.outcome(result, replayed=False)

    async def record(self) -> Record | None:
        """The key's record, or None if the work has not run, or ran too long ago."""
        return _results.record(await wait(self._session.client().record(self._settings())))

    async def forget(self) -> bool:
        """Remove the key's record, so that the work runs again, and say whether there was one."""
        return await wait(self._session.client().forget(self._settings()))


async def _until_lost(claim: _native.Claim, work: Callable[[Attempt], object]) -> object:
    watch = LossWatch()
    watch.enter(claim.held())
    try:
        value = await _work.awaited(work(Attempt(claim, watch)), _work.NotRun)
    except BaseException as error:
        watch.leave(error)
        raise
    watch.leave(None)
    return value
