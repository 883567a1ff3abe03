//! Elections whose calls block.

use std::ops::Deref;
use std::time::Duration;

use super::acquire::Acquire;
use super::guard::Guard;
use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::lock::election::{BETWEEN_TERMS, Leader};
use crate::lock::guard::{Held, LockLint};

/// A blocking [`Election`](crate::Election).
#[derive(Clone, Debug)]
pub struct Election {
    pub(super) inner: crate::Election,
    pub(super) runtime: Runtime,
}

/// A blocking [`Campaign`](crate::Campaign).
#[derive(Debug)]
#[must_use = "the candidate does not stand until `wait` or `run` is called"]
pub struct Campaign(Acquire);

/// A blocking [`Leadership`](crate::Leadership). It dereferences to [`Held`].
#[must_use = "the leader resigns as soon as this is dropped"]
pub struct Leadership<Lint = LockLint>(Guard<Lint>);

impl Election {
    /// Stands as a candidate. See [`crate::Election::campaign`].
    pub fn campaign(&self, value: impl Into<String>) -> Campaign {
        Campaign(Acquire { inner: self.inner.stand(value.into()), runtime: self.runtime.clone() })
    }

    /// Runs `work` whenever this candidate leads. See [`crate::Election::lead`].
    ///
    /// A thread cannot be stopped from outside, so `work` must return the error of
    /// [`check`](Held::check) when the lead is lost. The candidate then stands again.
    pub fn lead<T, E: From<Error>>(
        &self,
        value: impl Into<String>,
        mut work: impl FnMut(Held) -> Result<T, E>,
    ) -> Result<T, E> {
        let value = value.into();
        loop {
            let mut deposed = true;
            let outcome = self.campaign(&value).wait()?.0.run(|held| {
                let outcome = work(held.clone());
                deposed = outcome.is_err() && held.check().is_err();
                outcome
            });
            if !deposed {
                return outcome;
            }
            std::thread::sleep(BETWEEN_TERMS);
        }
    }

    /// Who leads now. See [`crate::Election::leader`].
    pub fn leader(&self) -> Result<Option<Leader>> {
        let election = self.inner.clone();
        self.runtime.wait(async move { election.leader().await })
    }

    /// Blocks until the leader is other than `known`. See [`crate::Election::changed`].
    pub fn changed(&self, known: Option<&Leader>) -> Result<Option<Leader>> {
        let (election, known) = (self.inner.clone(), known.cloned());
        self.runtime.wait(async move { election.changed(known.as_ref()).await })
    }
}

impl Campaign {
    /// Withdraws after this long. See [`crate::Acquire::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// Blocks until this candidate leads.
    pub fn wait(self) -> Result<Leadership> {
        self.0.wait().map(Leadership)
    }

    /// Waits to lead, runs `work` on this thread, and then resigns.
    pub fn run<T, E: From<Error>>(self, work: impl FnOnce(Held) -> Result<T, E>) -> Result<T, E> {
        self.0.run(work)
    }
}

impl Leadership {
    /// A view of the lead to hand to other threads.
    pub fn held(&self) -> Held {
        self.0.held()
    }

    /// Hands the lead to the next candidate. See [`crate::Leadership::resign`].
    pub fn resign(self) -> Result<()> {
        self.0.release()
    }
}

impl Deref for Leadership {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.0
    }
}

impl std::fmt::Debug for Leadership {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Leadership").field(&self.0).finish()
    }
}
