//! The blocking entry point.

use std::time::Duration;

use super::acquire::LockAll;
use super::faces::{Mutex, RwLock, Semaphore};
use super::once::{Interrupted, Once};
use crate::base::error::Result;
use crate::base::status::Status;
use crate::driver::Runtime;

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

    /// Work that is to run once for this key. See [`crate::Client::once`].
    pub fn once(&self, scope: impl AsRef<str>, key: impl AsRef<str>) -> Once {
        Once { inner: self.inner.once(scope, key), runtime: self.runtime.clone() }
    }

    /// The runs that stopped midway. See [`crate::Client::interrupted_runs`].
    pub fn interrupted_runs(&self) -> Result<Vec<Interrupted>> {
        let client = self.inner.clone();
        let runs = self.runtime.wait(async move { client.interrupted_runs().await })?;
        Ok(runs
            .into_iter()
            .map(|inner| Interrupted { inner, runtime: self.runtime.clone() })
            .collect())
    }

    /// Who holds a name and who waits for it. See [`crate::Client::status`].
    pub fn status(&self, name: impl AsRef<str>) -> Result<Status> {
        let (client, name) = (self.inner.clone(), name.as_ref().to_owned());
        self.runtime.wait(async move { client.status(name).await })
    }

    /// Waits for running work, and disconnects. Call it before the process exits, or a guard that
    /// was just dropped may keep its lock for a lease. See [`crate::Client::close`].
    pub fn close(&self) -> Result<()> {
        let client = self.inner.clone();
        self.runtime.wait(async move { client.close().await })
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

    /// Starts the client's thread and connects. See [`crate::ClientBuilder::connect`].
    pub fn connect(self) -> Result<Client> {
        let runtime = Runtime::start()?;
        Ok(Client { inner: runtime.wait(self.0.connect_on(runtime.clone()))?, runtime })
    }
}
