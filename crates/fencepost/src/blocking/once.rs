//! Run-once, with the work on the caller's thread.

use std::ops::Deref;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::once::{Attempt, Begun, Decision, IfInterrupted, Outcome, Record, conclude};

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
    /// `work` goes on if its lock is lost. Its result is still recorded, unless another caller
    /// has taken over by then, which is a [`Lost`](crate::ErrorKind::Lost) error.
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

    /// The key's record. See [`crate::once::Once::record`].
    pub fn record(&self) -> Result<Option<Record>> {
        let once = self.inner.clone();
        self.runtime.wait(async move { once.record().await })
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
        Begun::Replayed(value) => Ok(Outcome::Replayed(value)),
        Begun::Claimed(claim) => {
            let outcome = work(claim.clone());
            let settled = runtime.wait(claim.settle_by(&outcome));
            conclude(outcome, settled)
        }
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
