//! The right to run the work, from its grant until the outcome is recorded.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::sync::oneshot;

use super::Outcome;
use super::body::Entry;
use super::run::Stake;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::timeout::{PATIENCE, within};
use crate::lock::guard::{Guard, Held};

/// What [`Once::begin`](super::Once::begin) found.
#[derive(Debug)]
#[must_use = "a claim that is dropped counts as an interrupted run"]
pub enum Begun<T> {
    /// It is this caller's turn to do the work.
    Claimed(Claim<T>),
    /// An earlier call did the work, and this is the result that was kept.
    Replayed(T),
}

/// The right to do the work for one key, which gives a `T`. Its lock is renewed in the background.
///
/// End it with [`finish`](Self::finish) or [`fail`](Self::fail). Dropping it releases the lock,
/// and the run counts as [interrupted](super::IfInterrupted). It dereferences to [`Attempt`].
#[must_use = "a claim that is dropped counts as an interrupted run"]
pub struct Claim<T> {
    attempt: Attempt,
    stake: Box<Stake>,
    result: PhantomData<fn(&T)>,
}

/// What the work knows about its run. It dereferences to the [`Held`] of the key's lock.
#[derive(Clone, Debug)]
pub struct Attempt {
    held: Held,
    lock_name: String,
    after_interruption: bool,
}

impl Attempt {
    /// Whether an earlier run for this key stopped midway, so that some or all of the work may
    /// have been done already. A run that returned an error does not count.
    pub fn after_interruption(&self) -> bool {
        self.after_interruption
    }

    /// A view of the key's lock to hand to other tasks.
    pub fn held(&self) -> Held {
        self.held.clone()
    }

    /// The name of the key's lock, as [`status`](crate::Client::status) and
    /// [`break_lock`](crate::Client::break_lock) take it.
    pub fn lock_name(&self) -> &str {
        &self.lock_name
    }
}

impl<T> Claim<T> {
    pub(super) fn new(stake: Box<Stake>) -> Self {
        let attempt = Attempt {
            held: stake.guard.held(),
            lock_name: stake.ledger.lock_name(),
            after_interruption: stake.after_interruption,
        };
        Self { attempt, stake, result: PhantomData }
    }

    /// Records that the work succeeded, and releases the lock. Through an outage, it waits as
    /// long as the lock stays valid, and 5 seconds more.
    ///
    /// # Errors
    ///
    /// - [`ResultNotKept`](ErrorKind::ResultNotKept): the key is done, but has no result to replay.
    /// - [`Lost`](ErrorKind::Lost): another caller took over meanwhile, and its record stands.
    /// - Any other: the success is not recorded yet. If the store is
    ///   [unreachable](ErrorKind::Unreachable), the client keeps trying for 5 minutes.
    ///
    /// # Cancel safety
    ///
    /// Recording starts with the call, and carries on if the future is dropped.
    pub fn finish(self, result: &T) -> impl Future<Output = Result<()>> + Send + use<T>
    where
        T: Serialize,
    {
        self.record(result)
    }

    /// Records nothing, so that the next caller runs the work afresh, and releases the lock.
    ///
    /// # Errors
    ///
    /// [`Lost`](ErrorKind::Lost) if the lock was lost before, in which case the run may count as
    /// interrupted. Otherwise as [`finish`](Self::finish).
    ///
    /// # Cancel safety
    ///
    /// It starts with the call, and carries on if the future is dropped.
    pub fn fail(self) -> impl Future<Output = Result<()>> + Send + use<T> {
        self.withdraw()
    }

    /// Records a success, or else withdraws.
    pub(crate) fn settle_by<E>(self, outcome: &Result<T, E>) -> BoxFuture<'static, Result<()>>
    where
        T: Serialize,
    {
        match outcome {
            Ok(result) => self.record(result),
            Err(_) => self.withdraw(),
        }
    }

    fn record(self, result: &T) -> BoxFuture<'static, Result<()>>
    where
        T: Serialize,
    {
        let Self { stake, .. } = self;
        let (entry, kept) = Entry::finished(&stake.ledger.key, stake.fingerprint.clone(), result);
        let settled =
            settle(stake, |stake| Box::pin(async move { stake.complete(entry).await.and(kept) }));
        Box::pin(async move {
            let (outcome, guard) = settled.await?;
            // The record is what counts. A lock that is left over goes with its lease.
            let _ = guard.release().await;
            outcome
        })
    }

    /// Work that fails without its lock may have been cut short by that, so its mark stays.
    fn withdraw(self) -> BoxFuture<'static, Result<()>> {
        match self.check() {
            Ok(()) => self.take_back(),
            Err(lost) => Box::pin(std::future::ready(Err(lost))),
        }
    }

    pub(super) fn take_back(self) -> BoxFuture<'static, Result<()>> {
        let settled = settle(self.stake, |stake| Box::pin(stake.withdraw()));
        Box::pin(async move {
            let (outcome, guard) = settled.await?;
            // Before the next renewal, only the release can tell that the lock was broken.
            match guard.release().await {
                Err(error) if error.kind() == ErrorKind::Lost => outcome.and(Err(error)),
                _ => outcome,
            }
        })
    }
}

/// What `run` returns, given how the work went and how settling its claim did.
pub(crate) fn conclude<T, E: From<Error>>(
    outcome: Result<T, E>,
    settled: Result<()>,
) -> Result<Outcome<T>, E> {
    // The work's own error says more. At worst, the run counts as interrupted.
    let value = outcome?;
    if let Err(error) = settled {
        if matches!(error.kind(), ErrorKind::ResultNotKept | ErrorKind::Lost) {
            return Err(error.into());
        }
        // Reporting this failure instead would invite doing the work again.
        tracing::warn!(%error, "the work finished, but that is not recorded yet");
    }
    Ok(Outcome::Ran(value))
}

/// Writes in a task of its own, which the caller cannot cancel, and keeps the lock until then.
fn settle(
    stake: Box<Stake>,
    write: impl FnOnce(&Stake) -> BoxFuture<'_, Result<()>> + Send + 'static,
) -> BoxFuture<'static, Result<(Result<()>, Guard)>> {
    let (client, held) = (stake.ledger.client.clone(), stake.guard.held());
    let (sender, mut settled) = oneshot::channel();
    client.driver().spawn(async move {
        let outcome = write(&stake).await;
        drop(sender.send((outcome, stake.guard)));
    });
    Box::pin(async move {
        let reply = tokio::select! {
            biased;
            reply = &mut settled => reply,
            _ = held.lost() => within(PATIENCE, async { Ok(settled.await) }).await?,
        };
        reply.map_err(|_| Error::closed())
    })
}

impl Deref for Attempt {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.held
    }
}

impl<T> Deref for Claim<T> {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        &self.attempt
    }
}

impl<T> fmt::Debug for Claim<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.attempt).finish()
    }
}
