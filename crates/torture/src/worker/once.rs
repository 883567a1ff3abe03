//! Run-once: on keys that the workers share, and probes on keys of one worker's own.
//!
//! A shared key has many callers, so a false mark on it soon has a real run to hide behind.
//! A probed key has one, which a fault may catch midway, and is asked for again after the faults.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, bail};
use fencepost::ErrorKind;
use fencepost::once::{Begun, IfInterrupted};
use futures_util::{StreamExt, stream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::witness::report;
use super::work::Hand;
use crate::history::{Answer, Event, Id, LEASE, Mode, Time, Work, now};

/// A probe that is quicker than this has met no fault.
const UNDISTURBED: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Probes {
    started: Notify,
    is_on: Cell<bool>,
    /// The keys whose only call may have met a fault.
    disturbed: RefCell<Vec<String>>,
}

impl Probes {
    pub(super) fn switch(&self, on: bool) {
        self.is_on.set(on);
        self.started.notify_waiters();
    }
}

/// Reports the answer when it is dropped, so that a call that is cancelled has one too.
struct Call(Id, Answer);

impl Drop for Call {
    fn drop(&mut self) {
        report(&Event::Answered { id: self.0, at: now(), answer: self.1 });
    }
}

impl Hand<'_> {
    pub(super) async fn run_once(&mut self, asked: Time) -> Result<()> {
        // Now and then a key of a few seconds ago, whose record has been through a fault.
        let number = current_key() - if self.rng.u8(..4) == 0 { self.rng.u128(..50) } else { 0 };
        let (key, retries) = (number.to_string(), number.is_multiple_of(2));
        let id = match self.begin(self.witness.next_id(), &key, retries).await? {
            Begun::Replayed(id) => id,
            Begun::Claimed(claim) => {
                let (name, at) = (format!("once/{key}"), now());
                let watch = self.watch((Work::RunOnce, &name, Mode::Exclusive), asked, &claim);
                let Some(watch) = watch else { return Ok(()) };
                let (id, is_retry) = (watch.id, retries && claim.after_interruption());
                report(&Event::Ran { key: key.clone(), id, at, is_retry });
                self.linger([&watch]).await;
                if self.rng.u8(..16) == 0 {
                    // A real interruption, which the next caller must be told of.
                    return Ok(());
                }
                watch.end_with(async { claim.finish(&id).await }).await?;
                id
            }
        };
        report(&Event::Recorded { key, id, at: now() });
        Ok(())
    }

    pub(super) async fn keep_affecting_once(mut self) {
        loop {
            sleep(self.up_to_millis(200)).await;
            let patience = if self.rng.u8(..4) == 0 { self.up_to_millis(5) } else { LEASE };
            self.judge(self.ledger.affect_once(&current_key().to_string(), patience).await);
        }
    }

    pub(super) async fn keep_probing(mut self, probes: &Probes) {
        let mut usual = Duration::from_millis(15);
        loop {
            probes.started.notified().await;
            while probes.is_on.get() {
                // So that the probes are not all at the same step.
                sleep(self.up_to_millis(10)).await;
                let key = format!("probe of {}", self.witness.next_id());
                let cancelled = self.rng.u8(..4) == 0;
                let patience =
                    if cancelled { usual.mul_f64(self.rng.f64()) } else { Duration::MAX };
                let started = now();
                let outcome = timeout(patience, self.probe(&key)).await;
                if let Ok(Ok(())) = outcome {
                    usual = now() - started;
                }
                if !matches!(outcome, Ok(Ok(()))) || now() > started + UNDISTURBED {
                    probes.disturbed.borrow_mut().push(key);
                }
                self.judge(outcome.unwrap_or(Ok(())));
            }
        }
    }

    /// Probes the disturbed keys again, which shows whether a mark was left on them.
    pub(super) async fn revisit(&self, probes: &Probes) {
        let revisit = async |key: String| self.judge(self.probe(&key).await);
        stream::iter(probes.disturbed.take()).for_each_concurrent(32, revisit).await;
    }

    /// A run whose work fails at once.
    async fn probe(&self, key: &str) -> Result<()> {
        let id = self.witness.next_id();
        let Begun::Claimed(claim) = self.begin(id, key, false).await? else {
            bail!("{key} has a result, though no run succeeded");
        };
        claim.fail().await?;
        report(&Event::Withdrawn { id, at: now() });
        Ok(())
    }

    async fn begin(&self, id: Id, key: &str, retries: bool) -> Result<Begun<Id>> {
        let mut call = Call(id, Answer::None);
        report(&Event::Called { id, key: key.to_owned(), at: now(), retries });
        let choice = if retries { IfInterrupted::Retry } else { IfInterrupted::Refuse };
        let begun = self.client.once("torture", key).if_interrupted(choice).begin().await;
        call.1 = match &begun {
            Ok(Begun::Claimed(claim)) => {
                Answer::Claimed { after_interruption: claim.after_interruption() }
            }
            Ok(Begun::Replayed(_)) => Answer::Replayed,
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Answer::Refused,
            Err(_) => Answer::None,
        };
        Ok(begun?)
    }
}

/// Changes ten times a second, so that workers meet on it.
fn current_key() -> u128 {
    now().as_millis() / 100
}
