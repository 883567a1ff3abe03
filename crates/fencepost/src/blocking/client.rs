//! The blocking entry point.

use std::time::Duration;

use super::acquire::LockAll;
use super::election::Election;
use super::faces::{Mutex, RwLock, Semaphore};
use super::guard::Guard;
use super::once::{Interrupted, Once};
use crate::base::diagnosis::Diagnosis;
use crate::base::error::Result;
use crate::base::status::{Participant, Status};
use crate::base::token::Token;
use crate::driver::Runtime;
use crate::lock::handle::Handle;

/// A [`Client`](crate::Client) whose calls block. Clones share its connections and its thread.
#[derive(Clone, Debug)]
pub struct Client {
    inner: crate::Client,
    runtime: Runtime,
}

/// Settings for a [`Client`], from [`Client::builder`].
#[derive(Clone, Debug)]
#[must_use = "a builder does nothing until `connect` is called"]
pub struct ClientBuilder(crate::ClientBuilder);

/// A blocking [`Break`](crate::Break).
#[derive(Debug)]
#[must_use = "nothing is broken until `wait` is called"]
pub struct Break<T> {
    inner: crate::Break<T>,
    runtime: Runtime,
}

impl Client {
    /// Connects with the default settings. See [`crate::ClientBuilder::connect`].
    pub fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::builder(url).connect()
    }

    /// Starts to configure a client of the store at `url`.
    pub fn builder(url: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder(crate::Client::builder(url))
    }

    /// The lease in force. See [`crate::Client::lease`].
    pub fn lease(&self) -> Duration {
        self.inner.lease()
    }

    /// The mutex of this name. See [`crate::Client::mutex`].
    pub fn mutex(&self, name: impl AsRef<str>) -> Mutex {
        Mutex { inner: self.inner.mutex(name), runtime: self.runtime.clone() }
    }

    /// The read-write lock of this name. See [`crate::Client::rwlock`].
    pub fn rwlock(&self, name: impl AsRef<str>) -> RwLock {
        RwLock { inner: self.inner.rwlock(name), runtime: self.runtime.clone() }
    }

    /// The semaphore of this name. See [`crate::Client::semaphore`].
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Semaphore {
        Semaphore { inner: self.inner.semaphore(name, limit), runtime: self.runtime.clone() }
    }

    /// Locks all of these names, or none. See [`crate::Client::lock_all`].
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> LockAll {
        LockAll { inner: self.inner.lock_all(names), runtime: self.runtime.clone() }
    }

    /// The election of this name. See [`crate::Client::election`].
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election { inner: self.inner.election(name), runtime: self.runtime.clone() }
    }

    /// Fails if this store's locks cannot be detached. See [`crate::Client::check_detachable`].
    pub fn check_detachable(&self) -> Result<()> {
        self.inner.check_detachable()
    }

    /// Takes a detached lock over. See [`crate::Client::resume`].
    pub fn resume(&self, handle: &Handle) -> Result<Guard> {
        let handle = handle.clone();
        let inner = self.call(|client| async move { client.resume(&handle).await })?;
        Ok(Guard { inner, runtime: self.runtime.clone() })
    }

    /// Keeps a detached lock for longer. See [`crate::Client::extend`].
    pub fn extend(&self, handle: &Handle, duration: Duration) -> Result<()> {
        let handle = handle.clone();
        self.call(|client| async move { client.extend(&handle, duration).await })
    }

    /// Releases a detached lock. See [`crate::Client::release`].
    pub fn release(&self, handle: &Handle) -> Result<()> {
        let handle = handle.clone();
        self.call(|client| async move { client.release(&handle).await })
    }

    /// Work that is to run once for this key. See [`crate::Client::once`].
    pub fn once(&self, scope: impl AsRef<str>, key: impl AsRef<str>) -> Once {
        Once { inner: self.inner.once(scope, key), runtime: self.runtime.clone() }
    }

    /// The runs that stopped midway. See [`crate::Client::interrupted_runs`].
    pub fn interrupted_runs(&self) -> Result<Vec<Interrupted>> {
        let runs = self.call(|client| async move { client.interrupted_runs().await })?;
        Ok(runs
            .into_iter()
            .map(|inner| Interrupted { inner, runtime: self.runtime.clone() })
            .collect())
    }

    /// Who holds a name and who waits for it. See [`crate::Client::status`].
    pub fn status(&self, name: impl AsRef<str>) -> Result<Status> {
        let name = name.as_ref().to_owned();
        self.call(|client| async move { client.status(name).await })
    }

    /// The status of every name that starts with `prefix`. See [`crate::Client::list`].
    pub fn list(&self, prefix: impl AsRef<str>) -> Result<Vec<Status>> {
        let prefix = prefix.as_ref().to_owned();
        self.call(|client| async move { client.list(prefix).await })
    }

    /// Takes a lock from the holder that has this token. See [`crate::Client::break_lock`].
    pub fn break_lock(&self, name: impl AsRef<str>, token: Token) -> Break<Option<Participant>> {
        Break { inner: self.inner.break_lock(name, token), runtime: self.runtime.clone() }
    }

    /// Takes a lock from whoever holds it. See [`crate::Client::force_break`].
    pub fn force_break(&self, name: impl AsRef<str>) -> Break<Vec<Participant>> {
        Break { inner: self.inner.force_break(name), runtime: self.runtime.clone() }
    }

    /// Checks the store against the promises. See [`crate::Client::diagnose`].
    pub fn diagnose(&self) -> Result<Diagnosis> {
        self.call(|client| async move { client.diagnose().await })
    }

    /// Checks that the store answers. See [`crate::Client::ping`].
    pub fn ping(&self) -> Result<()> {
        self.call(|client| async move { client.ping().await })
    }

    /// Waits for running work, and disconnects. Call it before the process exits, or a guard that
    /// was just dropped may keep its lock for a lease. See [`crate::Client::close`].
    pub fn close(&self) -> Result<()> {
        self.call(|client| async move { client.close().await })
    }

    fn call<T, F>(&self, call: impl FnOnce(crate::Client) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.runtime.wait(call(self.inner.clone()))
    }
}

