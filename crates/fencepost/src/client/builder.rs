//! A client's settings, and how it starts.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::Client;
use crate::base::error::{Error, ErrorKind, Result, Source};
use crate::base::lease;
use crate::base::name::Namespace;
use crate::base::timeout::OPENING;
use crate::driver::{Driver, Runtime, Shared};
use crate::store::access::{Login, TlsIdentity};
use crate::store::{self, Access, Context, Events, Identity, Store, StoreUrl};

/// Settings for a [`Client`], from [`Client::builder`].
#[derive(Clone)]
#[must_use = "a builder does nothing until `connect` is awaited"]
pub struct ClientBuilder {
    url: String,
    lease: Option<Duration>,
    namespace: Option<String>,
    command: Option<String>,
    access: Access,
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
        let (url, (lease, namespace, command, access)) = (url.as_ref().into(), Default::default());
        ClientBuilder { url, lease, namespace, command, access, own_thread: true }
    }
}

impl ClientBuilder {
    /// How long the store keeps this client's locks after it last heard from it: from 500 ms to
    /// 24 hours. The default is 15 seconds, and 40 on ZooKeeper.
    ///
    /// It does not limit how long a lock is held, since leases are renewed. A short lease frees a
    /// dead holder's lock sooner. A long one rides out longer outages and pauses.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = Some(lease);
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

    /// What [`status`](Client::status) shows as this client's command, in place of the program's
    /// name. It is cut off at 64 bytes.
    pub fn command(mut self, name: impl Into<String>) -> Self {
        self.command = Some(name.into());
        self
    }

    /// Asks `source` for the user and password whenever a connection is opened, so that they can
    /// change while locks stay held. An empty user keeps the URL's.
    ///
    /// A failure of `source` counts as an outage. It runs on a thread of its own, so it may block.
    ///
    /// ```
    /// # fn main() -> fencepost::Result<()> {
    /// let client = fencepost::Client::builder("redis://cache.internal")
    ///     .credentials(|| async {
    ///         let password = std::fs::read_to_string("/run/secrets/redis")?;
    ///         Ok::<_, std::io::Error>(("shop", password.trim_end().to_owned()))
    ///     });
    /// # Ok(()) }
    /// ```
    pub fn credentials<F, Fut, U, P, E>(mut self, source: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(U, P), E>>,
        U: Into<String>,
        P: Into<String>,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let source = Arc::new(source);
        let ask = move || -> Result<Login, Source> {
            let asking = async { tokio::time::timeout(OPENING, source()).await };
            let (user, password) = Handle::current().block_on(asking)?.map_err(Into::into)?;
            let user = Some(user.into()).filter(|user| !user.is_empty());
            Ok(Login { user, password: password.into() })
        };
        self.access.credentials = Some(Arc::new(move || {
            let asked = tokio::task::spawn_blocking(ask.clone()).map(|asked| {
                asked.unwrap_or_else(|panic| Err(panic.into())).map_err(|cause| {
                    let message =
                        format!("the credentials for the store could not be had: {cause}");
                    Error::new(ErrorKind::Unreachable, message).caused_by(cause)
                })
            });
            asked.boxed()
        }));
        self
    }

    /// Trusts only these authorities, in PEM, in place of the system's or the URL's.
    pub fn tls_roots(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.access.tls_roots = Some(pem.as_ref().into());
        self
    }

    /// Shows the server this certificate, with its chain. It and its key are in PEM.
    pub fn tls_identity(mut self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        let (certificate, key) = (certificate.as_ref().into(), key.as_ref().into());
        self.access.tls_identity = Some(TlsIdentity { certificate, key });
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
    /// [`Invalid`](ErrorKind::Invalid) for a bad URL or setting,
    /// [`Refused`](ErrorKind::Refused) for bad credentials, and
    /// [`Unreachable`](ErrorKind::Unreachable) if there is no answer within 5 seconds.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing running.
    pub async fn connect(self) -> Result<Client> {
        if Handle::try_current().is_err() {
            return Err(no_runtime());
        }
        let client = self.connect_lazy()?;
        client.ping().await?;
        tracing::debug!(store = %client.driver().shared.address, lease = ?client.lease(), "connected");
        Ok(client)
    }

    /// Makes the client without asking the store, so that a service can start while it is down.
    /// The first call connects, and [`ping`](Client::ping) tells whether that works.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) for a bad URL or setting.
    pub fn connect_lazy(self) -> Result<Client> {
        let current = Handle::try_current().ok();
        // Only a runtime of one thread can pause its time, which such a store must then obey.
        let may_pause = store::backend(&StoreUrl::parse(&self.url)?)?.in_process
            && current
                .as_ref()
                .is_some_and(|it| it.runtime_flavor() == RuntimeFlavor::CurrentThread);
        let runtime = match self.own_thread && !may_pause {
            true => Runtime::start()?,
            false => Runtime::shared(current.ok_or_else(no_runtime)?),
        };
        self.start_on(runtime)
    }

    pub(crate) fn start_on(self, runtime: Runtime) -> Result<Client> {
        self.start(runtime, Identity::new()?, store::open)
    }

    /// Starts a client, on the current runtime, of whatever store `open` makes of the URL.
    #[cfg(test)]
    pub(crate) fn open_with(
        self,
        identity: Identity,
        open: impl FnOnce(StoreUrl, Context) -> Result<Arc<dyn Store>>,
    ) -> Result<Client> {
        self.start(Runtime::shared(Handle::current()), identity, open)
    }

    fn start(
        self,
        runtime: Runtime,
        mut identity: Identity,
        open: impl FnOnce(StoreUrl, Context) -> Result<Arc<dyn Store>>,
    ) -> Result<Client> {
        let url = StoreUrl::parse(&self.url)?;
        let lease = self.lease.unwrap_or(store::backend(&url)?.default_lease);
        lease::check(lease)?;
        let namespace = self.namespace.as_deref().map(Namespace::new).transpose()?;
        identity.command = self.command.or(identity.command);
        let (address, client, (events, inbox)) =
            (url.to_string(), identity.client, Events::channel());
        // So that the store's tasks and sockets belong to the client's runtime.
        let _context = runtime.handle().enter();
        let store = open(url, Context { identity, lease, events, access: self.access })?;
        let shared = Shared::new(store, namespace.unwrap_or_default(), address, lease);
        Ok(Client(Arc::new(Driver::start(runtime.clone(), shared, inbox, client))))
    }
}

fn no_runtime() -> Error {
    Error::invalid("a Client needs a Tokio runtime; see fencepost::blocking")
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("lease", &self.lease)
            .field("namespace", &self.namespace)
            .finish_non_exhaustive()
    }
}
