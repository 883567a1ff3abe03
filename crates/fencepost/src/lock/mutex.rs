//! The exclusive lock.

use crate::base::ticket::Kind;
use crate::client::Client;
use crate::lock::acquire::{Acquire, TryAcquire};
use crate::lock::acquisition::Acquisition;

/// A lock with one holder at a time, granted in the order of asking.
///
/// It is only a name: cheap to make and clone, and tied to no guard. It is not re-entrant unless
/// you pass an [`Owner`](crate::Owner).
///
/// ```
/// use std::time::Duration;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let stock = client.mutex("stock/42");
/// stock.lock().label("checkout").run(async |held| {
///     let busy = stock.lock().timeout(Duration::from_secs(2)).await.unwrap_err();
///     assert_eq!(busy.holders()[0].label.as_deref(), Some("checkout"));
///     held.check()
/// }).await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Mutex(pub(super) Acquisition);

impl Client {
    /// The mutex of this name.
    ///
    /// A name has 1 to 512 bytes, is compared byte for byte, and does not start with
    /// `fencepost:`. A bad one fails each attempt to lock it.
    pub fn mutex(&self, name: impl AsRef<str>) -> Mutex {
        Mutex(Acquisition::new(self, name.as_ref(), Kind::Mutex))
    }
}

impl Mutex {
    /// Waits for the lock.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future gives up its place in line, and nothing else.
    pub fn lock(&self) -> Acquire {
        self.0.clone().waiting()
    }

    /// Takes the lock if nobody holds it or waits for it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn try_lock(&self) -> TryAcquire {
        self.0.clone().trying()
    }
}
