//! Decides whether a caller runs the work or is given an earlier result.
//!
//! The lock keeps runners apart and queues the duplicates. The record says what has happened: a
//! runner marks it before it starts, so a mark that the next holder finds is an interrupted run.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::body::Entry;
use super::handle::{Ledger, Seen, new_record};
use super::key::{DEFAULT_KEEP, Fingerprint, Key};
use super::run::Stake;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::request::LockRequest;
use crate::base::ticket::Kind;
use crate::base::timeout::{PATIENCE, within};
use crate::base::wait::Wait;
use crate::client::Client;
use crate::lock::guard::Guard;
use crate::store::RecordReply;

/// A call whose settings have been checked.
#[derive(Clone, Debug)]
pub(super) struct Admission {
    pub ledger: Ledger,
    pub request: LockRequest,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Duration,
    pub refuse_interrupted: bool,
}

pub(super) enum Verdict {
    Run(Box<Stake>),
    Replay(Entry),
}

/// What came of one turn at the lock.
enum Turn {
    Marked(Unused),
    Finished(Entry),
    /// The lock was lost before the work could start.
    Missed,
}

/// A stake that no work has started under. Dropping it takes the mark back, or a caller that was
/// merely cancelled would look like one that crashed midway.
struct Unused(Option<Box<Stake>>);

impl Drop for Unused {
    fn drop(&mut self) {
        if let Some(stake) = self.0.take() {
            stake.ledger.client.clone().driver().spawn(async move { drop(stake.withdraw().await) });
        }
    }
}

impl Unused {
    /// Waits for it, so that the caller's next turn does not take its own mark for an interruption.
    async fn take_back(mut self) -> Result<()> {
        if let Some(stake) = &self.0 {
            within(PATIENCE, stake.withdraw()).await?;
        }
        self.0 = None;
        Ok(())
    }
}

impl Admission {
    pub(super) fn new(client: &Client, key: Key) -> Self {
        let (label, ledger) = (Some(key.label().into()), Ledger::new(client, key));
        Self {
            request: LockRequest { label, ..LockRequest::new(ledger.name.clone(), Kind::Mutex) },
            ledger,
            fingerprint: None,
            keep: DEFAULT_KEEP,
            refuse_interrupted: true,
        }
    }

    pub(super) async fn decide(&self, wait: Wait) -> Result<Verdict> {
        loop {
            let seen = match wait.bound(self.look()).await? {
                Some(seen) if seen.entry.runner().is_none() => {
                    return Ok(Verdict::Replay(seen.entry));
                }
                unfinished => unfinished,
            };
            let guard = match self.lock(wait).await {
                Ok(guard) => guard,
                Err(error) if error.kind() == ErrorKind::Busy => {
                    return self.replay_or(error, wait).await;
                }
                Err(error) => return Err(error),
            };
            // In a task of its own, so that a mark that is on its way is never forgotten.
            let (sender, turn) = oneshot::channel();
            let admission = self.clone();
            self.ledger.client.driver().spawn(async move {
                let _ = sender.send(admission.take_turn(guard, seen).await);
            });
            match wait.bound(async { turn.await.map_err(|_| Error::closed())? }).await? {
                Turn::Finished(entry) => return Ok(Verdict::Replay(entry)),
                Turn::Marked(mut unused) => {
                    // The caller may have been held up since the mark was written.
                    if let Some(stake) = unused.0.take_if(|stake| stake.guard.check().is_ok()) {
                        return Ok(Verdict::Run(stake));
                    }
                    wait.bound(unused.take_back()).await?;
                }
                Turn::Missed => {}
            }
            if let Wait::Never { .. } = wait {
                return self.replay_or(Error::busy(&self.ledger.key, Vec::new()), wait).await;
            }
        }
    }

    pub(super) async fn lock(&self, wait: Wait) -> Result<Guard> {
        let Ledger { client, key, .. } = &self.ledger;
        client.acquire(self.request.clone(), wait).await.map_err(|error| match error.kind() {
            ErrorKind::Busy => Error::busy(key, error.holders().to_vec()),
            _ => error,
        })
    }

