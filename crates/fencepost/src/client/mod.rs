//! The entry point: a connection to one store.

pub(crate) mod break_lock;
mod inspect;

use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};

use crate::base::error::{Error, Result};
use crate::base::lease;
use crate::base::name::Namespace;
use crate::driver::{self, Driver, PATIENCE, Runtime};
use crate::store::{self, Context, Events, Identity, Store, StoreUrl};

/// A connection to one store, and the thread that renews this client's locks.
///
/// Clones share both, so connect once and clone. Locks exclude each other whether they are taken
/// through one client or through many. The thread ends once the client and everything that came
/// from it have been dropped.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    driver: Driver,
    namespace: Namespace,
    /// The URL without credentials or options.
    address: String,
}

/// Settings for a [`Client`], from [`Client::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until `connect` is awaited"]
pub struct ClientBuilder {
    url: String,
    lease: Duration,
    namespace: Option<String>,
    own_thread: bool,
}

impl Client {
    /// Connects with the default settings. See [`ClientBuilder::connect`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing running.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).connect().await
    }

    /// Starts to configure a client of the store at `url`. The [crate's page](crate#stores)
    /// lists the URLs.
    pub fn builder(url: impl AsRef<str>) -> ClientBuilder {
        let url = url.as_ref().to_owned();
        ClientBuilder { url, lease: lease::DEFAULT, namespace: None, own_thread: true }
    }

    /// The lease in force. It differs from the one asked for if a ZooKeeper server changed it.
    pub fn lease(&self) -> Duration {
        self.driver().lease()
    }

    /// On `local:`, the file by whose lock other processes know that this client lives.
    ///
    /// When a process dies, `local:` frees its locks at once. To prevent that while a child
    /// process still works under one, let the child inherit this file: the locks then stay until
    /// the child has gone too, or the lease ends. Other stores always wait for the lease.
    pub fn liveness_file(&self) -> Option<&File> {
        self.driver().liveness_file()
    }

    /// Takes no new work, waits for the work that is running, and closes the connections. Call it
    /// before the process exits, so that the last releases and run-once results reach the store.
    ///
    /// It acts on every clone. Calls that wait for a lock, and later ones, fail with
    /// [`Closed`](crate::ErrorKind::Closed). A guard or claim that is alive counts as running
    /// work, and stays valid: **drop your own guards first**.
    ///
    /// # Errors
    ///
    /// [`Busy`](crate::ErrorKind::Busy) if work is still running after 10 seconds. It keeps its
    /// locks until it ends, or until one lease after the process has. Call this again to wait on.
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if a result could not be written in that
    /// time, or the releases are not confirmed within 5 seconds more.
    ///
    /// # Cancel safety
    ///
    /// Once polled, closing carries on in the background.
    pub async fn close(&self) -> Result<()> {
        self.driver().close().await
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.0.driver
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    /// The same for every clone, and unlike that of any other live client.
    pub(crate) fn key(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl ClientBuilder {
    /// How long the store keeps this client's locks after it last heard from it: 15 seconds by
    /// default, and from 500 ms to 24 hours.
    ///
    /// It does not limit how long a lock is held, since leases are renewed. A short lease frees a
    /// dead holder's lock sooner. A long one rides out longer outages and pauses.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Keeps this client's names apart from those of other namespaces on the same store.
    ///
    /// It is a prefix: in namespace `shop`, the name `stock` is stored as `shop:stock`, and the
    /// path `/stock` as `/shop/stock`. It has 1 to 64 bytes of letters, digits, `-`, `_` and `.`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Renews locks on the Tokio runtime that connects, and starts no thread.
    ///
    /// That saves two switches between threads for each call. In return, **one task that blocks
    /// for most of a lease can cost the client all its locks**, and so does that runtime's end.
    pub fn without_renewal_thread(mut self) -> Self {
        self.own_thread = false;
        self
    }

    /// Connects, and makes sure that the store answers.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a bad URL or setting,
    /// [`Refused`](crate::ErrorKind::Refused) for bad credentials, and
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if there is no answer within 5 seconds.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing running.
    pub async fn connect(self) -> Result<Client> {
        let Ok(current) = Handle::try_current() else {
            return Err(Error::invalid("a Client needs a Tokio runtime; see fencepost::blocking"));
        };
        // Only a runtime of one thread can pause its time, which `memory:` must then obey.
        let may_pause = current.runtime_flavor() == RuntimeFlavor::CurrentThread
            && StoreUrl::parse(&self.url)?.scheme == "memory";
        let runtime = if self.own_thread && !may_pause {
            Runtime::start()?
        } else {
            Runtime::shared(current)
        };
        self.connect_on(runtime).await
    }

    pub(crate) async fn connect_on(self, runtime: Runtime) -> Result<Client> {
        self.connect_through(runtime, Identity::new()?, store::connect).await
    }

    /// Connects to whatever store `open` makes of the URL.
    pub(crate) async fn connect_through<F>(
        self,
        runtime: Runtime,
        identity: Identity,
        open: impl FnOnce(StoreUrl, Context) -> F,
    ) -> Result<Client>
    where
        F: Future<Output = Result<Arc<dyn Store>>> + Send + 'static,
    {
        lease::check(self.lease)?;
        let namespace = self.namespace.as_deref().map(Namespace::new).transpose()?;
        let url = StoreUrl::parse(&self.url)?;
        let address = url.to_string();
        let client = identity.client;
        let (events, event_inbox) = Events::channel();
        let opening = Box::pin(open(
            url,
            Context { identity, lease: self.lease, events, access: Default::default() },
        ));
        let store = runtime
            .run(driver::within(PATIENCE, opening))
            .await
            .map_err(|error| if error.is_outage() { error.noting(&address) } else { error })?;
        let driver = Driver::start(runtime, store, event_inbox, client, self.lease);
        tracing::debug!(store = %address, lease = ?driver.lease(), "connected");
        Ok(Client(Arc::new(Inner { driver, namespace: namespace.unwrap_or_default(), address })))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("store", &self.0.address).finish_non_exhaustive()
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("lease", &self.lease)
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
