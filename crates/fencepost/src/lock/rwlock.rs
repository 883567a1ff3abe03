//! The lock with many readers or one writer.

use crate::base::ticket::Kind;
use crate::client::Client;
use crate::lock::acquire::{Acquire, TryAcquire};
use crate::lock::acquisition::Acquisition;

/// A lock for many readers or one writer, granted in the order of asking.
///
/// A reader waits behind any earlier writer, so writers never starve. A [`Mutex`](crate::Mutex) of
/// the same name counts as a writer. A writer can [downgrade](crate::Guard::downgrade), and a
/// reader cannot upgrade.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let config = client.rwlock("config");
///
/// let writer = config.write().await?;
/// assert!(config.try_read().await?.is_none());
///
/// let _reader = writer.downgrade().await?;
/// assert!(config.try_read().await?.is_some());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RwLock(Acquisition);

impl Client {
    /// The read-write lock of this name. Names are as for [`mutex`](Self::mutex).
    pub fn rwlock(&self, name: impl AsRef<str>) -> RwLock {
        RwLock(Acquisition::new(self, name.as_ref(), Kind::Write))
    }
}

impl RwLock {
    /// Waits until every earlier writer is done.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and nothing else.
    pub fn read(&self) -> Acquire {
        self.0.with(|request| request.kind = Kind::Read).waiting()
    }

    /// Waits until every earlier reader and writer is done.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and admits the readers that it held back.
    pub fn write(&self) -> Acquire {
        self.0.clone().waiting()
    }

    /// Reads if no writer holds or waits.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_read(&self) -> TryAcquire {
        self.0.with(|request| request.kind = Kind::Read).trying()
    }

    /// Writes if nobody holds or waits.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_write(&self) -> TryAcquire {
        self.0.clone().trying()
    }
}
