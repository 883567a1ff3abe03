//! The handle with which a test provokes faults, and the names under which stores are shared.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::Server;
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
        let Some(clock) = self.server.clock.get() else { return 0 };
        lock(&self.server.data).queues.evict(&Name::stored(name), |_| true, clock.now())
    }

    /// Starts or ends an outage. During one, every request fails and leases keep running out.
    pub fn set_reachable(&self, reachable: bool) {
        lock(&self.server.data).down = !reachable;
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

/// The store of this name, which is new if nobody is using it.
pub(super) fn named(name: &str) -> Arc<Server> {
    static SERVERS: Mutex<BTreeMap<String, Weak<Server>>> = Mutex::new(BTreeMap::new());
    let mut servers = lock(&SERVERS);
    servers.retain(|_, server| server.strong_count() > 0);
    servers.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
        let server = Arc::default();
        servers.insert(name.to_owned(), Arc::downgrade(&server));
        server
    })
}
