//! A run's mark in the store, and the two ways to settle it: with a result, or by taking it back.
//!
//! Every write expects the version of the mark, so none can touch a successor's record.

use std::pin::pin;

use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::body::{RecordBody, WITHDRAWAL};
use super::handle::{Versioned, new_record};
use super::history;
use super::job::{Job, MARK_RENEWAL};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::timeout::{PATIENCE, no_answer, within};
use crate::driver::Work;
use crate::lock::guard::Guard;
use crate::store::{Record, RecordReply, SMALL_RECORD_BYTES};

#[derive(Debug)]
pub(super) struct ActiveRun {
    pub job: Job,
    pub guard: Guard,
    pub after_interruption: bool,
    /// An attempt to write the mark failed, so a copy of it may still be on its way.
    pub may_arrive_late: bool,
    /// The record that says that this runner has started.
    mark: Record,
    /// When a periodic key is next due, if this run succeeds.
    next_due: Option<u64>,
    started: Instant,
    /// Dropping it ends the mark's renewal.
    alive: watch::Sender<()>,
    _work: Work,
}

pub(super) enum Ending {
    /// The error says that the body has no result.
    Succeeded(RecordBody, Result<()>),
    Failed,
    NotStarted,
}

/// The outcome of [`ActiveRun::settle`]. Dropping it stops nothing.
pub(crate) type Settling = BoxFuture<'static, Result<()>>;

impl ActiveRun {
    /// Writes a mark in place of `over`. Whatever the reply, the mark may be in the store.
    pub(super) async fn start(
        mut job: Job,
        guard: Guard,
        over: Option<&Versioned>,
        next_due: Option<u64>,
    ) -> Result<(Box<Self>, Result<RecordReply>)> {
        let interrupted = over.filter(|seen| !seen.body.is_finished());
        job.fingerprint = job.fingerprint.or_else(|| interrupted?.body.fingerprint().cloned());
        // With no period of its own, this run stands for the interrupted one, and not for a later one.
        let next_due = next_due.or_else(|| interrupted?.body.due_ms);
        let (key, fingerprint) = (&job.record.key, job.fingerprint.clone());
        let body =
            RecordBody::started(key, fingerprint, guard.token(), job.result_keep(), next_due);
        let mark = new_record(body.encode())?;

        let driver = job.record.client.driver();
        let (_work, failures) = (driver.begin_work(), driver.failed_records());
        let expected = over.map(|seen| seen.version);
        let reply = job.record.swap(expected, Some((mark.clone(), job.mark_keep()))).await;
        let run = Self {
            may_arrive_late: driver.failed_records() != failures,
            after_interruption: interrupted.is_some(),
            started: Instant::now(),
            alive: watch::Sender::new(()),
            job,
            guard,
            mark,
            next_due,
            _work,
        };
        Ok((Box::new(run), reply))
    }

    /// Keeps the mark from expiring, and ends with the run.
    pub(super) fn renewal(&self) -> impl Future<Output = ()> + use<> {
        let (record, mark) = (self.job.record.clone(), self.mark.clone());
        let (keep, mut alive) = (self.job.mark_keep(), self.alive.subscribe());
        async move {
            while timeout(MARK_RENEWAL, alive.changed()).await.is_err() {
                // The mark has days to spare, so a failure can wait for the next turn.
                let _ = record.swap(Some(mark.version), Some((mark.clone(), keep))).await;
            }
        }
    }

    /// Records the ending and releases the lock, in a task that the caller cannot cancel.
    pub(super) fn settle(self: Box<Self>, ending: Ending) -> Settling {
        let (caller, settled) = oneshot::channel();
        self.job.record.client.clone().driver().spawn(self.settle_for(caller, ending));
        Box::pin(async { settled.await.map_err(|_| Error::closed())? })
    }

    async fn settle_for(self: Box<Self>, caller: oneshot::Sender<Result<()>>, ending: Ending) {
        let (mut caller, took) = (Some(caller), self.started.elapsed());
        let succeeded = matches!(ending, Ending::Succeeded(..));
        let mut outcome = {
            let mut write = pin!(self.write(&ending));
            let overdue = async {
                self.guard.lost().await;
                sleep(PATIENCE).await;
            };
            tokio::select! {
                biased;
                outcome = &mut write => outcome,
                () = overdue => {
                    let error = no_answer(PATIENCE);
                    self.report(&ending, &error);
                    drop(caller.take().map(|caller| caller.send(Err(error))));
                    write.await
                }
            }
        };
        if let Err(error) = &outcome
            && (caller.is_some() || is_final(error))
        {
            self.report(&ending, error);
        }
        if !matches!(ending, Ending::NotStarted) {
            let kind = outcome.as_ref().err().map(Error::kind);
            if self.job.with_history && matches!(kind, None | Some(ErrorKind::ResultNotKept)) {
                let adding = history::add(&self.job, self.started, took, succeeded);
                if let Err(error) = within(PATIENCE, adding).await {
                    tracing::warn!(%error, "the history of {} was not written", self.job.record.key);
                }
            }
            // After a success the record is what counts. After a failure, only the release may
            // be able to tell that the lock was broken.
            if let Err(error) = self.guard.release().await
                && error.kind() == ErrorKind::Lost
                && !succeeded
            {
                outcome = outcome.and(Err(error));
            }
        }
        drop(caller.map(|caller| caller.send(outcome)));
    }

