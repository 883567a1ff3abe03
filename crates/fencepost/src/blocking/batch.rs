//! Batches whose callers block.

use std::time::Duration;

use super::faces::Mutex;
use crate::base::error::Result;
use crate::driver::Runtime;
use crate::lock::guard::Held;

/// A blocking [`Batch`](crate::Batch). Clones share the queue and its limits.
#[derive(Debug)]
pub struct Batch<R, T> {
    inner: crate::Batch<R, T>,
    runtime: Runtime,
}

/// A blocking [`Submit`](crate::Submit).
#[derive(Debug)]
#[must_use = "nothing is submitted until `wait` is called"]
pub struct Submit<R, T> {
    inner: crate::Submit<R, T>,
    runtime: Runtime,
}

impl Mutex {
    /// Serves many threads' requests under one grant. `work` runs on a thread of the client's. See
    /// [`crate::Mutex::batch`].
    pub fn batch<F, R, T, E>(&self, work: F) -> Batch<R, T>
    where
        F: Fn(Held, Vec<R>) -> Result<Vec<T>, E> + Send + Sync + 'static,
        R: Send + 'static,
        T: Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Batch { inner: self.inner.batch_blocking(work), runtime: self.runtime.clone() }
    }
}

impl<R, T> Batch<R, T> {
    /// See [`crate::Batch::max_size`].
    #[must_use]
    pub fn max_size(self, most: usize) -> Self {
        Self { inner: self.inner.max_size(most), ..self }
    }

    /// See [`crate::Batch::max_queue`].
    #[must_use]
    pub fn max_queue(self, most: usize) -> Self {
        Self { inner: self.inner.max_queue(most), ..self }
    }

    /// Queues a request. See [`crate::Batch::submit`].
    pub fn submit(&self, request: R) -> Submit<R, T> {
        Submit { inner: self.inner.submit(request), runtime: self.runtime.clone() }
    }
}

impl<R: Send + 'static, T: Send + 'static> Submit<R, T> {
    /// Gives up after this long. See [`crate::Submit::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { inner: self.inner.timeout(timeout), ..self }
    }

    /// Blocks until the request has its result.
    pub fn wait(self) -> Result<T> {
        self.runtime.wait(self.inner)
    }
}

impl<R, T> Clone for Batch<R, T> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), runtime: self.runtime.clone() }
    }
}
