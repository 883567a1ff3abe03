//! Guards whose release blocks.

use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::lock::guard::{Held, LockLint, warn_unless_released};
use crate::lock::handle::Handle;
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

    /// Keeps the lock for this long with no process. See [`crate::Guard::detach`].
    pub fn detach(self, duration: Duration) -> Result<Handle> {
        self.runtime.wait(self.inner.detach(duration))
    }

    /// Runs `work` on this thread, and then releases the lock, as [`Acquire::run`](super::Acquire::run).
    pub fn run<T, E: From<Error>>(self, work: impl FnOnce(Held) -> Result<T, E>) -> Result<T, E> {
        self.check()?;
        let outcome = work(self.held());
        warn_unless_released(self.release());
        outcome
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
        self.check()?;
        let outcome = work(self.held());
        warn_unless_released(self.release());
        outcome
    }
}

impl Held {
    /// Blocks this thread until the lock is lost, and gives the reason, or `None` after `timeout`.
    /// It is [`lost`](Self::lost) for code with no runtime.
    pub fn wait_lost(&self, timeout: Duration) -> Option<Error> {
        let held = self.clone();
        wait_at_most(timeout, &self.runtime(), async move { held.lost().await });
        self.check().err()
    }
}

impl MultiHeld {
    /// As [`Held::wait_lost`], for any of the locks.
    pub fn wait_lost(&self, timeout: Duration) -> Option<Error> {
        let (all, (_, first)) = (self.clone(), self.iter().next()?);
        wait_at_most(timeout, &first.runtime(), async move { all.lost().await });
        self.check().err()
    }
}

/// A runtime that has stopped ends the wait, and has ended its locks too.
fn wait_at_most(
    timeout: Duration,
    runtime: &Runtime,
    lost: impl Future<Output = Error> + Send + 'static,
) {
    let _ = runtime.wait(async move { Ok(tokio::time::timeout(timeout, lost).await) });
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