impl<T: Send + 'static> Break<T> {
    /// Grants the next in line at once. See [`crate::Break::now`].
    pub fn now(self) -> Self {
        Self { inner: self.inner.now(), ..self }
    }

    /// Breaks the lock, and gives those who held it.
    pub fn wait(self) -> Result<T> {
        self.runtime.wait(self.inner)
    }
}

impl ClientBuilder {
    /// See [`crate::ClientBuilder::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        Self(self.0.lease(lease))
    }

    /// See [`crate::ClientBuilder::namespace`].
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self(self.0.namespace(namespace))
    }

    /// See [`crate::ClientBuilder::command`].
    pub fn command(self, name: impl Into<String>) -> Self {
        Self(self.0.command(name))
    }

    /// See [`crate::ClientBuilder::credentials`].
    pub fn credentials<U, P, E>(
        self,
        source: impl Fn() -> Result<(U, P), E> + Send + Sync + 'static,
    ) -> Self
    where
        U: Into<String>,
        P: Into<String>,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Self(self.0.credentials(move || std::future::ready(source())))
    }

    /// See [`crate::ClientBuilder::tls_roots`].
    pub fn tls_roots(self, pem: impl AsRef<[u8]>) -> Self {
        Self(self.0.tls_roots(pem))
    }

    /// See [`crate::ClientBuilder::tls_identity`].
    pub fn tls_identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self(self.0.tls_identity(certificate, key))
    }

    /// Starts the client's thread and connects. See [`crate::ClientBuilder::connect`].
    pub fn connect(self) -> Result<Client> {
        let client = self.connect_lazy()?;
        client.ping().map(|()| client)
    }

    /// Starts the client's thread, and sends nothing. See [`crate::ClientBuilder::connect_lazy`].
    pub fn connect_lazy(self) -> Result<Client> {
        let runtime = Runtime::start()?;
        Ok(Client { inner: self.0.start_on(runtime.clone())?, runtime })
    }
}
