//! The handle with which a test provokes faults.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Data, Server, named};
use crate::base::clock::Moment;
use crate::base::name::Name;
use crate::base::sync::lock;

/// A `memory:` store that several clients can share, and that a test can make fail.
///
/// Plain `memory:` gives each client a store of its own. Like it, this one runs on the clock of
/// the runtime where its first client connects, so it obeys [`tokio::time::pause`].
///
/// ```
/// use fencepost::{Client, ErrorKind, MemoryStore};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> fencepost::Result<()> {
/// let store = MemoryStore::new();
/// let client = Client::connect(store.url()).await?;
///
/// let guard = client.mutex("job").lock().await?;
/// store.revoke("job");
/// guard.lost().await;
///
/// store.set_reachable(false);
/// let error = client.mutex("job").try_lock().await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Unreachable);
/// # Ok(()) }
/// ```
///
/// [`tokio::time::pause`]: https://docs.rs/tokio/1/tokio/time/fn.pause.html
#[derive(Clone)]
pub struct MemoryStore {
    url: String,
    server: Arc<Server>,
}

impl MemoryStore {
    /// An empty store. It lasts as long as this handle or one of its clients does.
    pub fn new() -> Self {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let name = format!("fencepost-{}", CREATED.fetch_add(1, Ordering::Relaxed));
        Self { server: named(&name), url: format!("memory:{name}") }
    }

    /// The URL with which clients in this process connect to it.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Takes a lock away from its holders, and returns how many there were. Their guards are
    /// lost as soon as their clients hear of it.
    ///
    /// For a client with a namespace, give the full name, such as `shop:stock/42`.
    pub fn revoke(&self, name: &str) -> usize {
        self.with_data(|data, now| data.queues.evict(&Name::stored(name), |_| true, now))
    }

    /// Like [`revoke`](Self::revoke), but the holders are not told: their guards stay valid beside
    /// the next holder's, and only their release reports the loss.
    ///
    /// On a real store this is the time between a loss and the news of it. Code that writes
    /// without a fence does its damage then, so this is the fault to test it with.
    pub fn revoke_unheard(&self, name: &str) -> usize {
        self.with_data(|data, now| data.queues.evict_unheard(&Name::stored(name), now))
    }

    /// Pauses the clients that hold this lock until [`resume`](Self::resume), as if their processes
    /// were stopped, and returns how many it paused.
    ///
    /// Their requests wait and all of their leases run out, so others take over. They notice
    /// nothing: their guards stay valid, like one that was checked just before the process stopped.
    pub fn pause_holders(&self, name: &str) -> usize {
        self.with_data(|data, now| {
            let mut clients = data.queues.holding_clients(&Name::stored(name), now);
            clients.retain(|client| client.pause());
            data.paused.extend_from_slice(&clients);
            clients.len()
        })
    }

    /// Lets every paused client go on. Each then learns what it has lost.
    pub fn resume(&self) {
        lock(&self.server.data).paused.drain(..).for_each(|client| client.resume());
    }

    /// Starts or ends an outage. During one, every request fails and leases keep running out.
    pub fn set_reachable(&self, reachable: bool) {
        lock(&self.server.data).down = !reachable;
    }

    /// Draws tokens at the join, as SQL and ZooKeeper do, and gives each waiter's place.
    #[cfg(test)]
    pub(crate) fn draw_tokens_at_join(&self) {
        lock(&self.server.data).queues.tokens_at_join = true;
    }

    /// The tokens of the live holders. It changes nothing, so it causes no grant.
    #[cfg(test)]
    pub(crate) fn tokens_of(&self, name: &str) -> Vec<crate::Token> {
        self.with_data(|data, now| data.queues.tokens(&Name::stored(name), now))
    }

    /// Nothing is stored until a client has connected.
    fn with_data<T: Default>(&self, call: impl FnOnce(&mut Data, Moment) -> T) -> T {
        let clock = self.server.clock.get();
        clock.map(|(clock, _)| call(&mut lock(&self.server.data), clock.now())).unwrap_or_default()
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

/// Shows every name that it has a queue or a record for, expired or not.
impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = lock(&self.server.data);
        let names: Vec<_> = data.queues.names().chain(data.records.names()).collect();
        f.debug_tuple("MemoryStore").field(&self.url).field(&names).finish()
    }
}
