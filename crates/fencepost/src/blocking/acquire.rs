//! The builders that the blocking faces return.

use std::time::Duration;

use super::guard::{Guard, MultiGuard};
use crate::base::error::{Error, Result};
use crate::driver::Runtime;
use crate::lock::guard::Held;
use crate::lock::lock_all::MultiHeld;
use crate::lock::owner::Owner;

/// A blocking [`Acquire`](crate::Acquire). Set its options, then [`wait`](Self::wait) or
/// [`run`](Self::run).
#[derive(Debug)]
#[must_use = "nothing is locked until `wait` or `run` is called"]
pub struct Acquire {
    pub(super) inner: crate::Acquire,
    pub(super) runtime: Runtime,
}

/// A blocking [`TryAcquire`](crate::TryAcquire), which waits for the store but not for the lock.
#[derive(Debug)]
#[must_use = "nothing is locked until `wait` or `run` is called"]
pub struct TryAcquire {
    pub(super) inner: crate::TryAcquire,
    pub(super) runtime: Runtime,
}

/// A blocking [`LockAll`](crate::LockAll).
#[derive(Debug)]
#[must_use = "nothing is locked until `wait` or `run` is called"]
pub struct LockAll {
    pub(super) inner: crate::LockAll,
    pub(super) runtime: Runtime,
}

macro_rules! forward_options {
    () => {
        /// Says what the lock is for. See [`crate::Acquire::label`].
        pub fn label(self, label: impl Into<String>) -> Self {
            Self { inner: self.inner.label(label), ..self }
        }

        /// Holds the lock no longer than this. See [`crate::Acquire::expire_after`].
        pub fn expire_after(self, limit: Duration) -> Self {
            Self { inner: self.inner.expire_after(limit), ..self }
        }

        /// Takes the lock for an [`Owner`], whose locks nest.
        pub fn owner(self, owner: &Owner) -> Self {
            Self { inner: self.inner.owner(owner), ..self }
        }
    };
}

impl Acquire {
    /// Gives up after this long. See [`crate::Acquire::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { inner: self.inner.timeout(timeout), ..self }
    }

    /// Sheds load. See [`crate::Acquire::max_waiters`].
    pub fn max_waiters(self, most: usize) -> Self {
        Self { inner: self.inner.max_waiters(most), ..self }
    }

    forward_options!();

    /// Blocks until the lock is held.
    pub fn wait(self) -> Result<Guard> {
        Ok(Guard { inner: self.runtime.wait(self.inner)?, runtime: self.runtime })
    }

    /// Takes the lock, runs `work` on this thread, and releases the lock afterwards.
    ///
    /// Work that has finished has its result returned even if the lock was lost meanwhile, since a
    /// retry would do it twice. The loss is logged and counted. To fail instead, end the work with
    /// [`check`](Held::check).
    pub fn run<T, E: From<Error>>(self, work: impl FnOnce(Held) -> Result<T, E>) -> Result<T, E> {
        self.wait()?.run(work)
    }
}

impl TryAcquire {
    forward_options!();

    /// Blocks until the store answers, and gives `None` if the lock is busy.
    pub fn wait(self) -> Result<Option<Guard>> {
        Ok(self.runtime.wait(self.inner)?.map(|inner| Guard { inner, runtime: self.runtime }))
    }

    /// Like [`Acquire::run`], but gives `None` without running `work` if the lock is busy.
    pub fn run<T, E: From<Error>>(
        self,
        work: impl FnOnce(Held) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        self.wait()?.map(|guard| guard.run(work)).transpose()
    }
}

impl LockAll {
    /// Gives up after this long for all the locks together. See [`crate::LockAll::timeout`].
    pub fn timeout(self, total: Duration) -> Self {
        Self { inner: self.inner.timeout(total), ..self }
    }

    /// Sheds load. See [`crate::Acquire::max_waiters`].
    pub fn max_waiters(self, most: usize) -> Self {
        Self { inner: self.inner.max_waiters(most), ..self }
    }

    forward_options!();

    /// Blocks until all the locks are held.
    pub fn wait(self) -> Result<MultiGuard> {
        Ok(MultiGuard { inner: self.runtime.wait(self.inner)?, runtime: self.runtime })
    }

    /// Like [`Acquire::run`], under all the locks.
    pub fn run<T, E: From<Error>>(
        self,
        work: impl FnOnce(MultiHeld) -> Result<T, E>,
    ) -> Result<T, E> {
        self.wait()?.run(work)
    }
}
