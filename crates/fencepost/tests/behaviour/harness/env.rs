//! What a case is given: a store, a namespace of its own in it, and ways to look at both.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use fencepost::{Acquire, Client, ClientBuilder, ErrorKind, Guard, Status, TryAcquire};
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::stores::{Recipe, Store};
use testkit::wait;
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::case::Need;
use super::host::Host;
use super::patience::patiently;
use super::primitive::Primitive;
use super::slots::mostly_waits;

/// The name that [`Env::lock`] and its like use.
pub(crate) const NAME: &str = "stock/42";
/// The lease of a client that is meant to outlast several, or to lose one. It is still kept on a
/// machine so busy that each answer takes a second. A case that needs its lock kept uses no less.
pub(crate) const SHORT: Duration = secs(4);
/// The lease of other clients. Neither its end nor a poll at a third of it comes [`promptly`].
pub(crate) const LONG: Duration = secs(60);
const PROMPT: Duration = secs(15);

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Awaits what should happen at once, with room for a loaded machine.
pub(crate) async fn promptly<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PROMPT, future).await.unwrap_or_else(|_| panic!("not within {PROMPT:?}: {what}"))
}

/// The kind of an outcome that must be an error.
#[track_caller]
pub(crate) fn kind_of<T: Debug>(outcome: fencepost::Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}

pub(crate) struct Env {
    deployment: Arc<dyn Deployment>,
    need: Need,
    namespace: String,
    observer: OnceCell<Client>,
    /// None for `memory:`.
    store: Option<&'static Store>,
    pub recipe: Recipe,
    pub primitive: Primitive,
}

