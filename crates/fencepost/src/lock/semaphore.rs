//! The lock with a limited number of holders.

use std::num::NonZeroU32;

use crate::base::error::{Error, Result};
use crate::base::ticket::Kind;
use crate::client::Client;
use crate::lock::acquire::{Acquire, Target, TryAcquire};

/// A lock with up to `limit` holders at a time, granted in the order of asking.
///
/// A dead holder's permit comes back after its lease. All users of a name must agree on the limit:
/// while it is in use, another limit is an [`Invalid`](crate::ErrorKind::Invalid) error.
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
pub struct Semaphore {
    target: Target,
    limit: u32,
}

impl Client {
    /// The semaphore of this name, with at least one permit. Names are as for
    /// [`mutex`](Self::mutex).
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Semaphore {
        Semaphore { target: Target::new(self, name.as_ref()), limit }
    }
}

impl Semaphore {
    /// Waits for one permit.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and nothing else.
    pub fn acquire(&self) -> Acquire {
        self.target.acquire(self.kind())
    }

    /// Takes a permit if one is free and nobody waits.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_acquire(&self) -> TryAcquire {
        self.target.try_acquire(self.kind())
    }

    fn kind(&self) -> Result<Kind> {
        NonZeroU32::new(self.limit)
            .map(Kind::Permit)
            .ok_or_else(|| Error::invalid("a semaphore's limit is 0, and must be at least 1"))
    }
}
