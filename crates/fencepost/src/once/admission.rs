//! Decides whether a caller runs the work or is given an earlier result.
//!
//! The lock keeps runners apart and queues the duplicates. The record says what has happened: a
//! runner marks it before it starts, so a mark that the next holder finds is an interrupted run.

use std::time::Duration;

use backon::Retryable;
use tokio::sync::oneshot;

use super::body::RecordBody;
use super::handle::{Versioned, new_record};
use super::job::Job;
use super::run::{ActiveRun, Ending};
use super::schedule::Arrival;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::timeout::{PATIENCE, backoff, within};
use crate::base::wait::Wait;
use crate::lock::guard::Guard;
use crate::store::RecordReply;

pub(super) enum Verdict {
    Run(Box<ActiveRun>),
    Replay(RecordBody),
}

/// One caller, on its way to a verdict.
#[derive(Clone)]
struct Admission {
    job: Job,
    /// For a periodic key.
    arrival: Option<Arrival>,
}

/// What came of one turn at the lock.
enum Turn {
    Marked(Unused),
    Finished(RecordBody),
    /// The lock was lost or given up before the work could start.
    Missed,
}

/// A run whose work has not started. Dropping it takes the mark back, or a caller that was merely
/// cancelled would look like one that crashed midway.
struct Unused(Option<Box<ActiveRun>>);

impl Drop for Unused {
    fn drop(&mut self) {
        drop(self.0.take().map(|run| run.settle(Ending::NotStarted)));
    }
}

impl Unused {
    /// Waits for it, so that the caller's next turn does not take its own mark for an interruption.
    async fn take_back(mut self) -> Result<()> {
        let Some(run) = self.0.take() else { return Ok(()) };
        within(PATIENCE, run.settle(Ending::NotStarted)).await
    }
}

pub(super) async fn decide(job: Job, wait: Wait) -> Result<Verdict> {
    let arrival = read_in_time(wait, || Arrival::now(&job)).await?;
    Admission { job, arrival }.decide(wait).await
}

/// A caller with a deadline waits for the store until then, and is told why it could not be read.
async fn read_in_time<T, F>(wait: Wait, read: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut reason = None;
    let reading = (read.retry(backoff(Duration::from_millis(500))))
        .when(|error| error.is_outage() && matches!(wait, Wait::Until(_)))
        .notify(|error, _| reason = Some(error.clone()));
    let outcome = wait.bound(reading).await;
    outcome.map_err(|error| reason.filter(|_| error.is_outage()).unwrap_or(error))
}

impl Admission {
    async fn decide(&self, wait: Wait) -> Result<Verdict> {
        loop {
            let seen = match read_in_time(wait, || self.look()).await? {
                Some(seen) if self.replays(&seen.body) => return Ok(Verdict::Replay(seen.body)),
                other => other,
            };
            let guard = match self.job.lock(wait).await {
                Err(busy) if busy.kind() == ErrorKind::Busy => {
                    return self.replay_or(busy, wait).await;
                }
                guard => guard?,
            };
            match wait.bound(self.spawn_turn(guard, seen)).await? {
                Turn::Finished(body) => return Ok(Verdict::Replay(body)),
                Turn::Marked(mut unused) => {
                    // The caller may have been held up since the mark was written.
                    if let Some(run) = unused.0.take_if(|run| run.guard.check().is_ok()) {
                        if run.after_interruption {
                            self.job.report("rerun", "the work runs again after an interruption");
                        }
                        return Ok(Verdict::Run(run));
                    }
                    wait.bound(unused.take_back()).await?;
                }
                Turn::Missed => {}
            }
            if let Wait::Never { .. } = wait {
                return self.replay_or(Error::busy(&self.job.record.key, Vec::new()), wait).await;
            }
        }
    }

    /// Whether this is a success that stands for this caller too.
    fn replays(&self, body: &RecordBody) -> bool {
        let is_current = |arrival: Arrival| body.due_ms.is_some_and(|due| !arrival.is_due(due));
        body.is_finished() && self.arrival.is_none_or(is_current)
    }

    /// Reads the record, and refuses another request's. A refusal never rests on a stale copy.
    async fn look(&self) -> Result<Option<Versioned>> {
        match self.matching(self.job.record.read_cached().await?) {
            Ok(seen) => Ok(seen),
            Err(_) => self.counted(self.job.record.read().await?).await,
        }
    }

