//! Re-entry.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use crate::base::name::Name;
use crate::base::sync::lock;
use crate::client::Client;
use crate::lock::held_ticket::HeldTicket;

/// An identity whose locks nest and count, as a thread's do in Java.
///
/// Tasks move between threads, so the owner is named instead of guessed. When an owner asks for a
/// lock that it holds through the same client, it gets another guard at once, with the same token.
/// The lock is released with the last of them. Clones are the same owner.
///
/// - An exclusive holder may also read. When its last write guard goes, the lock is downgraded.
///   A [`Mutex`](crate::Mutex) stays exclusive until the last guard of any kind goes, because
///   Redisson and Curator store it in a form that cannot become a reader's.
/// - A reader may not write, since it would wait for itself. That is an
///   [`Invalid`](crate::ErrorKind::Invalid) error.
/// - On a semaphore, an owner uses the permits of its first acquire however often it acquires.
///   Asking for more than those is an [`Invalid`](crate::ErrorKind::Invalid) error.
/// - The first acquire's `label` and `expire_after` stand for all.
/// - Once the lock is lost, the owner's further acquires of it fail with
///   [`Lost`](crate::ErrorKind::Lost) until all its guards are dropped.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let (order, owner) = (client.mutex("order/7"), fencepost::Owner::new());
///
/// let outer = order.lock().owner(&owner).await?;
/// let inner = order.lock().owner(&owner).await?;
/// assert_eq!(inner.token(), outer.token());
///
/// inner.release().await?;
/// assert!(order.try_lock().await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Owner(Arc<Mutex<HashMap<Key, Weak<Reentry>>>>);

/// A client's key, and a name.
type Key = (usize, Name);

/// What one owner has of one lock. It lasts while the owner acquires or holds that lock.
pub(super) struct Reentry {
    /// Locked while an acquire queues, so that the owner's others share what it gets.
    pub turn: tokio::sync::Mutex<()>,
    /// The last ticket that was granted.
    pub ticket: Mutex<Weak<HeldTicket>>,
    owner: Owner,
    key: Key,
}

impl Owner {
    /// An owner unlike any other.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn reentry(&self, client: &Client, name: &Name) -> Arc<Reentry> {
        let key = (client.key(), name.clone());
        let mut entries = lock(&self.0);
        entries.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (turn, ticket) = Default::default();
            let reentry = Arc::new(Reentry { turn, ticket, owner: self.clone(), key: key.clone() });
            entries.insert(key, Arc::downgrade(&reentry));
            reentry
        })
    }
}

impl Drop for Reentry {
    fn drop(&mut self) {
        let mut entries = lock(&self.owner.0);
        // A new entry may have taken this one's place already.
        if entries.get(&self.key).is_some_and(|reentry| reentry.strong_count() == 0) {
            entries.remove(&self.key);
        }
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owner").field(&Arc::as_ptr(&self.0)).finish()
    }
}
