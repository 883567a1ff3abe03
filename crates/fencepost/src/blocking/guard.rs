//! Guards whose release blocks.

use std::fmt;
use std::ops::Deref;

use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::lock::guard::{Held, LockLint, warn_unless_released};
use crate::lock::lock_all::MultiHeld;

/// A blocking [`Guard`](crate::Guard). It dereferences to [`Held`].
///
/// Dropping it does not block: the client's thread sends the release.
#[must_use = "the lock is released as soon as its guard is dropped"]
pub struct Guard<Lint = LockLint> {
    pub(super) inner: crate::Guard<Lint>,
    pub(super) runtime: Runtime,
}

/// A blocking [`MultiGuard`](crate::MultiGuard). It dereferences to [`MultiHeld`].
#[must_use = "the locks are released as soon as their guard is dropped"]
pub struct MultiGuard<Lint = LockLint> {
    pub(super) inner: crate::MultiGuard<Lint>,
    pub(super) runtime: Runtime,
}

impl Guard {
    /// A view of this guard to hand to other threads.
    pub fn held(&self) -> Held {
        self.inner.held()
    }

    /// Releases the lock, and blocks until the store confirms it. See [`crate::Guard::release`].
    pub fn release(self) -> Result<()> {
        self.runtime.wait(self.inner.release())
    }

    /// Turns a write guard into a read guard. See [`crate::Guard::downgrade`].
    pub fn downgrade(self) -> Result<Self> {
        Ok(Self { inner: self.runtime.wait(self.inner.downgrade())?, runtime: self.runtime })
    }

    pub(super) fn run<T, E: From<Error>>(
        self,
        work: impl FnOnce(Held) -> Result<T, E>,
    ) -> Result<T, E> {
        conclude(work(self.held()), self.check(), self.release())
    }
}

impl MultiGuard {
    /// A view of these locks to hand to other threads.
    pub fn held(&self) -> MultiHeld {
        self.inner.held()
    }

    /// Releases all the locks. See [`crate::MultiGuard::release`].
    pub fn release(self) -> Result<()> {
        self.runtime.wait(self.inner.release())
    }

    pub(super) fn run<T, E: From<Error>>(
        self,
        work: impl FnOnce(MultiHeld) -> Result<T, E>,
    ) -> Result<T, E> {
        conclude(work(self.held()), self.check(), self.release())
    }
}

/// Blocking work cannot be stopped at a loss, so the loss is reported after it.
fn conclude<T, E: From<Error>>(
    outcome: Result<T, E>,
    held_throughout: Result<()>,
    released: Result<()>,
) -> Result<T, E> {
    let value = outcome?;
    held_throughout?;
    warn_unless_released(released);
    Ok(value)
}

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.inner
    }
}

impl Deref for MultiGuard {
    type Target = MultiHeld;

    fn deref(&self) -> &MultiHeld {
        &self.inner
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl fmt::Debug for MultiGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