    /// What a fresh read counts for.
    async fn counted(&self, seen: Option<Versioned>) -> Result<Option<Versioned>> {
        self.matching(self.job.record.unless_withdrawn(seen).await?)
    }

    /// The fingerprint of an earlier period's success binds nobody.
    fn matching(&self, seen: Option<Versioned>) -> Result<Option<Versioned>> {
        if let Some(Versioned { body, .. }) = &seen
            && (!body.is_finished() || self.replays(body))
        {
            body.check_fingerprint(&self.job.record.key, self.job.fingerprint.as_ref())?;
        }
        Ok(seen)
    }

    /// The lock may be busy only with other duplicates, which pass through it to get the result.
    async fn replay_or(&self, busy: Error, wait: Wait) -> Result<Verdict> {
        match wait.bound(self.job.record.read_cached()).await {
            Ok(Some(seen)) if self.replays(&seen.body) => Ok(Verdict::Replay(seen.body)),
            _ => Err(busy),
        }
    }

    /// In a task of its own, so that a mark that is on its way is never forgotten. That task then
    /// renews the mark.
    async fn spawn_turn(&self, guard: Guard, before: Option<Versioned>) -> Result<Turn> {
        let ((sender, turn), admission) = (oneshot::channel(), self.clone());
        self.job.record.client.driver().spawn(async move {
            let turn = admission.take_turn(guard, before).await;
            let renewal = match &turn {
                Ok(Turn::Marked(Unused(Some(run)))) => Some(run.renewal()),
                _ => None,
            };
            drop(sender.send(turn));
            if let Some(renewal) = renewal {
                renewal.await;
            }
        });
        turn.await.map_err(|_| Error::closed())?
    }

    /// `before` was read before the lock was asked for. Usually there was no record, and one swap
    /// both confirms that and leaves the mark.
    async fn take_turn(self, mut guard: Guard, before: Option<Versioned>) -> Result<Turn> {
        let record = &self.job.record;
        let predecessor = before.as_ref().map(|seen| seen.version);
        let mut seen = before;
        if seen.is_some() {
            seen = self.counted(record.read().await?).await?;
        }
        loop {
            let body = seen.as_ref().map(|seen| &seen.body);
            if let Some(body) = body.filter(|body| self.replays(body)) {
                return Ok(Turn::Finished(body.clone()));
            }
            // A successor's mark shows that our lock was broken, before the store says so.
            let runner = body.and_then(RecordBody::runner);
            let is_new = seen.as_ref().map(|seen| seen.version) != predecessor;
            if (is_new && runner > Some(guard.token().into())) || guard.check().is_err() {
                return Ok(Turn::Missed);
            }
            if self.job.refuse_interrupted && runner.is_some() {
                return Err(self.outcome_unknown());
            }
            let next_due = match self.arrival {
                Some(arrival) => Some(arrival.open_period(&self.job, body).await?),
                None => None,
            };
            if let Some(Versioned { version, body }) = &seen
                && body.is_finished()
                && body.due_ms.is_none()
            {
                // A caller with no period did this, perhaps just now. It counts for this period.
                let dated = body.clone().due_at(next_due);
                let new = Some((new_record(dated.encode())?, self.job.result_keep()));
                return Ok(match record.swap(Some(*version), new).await? {
                    RecordReply::Swapped => Turn::Finished(dated),
                    RecordReply::Found(_) => Turn::Missed,
                });
            }
            let (run, reply) =
                ActiveRun::start(self.job.clone(), guard, seen.as_ref(), next_due).await?;
            match reply {
                Ok(RecordReply::Found(other)) if !run.may_arrive_late => {
                    guard = run.guard;
                    seen = self.counted(record.decode(other)?).await?;
                }
                Ok(RecordReply::Found(_)) => {
                    return Unused(Some(run)).take_back().await.map(|()| Turn::Missed);
                }
                // After an error, only the reply may have been lost, so the mark is taken back.
                reply => {
                    let unused = Unused(Some(run));
                    return reply.map(|_| Turn::Marked(unused));
                }
            }
        }
    }

    fn outcome_unknown(&self) -> Error {
        let message = format!(
            "an earlier run for {} stopped midway, so its work may or may not have applied: \
             find out, and then record its result or forget the key",
            self.job.record.key
        );
        self.job.report("refused", &message);
        Error::new(ErrorKind::OutcomeUnknown, message)
    }
}
