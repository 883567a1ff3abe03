//! The right to run the work, from its grant until the outcome is recorded.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::Serialize;

use super::Outcome;
use super::body::RecordBody;
use super::run::{ActiveRun, Ending, Settling};
use crate::base::error::{Error, ErrorKind, Result};
use crate::lock::guard::Held;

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
    run: Box<ActiveRun>,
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
    pub(super) fn new(run: Box<ActiveRun>) -> Self {
        let attempt = Attempt {
            held: run.guard.held(),
            lock_name: run.job.record.lock_name(),
            after_interruption: run.after_interruption,
        };
        Self { attempt, run, result: PhantomData }
    }

    /// Records that the work succeeded, and releases the lock. Through an outage the client keeps
    /// trying for 5 minutes. This waits for that, but only for 5 seconds once the lock is lost.
    ///
    /// # Errors
    ///
    /// - [`ResultNotKept`](ErrorKind::ResultNotKept): the key is done, but has no result to replay.
    /// - [`Lost`](ErrorKind::Lost): another caller took over meanwhile, and its record stands.
    /// - Any other: the store has not confirmed the success, so the key may count as interrupted.
    ///
    /// # Cancel safety
    ///
    /// Recording starts with the call, and carries on if the future is dropped.
    pub fn finish(self, result: &T) -> impl Future<Output = Result<()>> + Send + use<T>
    where
        T: Serialize,
    {
        self.settle(Some(result))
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

    /// Does the work on this thread, unless the lock has been lost since it was claimed.
    pub(crate) fn perform<E: From<Error>>(
        self,
        work: impl FnOnce(Attempt) -> Result<T, E>,
    ) -> (Result<T, E>, Settling)
    where
        T: Serialize,
    {
        if let Err(lost) = self.check() {
            return (Err(lost.into()), self.run.settle(Ending::NotStarted));
        }
        let outcome = work(self.attempt.clone());
        let settling = self.settle(outcome.as_ref().ok());
        (outcome, settling)
    }

    /// Records a success, or else withdraws.
    pub(crate) fn settle(self, result: Option<&T>) -> Settling
    where
        T: Serialize,
    {
        let Some(result) = result else { return self.withdraw() };
        let job = &self.run.job;
        let (body, kept) = RecordBody::finished(&job.record.key, job.fingerprint.clone(), result);
        self.run.settle(Ending::Succeeded(body, kept))
    }

    /// Work that fails without its lock may have been cut short by that, so its mark stays.
    fn withdraw(self) -> Settling {
        match self.check() {
            Ok(()) => self.run.settle(Ending::Failed),
            Err(lost) => Box::pin(std::future::ready(Err(lost))),
        }
    }
}

/// How every form of `run` ends. Work that finished has its result returned, since an error would
/// invite doing it again. What went wrong in recording it has been logged and counted.
pub(crate) fn conclude<T, E: From<Error>>(
    outcome: Result<T, E>,
    settled: Result<()>,
) -> Result<Outcome<T>, E> {
    match (outcome?, settled) {
        // Its duplicates get this error, so the program is told at once.
        (_, Err(error)) if error.kind() == ErrorKind::ResultNotKept => Err(error.into()),
        (value, _) => Ok(Outcome::Ran(value)),
    }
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
