//! Run-once, with the work on the caller's thread.

use std::ops::Deref;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::once::{self, Attempt, Decision, History, IfInterrupted, Outcome, Record, conclude};

/// A blocking [`Once`](crate::once::Once). Set its options, then call [`run`](Self::run).
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run` is called"]
pub struct Once {
    pub(super) inner: crate::once::Once,
    pub(super) runtime: Runtime,
}

impl Once {
    /// Ties the key to this request. See [`crate::once::Once::fingerprint`].
    pub fn fingerprint(self, request: &(impl Serialize + ?Sized)) -> Self {
        Self { inner: self.inner.fingerprint(request), ..self }
    }

    /// How long the result is kept. See [`crate::once::Once::keep`].
    pub fn keep(self, keep: Duration) -> Self {
        Self { inner: self.inner.keep(keep), ..self }
    }

    /// Gives one success in each period. See [`crate::once::Once::every`].
    pub fn every(self, period: Duration) -> Self {
        Self { inner: self.inner.every(period), ..self }
    }

    /// Notes this run for [`history`](Self::history). See [`crate::once::Once::with_history`].
    pub fn with_history(self) -> Self {
        Self { inner: self.inner.with_history(), ..self }
    }

    /// How long to wait for another caller's run. See [`crate::once::Once::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { inner: self.inner.timeout(timeout), ..self }
    }

    /// Describes the run in its lock's status. See [`crate::once::Once::label`].
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { inner: self.inner.label(label), ..self }
    }

    /// Chooses between at most once, the default, and at least once.
    pub fn if_interrupted(self, choice: IfInterrupted) -> Self {
        Self { inner: self.inner.if_interrupted(choice), ..self }
    }

    /// Runs `work` on this thread, unless it has run. See [`crate::once::Once::run`].
    ///
    /// `work` goes on if its lock is lost. Its result is still returned, and is recorded unless
    /// another caller has taken over by then.
    pub fn run<T, E>(self, work: impl FnOnce(Attempt) -> Result<T, E>) -> Result<Outcome<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        carry_out(&self.runtime, self.runtime.wait(self.inner.decide())?, work)
    }

    /// Like [`run`](Self::run), but gives `None` instead of waiting for another caller's run.
    pub fn try_run<T, E>(
        self,
        work: impl FnOnce(Attempt) -> Result<T, E>,
    ) -> Result<Option<Outcome<T>>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let decision = self.runtime.wait(self.inner.try_decide())?;
        decision.map(|decision| carry_out(&self.runtime, decision, work)).transpose()
    }

    /// The first half of [`run`](Self::run). See [`crate::once::Once::begin`].
    pub fn begin<T: DeserializeOwned>(self) -> Result<Begun<T>> {
        Ok(match self.runtime.wait(self.inner.decide())?.typed()? {
            once::Begun::Claimed(inner) => Begun::Claimed(Claim { inner, runtime: self.runtime }),
            once::Begun::Replayed(value) => Begun::Replayed(value),
        })
    }

    /// The key's record. See [`crate::once::Once::record`].
    pub fn record(&self) -> Result<Option<Record>> {
        let once = self.inner.clone();
        self.runtime.wait(async move { once.record().await })
    }

    /// How the key's last runs went. See [`crate::once::Once::history`].
    pub fn history(&self) -> Result<History> {
        let once = self.inner.clone();
        self.runtime.wait(async move { once.history().await })
    }

    /// The name of the key's lock. See [`crate::once::Once::lock_name`].
    pub fn lock_name(&self) -> Result<String> {
        self.inner.lock_name()
    }

    /// Removes the key's record. See [`crate::once::Once::forget`].
    pub fn forget(&self) -> Result<bool> {
        let once = self.inner.clone();
        self.runtime.wait(async move { once.forget().await })
    }
}

fn carry_out<T: Serialize + DeserializeOwned, E: From<Error>>(
    runtime: &Runtime,
    decision: Decision,
    work: impl FnOnce(Attempt) -> Result<T, E>,
) -> Result<Outcome<T>, E> {
    match decision.typed()? {
        once::Begun::Replayed(value) => Ok(Outcome::Replayed(value)),
        once::Begun::Claimed(claim) => {
            let (outcome, settling) = claim.perform(work);
            conclude(outcome, runtime.wait(settling))
        }
    }
}

/// What [`Once::begin`] found.
#[derive(Debug)]
#[must_use = "a claim that is dropped counts as an interrupted run"]
pub enum Begun<T> {
    /// It is this caller's turn to do the work.
    Claimed(Claim<T>),
    /// An earlier call did the work, and this is the result that was kept.
    Replayed(T),
}

/// A blocking [`Claim`](crate::once::Claim). It dereferences to [`Attempt`].
#[derive(Debug)]
#[must_use = "a claim that is dropped counts as an interrupted run"]
pub struct Claim<T> {
    inner: once::Claim<T>,
    runtime: Runtime,
}

impl<T: Serialize> Claim<T> {
    /// Records that the work succeeded. See [`crate::once::Claim::finish`].
    pub fn finish(self, result: &T) -> Result<()> {
        self.runtime.wait(self.inner.settle(Some(result)))
    }

    /// Lets the next caller run the work afresh. See [`crate::once::Claim::fail`].
    pub fn fail(self) -> Result<()> {
        self.runtime.wait(self.inner.settle(None))
    }
}

impl<T> Deref for Claim<T> {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        &self.inner
    }
}

/// A blocking [`Interrupted`](crate::once::Interrupted), to which it dereferences.
#[derive(Clone, Debug)]
pub struct Interrupted {
    pub(super) inner: crate::once::Interrupted,
    pub(super) runtime: Runtime,
}

impl Interrupted {
    /// Records that the work applied. See [`crate::once::Interrupted::finish`].
    pub fn finish(&self, result: &(impl Serialize + ?Sized)) -> Result<bool> {
        self.runtime.wait(self.inner.record(result))
    }

    /// Lets the next caller run the work. See [`crate::once::Interrupted::forget`].
    pub fn forget(&self) -> Result<bool> {
        self.runtime.wait(self.inner.forget())
    }
}

impl Deref for Interrupted {
    type Target = crate::once::Interrupted;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}
