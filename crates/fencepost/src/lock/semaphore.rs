//! The lock with a limited number of holders.

use std::num::NonZeroU32;

use crate::base::error::Error;
use crate::base::ticket::Kind;
use crate::client::Client;
use crate::lock::acquire::{Acquire, TryAcquire};
use crate::lock::acquisition::Acquisition;

/// A lock with up to `limit` holders at a time, granted in the order of asking.
///
/// A dead holder's permit comes back after its lease. All users of a name must agree on the limit:
/// while it is in use, another limit is an [`Invalid`](crate::ErrorKind::Invalid) error, unless
/// the caller allows for a [`changing_limit`](Self::changing_limit).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let exports = client.semaphore("exports", 2);
///
/// let _permits = (exports.acquire().await?, exports.acquire().await?);
/// assert!(exports.try_acquire().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Semaphore(Acquisition);

impl Client {
    /// The semaphore of this name, with at least one permit. Names are as for
    /// [`mutex`](Self::mutex).
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Semaphore {
        let limit = NonZeroU32::new(limit);
        let kind = Kind::Permit(limit.unwrap_or(NonZeroU32::MIN));
        let mut acquisition = Acquisition::new(self, name.as_ref(), kind);
        if limit.is_none() {
            acquisition.request =
                Err(Error::invalid("a semaphore's limit is 0, and must be at least 1"));
        }
        Semaphore(acquisition)
    }
}

impl Semaphore {
    /// Waits for one permit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and nothing else.
    pub fn acquire(&self) -> Acquire {
        self.acquire_many(1)
    }

    /// Takes a permit if one is free and nobody waits.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_acquire(&self) -> TryAcquire {
        self.try_acquire_many(1)
    }

    /// Waits for several permits under one guard: all or none, in the order of asking. That is at
    /// most the limit, and at most 100. The loss of any one is the loss of all.
    ///
    /// Do not call [`acquire`](Self::acquire) in a loop instead: two such callers can deadlock.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and nothing else.
    pub fn acquire_many(&self, permits: u32) -> Acquire {
        self.0.with(|request| request.permits = permits).waiting()
    }

    /// Takes several permits if they are all free and nobody waits.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_acquire_many(&self, permits: u32) -> TryAcquire {
        self.0.with(|request| request.permits = permits).trying()
    }

    /// Lets this semaphore queue beside callers that give another limit, so that the limit can be
    /// changed while it is in use. Callers that do not allow for that fail meanwhile.
    ///
    /// Permits of two limits are never held together: a caller waits until those with another
    /// limit ahead of it are done. So the larger limit is never passed.
    #[must_use]
    pub fn changing_limit(mut self) -> Self {
        self.0.set(|request| request.other_limits = true);
        self
    }
}