    fn report(&self, ending: &Ending, error: &Error) {
        match (ending, error.kind()) {
            (Ending::Succeeded(..), ErrorKind::Lost) => self.job.report("superseded", error),
            (Ending::Succeeded(..), ErrorKind::ResultNotKept) => self.job.report("not_kept", error),
            (Ending::Succeeded(..), _) => {
                let message = format_args!("the work finished, but that is not recorded: {error}");
                self.job.report("unrecorded", message);
            }
            _ => tracing::warn!(%error, "{} may count as interrupted", self.job.record.key),
        }
    }

    async fn write(&self, ending: &Ending) -> Result<()> {
        let Ending::Succeeded(body, kept) = ending else { return self.withdraw().await };
        let outcome = self.complete(body.clone()).await.and(kept.clone());
        // Only once the mark is gone, or work that ran would look as if it had not.
        if self.may_arrive_late && outcome.as_ref().err().is_none_or(is_final) {
            let noting = self.note_withdrawal();
            self.job.record.client.driver().spawn(async { drop(noting.await) });
        }
        outcome
    }

    async fn withdraw(&self) -> Result<()> {
        // The earlier run's outcome is as unknown as before, and this mark now stands for it.
        if self.after_interruption {
            return Ok(());
        }
        let removal = self.job.record.swap_persistently(Some(self.mark.version), None);
        if !self.may_arrive_late {
            return removal.await.map(drop);
        }
        let (removed, noted) = tokio::join!(removal, self.note_withdrawal());
        removed.and(noted).map(drop)
    }

    /// Makes a copy of the mark that arrives late count for nothing.
    fn note_withdrawal(&self) -> impl Future<Output = Result<RecordReply>> + use<> {
        let withdrawal = self.job.record.withdrawal_of(self.mark.version);
        let note = Record { body: WITHDRAWAL.into(), ..self.mark };
        let keep = self.job.mark_keep() + MARK_RENEWAL;
        async move { withdrawal.swap_persistently(None, Some((note, keep))).await }
    }

    /// Replaces the mark with `body` or, if the store will not take that, with a short one that
    /// still prevents a second run.
    async fn complete(&self, body: RecordBody) -> Result<()> {
        let full = new_record(body.due_at(self.next_due).encode())?;
        let (bytes, limit) = (full.body.len(), self.job.record.client.driver().record_limit());
        let written = match bytes <= limit {
            true => self.replace_mark(&full).await,
            false => Err(Error::new(ErrorKind::Store, format!("its limit is {limit}"))),
        };
        let failure = match written {
            Ok(None) => return Ok(()),
            Ok(Some(_)) => return Err(self.superseded()),
            Err(outage) if outage.is_outage() && bytes <= SMALL_RECORD_BYTES => return Err(outage),
            Err(failure) => failure,
        };
        let reason = format!("the store did not take its {bytes} bytes: {failure}");
        let (short, not_kept) =
            RecordBody::not_kept(&self.job.record.key, self.job.fingerprint.clone(), reason);
        Err(match self.replace_mark(&new_record(short.due_at(self.next_due).encode())?).await? {
            None => not_kept,
            // It arrived after all, but only a write's own reply says that the replicas have it.
            Some(version) if version == full.version => failure,
            Some(_) => self.superseded(),
        })
    }

    /// Gives the version of the record that is in the way, if one is.
    async fn replace_mark(&self, record: &Record) -> Result<Option<i64>> {
        let mut expected = Some(self.mark.version);
        loop {
            let new = Some((record.clone(), self.job.result_keep()));
            match self.job.record.swap_persistently(expected, new).await? {
                RecordReply::Swapped => return Ok(None),
                RecordReply::Found(Some(other)) => return Ok(Some(other.version)),
                // The work outlasted its mark. It has succeeded all the same.
                RecordReply::Found(None) => expected = None,
            }
        }
    }

    fn superseded(&self) -> Error {
        Error::lost(
            format_args!("of {}", self.job.record.key),
            "the work finished, but another caller had taken over, whose result stands",
        )
    }
}

/// Whether recording a success has settled the key, though not as the caller wanted.
fn is_final(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Lost | ErrorKind::ResultNotKept)
}