    /// Reads the record, and refuses another request's. A refusal never rests on a stale copy.
    async fn look(&self) -> Result<Option<Seen>> {
        match self.matching(self.ledger.glance().await?) {
            Ok(seen) => Ok(seen),
            Err(_) => self.standing(self.ledger.read().await?).await,
        }
    }

    /// What a fresh read counts for.
    async fn standing(&self, seen: Option<Seen>) -> Result<Option<Seen>> {
        self.matching(self.ledger.unless_withdrawn(seen).await?)
    }

    fn matching(&self, seen: Option<Seen>) -> Result<Option<Seen>> {
        if let Some(Seen { entry, .. }) = &seen {
            entry.check_fingerprint(&self.ledger.key, self.fingerprint.as_ref())?;
        }
        Ok(seen)
    }

    /// The lock may be busy only with other duplicates, which pass through it to get the result.
    async fn replay_or(&self, busy: Error, wait: Wait) -> Result<Verdict> {
        match wait.bound(self.ledger.glance()).await {
            Ok(Some(seen)) if seen.entry.runner().is_none() => Ok(Verdict::Replay(seen.entry)),
            _ => Err(busy),
        }
    }

    /// `before` was read before the lock was asked for. Usually there was no record, and one swap
    /// both confirms that and leaves the mark.
    async fn take_turn(self, mut guard: Guard, before: Option<Seen>) -> Result<Turn> {
        let predecessor = before.as_ref().map(|seen| seen.version);
        let mut seen = before;
        if seen.is_some() {
            seen = self.standing(self.ledger.read().await?).await?;
        }
        loop {
            if let Some(Seen { version, entry }) = &seen {
                let Some(runner) = entry.runner() else { return Ok(Turn::Finished(entry.clone())) };
                // A successor's mark shows that our lock was broken, before the store says so.
                if runner > guard.token().into() && Some(*version) != predecessor {
                    return Ok(Turn::Missed);
                }
            }
            if guard.check().is_err() {
                return Ok(Turn::Missed);
            }
            if self.refuse_interrupted && seen.is_some() {
                return Err(self.outcome_unknown());
            }
            let (stake, reply) = self.mark(guard, seen).await?;
            match reply {
                Ok(RecordReply::Swapped) => return Ok(Turn::Marked(Unused(Some(stake)))),
                Ok(RecordReply::Found(record)) => {
                    if stake.may_arrive_late {
                        within(PATIENCE, stake.withdraw()).await?;
                    }
                    seen = self.standing(self.ledger.decode(record)?).await?;
                    guard = stake.guard;
                }
                Err(error) => {
                    // Only the reply may have been lost.
                    drop(Unused(Some(stake)));
                    return Err(error);
                }
            }
        }
    }

    async fn mark(
        &self,
        guard: Guard,
        over: Option<Seen>,
    ) -> Result<(Box<Stake>, Result<RecordReply>)> {
        let inherited = over.as_ref().and_then(|seen| seen.entry.fingerprint());
        let fingerprint = self.fingerprint.as_ref().or(inherited).cloned();
        let entry = Entry::started(&self.ledger.key, fingerprint.clone(), guard.token(), self.keep);
        let mark = new_record(&entry)?;
        let mut stake = Box::new(Stake {
            ledger: self.ledger.clone(),
            guard,
            mark,
            after_interruption: over.is_some(),
            fingerprint,
            keep: self.keep,
            may_arrive_late: false,
            renewal: JoinSet::new(),
            _work: self.ledger.client.driver().begin_work(),
        });
        let reply = stake.start(over.map(|seen| seen.version)).await;
        Ok((stake, reply))
    }

    fn outcome_unknown(&self) -> Error {
        let message = format!(
            "an earlier run for {} stopped midway, so its work may or may not have applied: \
             find out, and then record its result or forget the key",
            self.ledger.key
        );
        Error::new(ErrorKind::OutcomeUnknown, message)
    }
}