impl Env {
    pub(super) fn new(
        deployment: Arc<dyn Deployment>,
        (store, recipe): (Option<&'static Store>, Recipe),
        need: Need,
        primitive: Primitive,
    ) -> Self {
        static CASES: AtomicU32 = AtomicU32::new(0);
        Self {
            deployment,
            need,
            namespace: format!("case{:05}", CASES.fetch_add(1, Ordering::Relaxed)),
            observer: OnceCell::new(),
            store,
            recipe,
            primitive,
        }
    }

    /// Whether a ticket ends with its client's session, so that it cannot be detached.
    pub(crate) fn has_sessions(&self) -> bool {
        self.store.is_some_and(|store| store.has_sessions)
    }

    /// Whether the store lives in this process.
    pub(crate) fn is_in_process(&self) -> bool {
        self.store.is_none()
    }

    pub(crate) fn url(&self) -> String {
        self.deployment.url()
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn builder(&self) -> ClientBuilder {
        Client::builder(self.url()).namespace(self.namespace()).lease(LONG)
    }

    pub(crate) async fn client(&self) -> Client {
        self.client_with(LONG).await
    }

    pub(crate) async fn client_with(&self, lease: Duration) -> Client {
        let client = patiently(|| self.builder().lease(lease).connect()).await;
        if lease < LONG {
            mostly_waits();
        }
        client
    }

    pub(crate) async fn host(&self, lease: Duration) -> Host {
        let host = Host::start(|| self.builder().lease(lease)).await;
        mostly_waits();
        host
    }

    /// A way to the store that can be made to fail.
    pub(crate) fn link(&self) -> Proxies {
        assert_eq!(self.need, Need::Link);
        mostly_waits();
        Proxies::before(&*self.deployment)
    }

    /// A client with a [`link`](Self::link) of its own.
    pub(crate) async fn linked(&self, lease: Duration) -> (Client, Proxies) {
        let link = self.link();
        let builder = || Client::builder(link.url()).namespace(self.namespace()).lease(lease);
        (patiently(|| builder().connect()).await, link)
    }

    pub(crate) async fn stop(&self) {
        assert_eq!(self.need, Need::Outage);
        mostly_waits();
        self.deployment.stop().await;
    }

    pub(crate) async fn start(&self) {
        self.deployment.start().await;
    }

    /// Takes [`NAME`] with the primitive under test.
    pub(crate) fn lock(&self, client: &Client) -> Acquire {
        self.primitive.acquire(client, NAME)
    }

    pub(crate) fn try_lock(&self, client: &Client) -> TryAcquire {
        self.primitive.try_acquire(client, NAME)
    }

    /// Takes [`NAME`] in a way that conflicts with [`lock`](Self::lock) and with itself.
    pub(crate) fn rival(&self, client: &Client) -> Acquire {
        self.primitive.rival().acquire(client, NAME)
    }

    pub(crate) fn try_rival(&self, client: &Client) -> TryAcquire {
        self.primitive.rival().try_acquire(client, NAME)
    }

    /// Whether a rival would have to wait.
    pub(crate) async fn is_taken(&self) -> bool {
        let Some(guard) = self.try_rival(self.observer().await).await.unwrap() else { return true };
        guard.release().await.unwrap();
        false
    }

    /// A healthy client that is there to look on, and to play a rival.
    pub(crate) async fn observer(&self) -> &Client {
        self.observer.get_or_init(|| self.client()).await
    }

    pub(crate) async fn status(&self) -> Status {
        self.observer().await.status(NAME).await.unwrap()
    }

    /// The same, with all that the store has acknowledged to anyone.
    pub(crate) async fn fresh_status(&self) -> Status {
        // A ZooKeeper leader can answer `status` before it has applied what a follower has just
        // acknowledged. Reading a record makes it catch up.
        self.observer().await.once("catch up", "k").record().await.unwrap();
        self.status().await
    }

    /// Starts an acquire of [`NAME`] that has to wait, and returns once the store has queued it.
    pub(crate) async fn enqueue(&self, acquire: Acquire) -> Waiter {
        let ahead = self.fresh_status().await;
        let waiter = Waiter::start(acquire);
        self.until_queue(ahead.holders.len(), ahead.waiters.len() + 1).await;
        waiter
    }

    pub(crate) async fn until_queue(&self, holders: usize, waiters: usize) {
        self.until_queue_of(NAME, holders, waiters).await;
    }

    /// Waits [`promptly`] until the store has so many holders and waiters for `name`.
    pub(crate) async fn until_queue_of(&self, name: &str, holders: usize, waiters: usize) {
        let observer = self.observer().await;
        let started = Instant::now();
        loop {
            let seen = observer.status(name).await;
            let counts = seen.as_ref().map(|seen| (seen.holders.len(), seen.waiters.len()));
            if counts.is_ok_and(|counts| counts == (holders, waiters)) {
                return;
            }
            assert!(
                started.elapsed() < PROMPT,
                "not {holders} holding, {waiters} waiting: {seen:?}"
            );
            // Many cases wait here for a lease to end, and must not keep the processors busy.
            sleep((started.elapsed() / 2).clamp(ms(10), ms(400))).await;
        }
    }

    /// Waits until the servers have no trace of this case.
    pub(crate) async fn until_clean(&self) {
        mostly_waits();
        let deadline = Instant::now() + wait::PATIENCE;
        loop {
            let mut traces = self.deployment.contents().await;
            traces.retain(|it| it.contains(self.namespace()));
            if traces.is_empty() {
                return;
            }
            assert!(Instant::now() < deadline, "the store still has {traces:#?}");
            sleep(secs(1)).await;
        }
    }
}

/// An acquire that runs in a task of its own. Dropping it cancels the acquire.
pub(crate) struct Waiter(JoinHandle<fencepost::Result<Guard>>);

impl Waiter {
    pub(crate) fn start(acquire: Acquire) -> Self {
        Self(tokio::spawn(acquire))
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.0.is_finished()
    }

    pub(crate) async fn outcome(mut self) -> fencepost::Result<Guard> {
        wait::within("a waiter's outcome", &mut self.0).await.unwrap()
    }

    pub(crate) async fn granted(self) -> Guard {
        promptly("a waiter's grant", self.outcome()).await.unwrap()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.abort();
    }
}
