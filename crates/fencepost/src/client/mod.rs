//! The entry point: a connection to one store.

pub(crate) mod break_lock;
pub(crate) mod builder;
mod diagnose;
mod inspect;

use std::fmt;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::Result;
use crate::base::name::Namespace;
use crate::driver::Driver;

/// A connection to one store, and the thread that renews this client's locks.
///
/// Clones share both, so connect once and clone. Locks exclude each other whether they are taken
/// through one client or through many. The thread ends once the client and everything that came
/// from it have been dropped.
#[derive(Clone)]
pub struct Client(Arc<Driver>);

impl Client {
    /// Checks, in one round trip, that the store answers and accepts the login: for a readiness
    /// probe. Whether it would grant a lock is for [`diagnose`](Self::diagnose) to say.
    ///
    /// # Errors
    ///
    /// As [`connect`](crate::ClientBuilder::connect).
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn ping(&self) -> Result<()> {
        self.driver().ping().await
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
        self.0.shared.store.liveness_file()
    }

    /// Takes no new work, waits for the work that is running, and closes the connections. Call it
    /// before the process exits, so that the last releases and run-once results reach the store.
    ///
    /// It acts on every clone. Calls that wait for a lock, and later ones, fail with
    /// [`Closed`](crate::ErrorKind::Closed). A claim, or a guard that still holds, counts as
    /// running work, and stays valid: **drop your own guards first**.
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
        self.driver().with_timers(self.driver().close()).await
    }

    pub(crate) fn driver(&self) -> &Driver {
        &self.0
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.0.shared.namespace
    }

    /// The same for every clone, and unlike that of any other live client.
    pub(crate) fn key(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("store", &self.0.shared.address).finish_non_exhaustive()
    }
}
