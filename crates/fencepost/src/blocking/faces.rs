//! The kinds of lock.

use super::acquire::{Acquire, TryAcquire};
use crate::driver::Runtime;

/// A blocking [`Mutex`](crate::Mutex): one holder at a time.
#[derive(Clone, Debug)]
pub struct Mutex {
    pub(super) inner: crate::Mutex,
    pub(super) runtime: Runtime,
}

/// A blocking [`RwLock`](crate::RwLock): many readers or one writer.
#[derive(Clone, Debug)]
pub struct RwLock {
    pub(super) inner: crate::RwLock,
    pub(super) runtime: Runtime,
}

/// A blocking [`Semaphore`](crate::Semaphore): a limited number of holders.
#[derive(Clone, Debug)]
pub struct Semaphore {
    pub(super) inner: crate::Semaphore,
    pub(super) runtime: Runtime,
}

impl Mutex {
    /// Waits for the lock.
    pub fn lock(&self) -> Acquire {
        Acquire { inner: self.inner.lock(), runtime: self.runtime.clone() }
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub fn try_lock(&self) -> TryAcquire {
        TryAcquire { inner: self.inner.try_lock(), runtime: self.runtime.clone() }
    }
}

impl RwLock {
    /// Waits until every earlier writer is done.
    pub fn read(&self) -> Acquire {
        Acquire { inner: self.inner.read(), runtime: self.runtime.clone() }
    }

    /// Waits until every earlier reader and writer is done.
    pub fn write(&self) -> Acquire {
        Acquire { inner: self.inner.write(), runtime: self.runtime.clone() }
    }

    /// Reads if no writer holds or waits.
    pub fn try_read(&self) -> TryAcquire {
        TryAcquire { inner: self.inner.try_read(), runtime: self.runtime.clone() }
    }

    /// Writes if nobody holds or waits.
    pub fn try_write(&self) -> TryAcquire {
        TryAcquire { inner: self.inner.try_write(), runtime: self.runtime.clone() }
    }
}

impl Semaphore {
    /// Waits for one permit.
    pub fn acquire(&self) -> Acquire {
        Acquire { inner: self.inner.acquire(), runtime: self.runtime.clone() }
    }

    /// Takes a permit if one is free and nobody waits.
    pub fn try_acquire(&self) -> TryAcquire {
        TryAcquire { inner: self.inner.try_acquire(), runtime: self.runtime.clone() }
    }

    /// Waits for several permits, all or none. See [`crate::Semaphore::acquire_many`].
    pub fn acquire_many(&self, permits: u32) -> Acquire {
        Acquire { inner: self.inner.acquire_many(permits), runtime: self.runtime.clone() }
    }

    /// Takes several permits if they are all free and nobody waits.
    pub fn try_acquire_many(&self, permits: u32) -> TryAcquire {
        TryAcquire { inner: self.inner.try_acquire_many(permits), runtime: self.runtime.clone() }
    }

    /// Allows for callers with another limit. See [`crate::Semaphore::changing_limit`].
    #[must_use]
    pub fn changing_limit(self) -> Self {
        Self { inner: self.inner.changing_limit(), ..self }
    }
}
