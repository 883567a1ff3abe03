//! The typed calls that become jobs. A quick failure is retried, and an outage is reported.
//!
//! A call that has not been sent when its future is dropped is never sent.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::oneshot;

use super::Driver;
use super::jobs::{Answer, Job, JobRequest};
use super::send_queue::{QueueId, Role};
use super::task::Command;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::store::{Extent, Queue, Record, RecordReply, RecordRequest, Request, Standing, Store};

/// How long the write of a result is sent again. Even after its lock is lost, it may arrive before
/// the next caller does, and save a second run.
const PERSISTENCE: Duration = Duration::from_secs(5 * 60);
const QUERIES: QueueId = QueueId { role: Role::Queries, shard: 0 };
const SCANS: QueueId = QueueId { role: Role::Scans, shard: 0 };

impl Driver {
    pub(crate) async fn ping(&self) -> Result<()> {
        self.query(QUERIES, (), |store, ()| async move { store.ping().await }).await
    }

    pub(crate) async fn time(&self) -> Result<SystemTime> {
        self.query(QUERIES, (), |store, ()| async move { store.time().await }).await
    }

    /// Reads or swaps a record.
    pub(crate) async fn record(&self, request: RecordRequest) -> Result<RecordReply> {
        self.record_for(request, None).await
    }

    /// The same, but it goes on through an outage of up to five minutes.
    pub(crate) async fn record_persistently(&self, request: RecordRequest) -> Result<RecordReply> {
        let _writing = self.writes.clone();
        self.record_for(request, Some(PERSISTENCE)).await
    }

    /// A number that rises whenever an attempt to read or swap a record fails.
    pub(crate) fn failed_records(&self) -> u64 {
        self.shared.failed_records.load(Relaxed)
    }

    /// The largest body of a record that the store takes.
    pub(crate) fn record_limit(&self) -> usize {
        self.shared.store.capabilities().record_bytes
    }

    pub(crate) async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.job(JobRequest::Inspect(name.clone(), extent), self.queries_of(name), None).await
    }

    pub(crate) async fn list(&self, prefix: Name) -> Result<Vec<(Name, Queue)>> {
        self.query(SCANS, prefix, |store, prefix| async move { store.list(prefix.as_str()).await })
            .await
    }

    pub(crate) async fn find_records(
        &self,
        prefix: Name,
        marker: &'static str,
    ) -> Result<Vec<(Name, Record)>> {
        self.query(SCANS, prefix, move |store, prefix| async move {
            store.find_records(prefix.as_str(), marker).await
        })
        .await
    }

    /// Takes the lock from a holder. Its place is kept for it to stop in, unless `now`.
    pub(crate) async fn break_holder(&self, name: &Name, handle: &[u8], now: bool) -> Result<bool> {
        let (sent, holder) = (AtomicBool::new(false), (name.clone(), handle.to_vec()));
        self.query(self.queries_of(name), holder, move |store, (name, handle)| {
            // An earlier attempt, whose reply was lost, may be what removed it.
            let resent = sent.swap(true, Relaxed);
            async move {
                let broken =
                    if now { store.evict(&name, &handle) } else { store.revoke(&name, &handle) };
                Ok(broken.await? || resent)
            }
        })
        .await
    }

    /// Sends requests about tickets that no client has, and answers whether they all hold.
    pub(super) async fn apply_detached(&self, name: &Name, batch: Vec<Request>) -> Result<bool> {
        self.query(self.queries_of(name), batch, |store, batch| async move {
            let standings: Vec<_> =
                store.apply(&batch).await?.into_iter().collect::<Result<_>>()?;
            let holding = standings.iter().filter(|it| matches!(it, Standing::Held(_)));
            Ok(holding.count() == batch.len())
        })
        .await
    }

    pub(crate) async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.query(SCANS, (), |store, ()| async move { store.diagnose().await }).await
    }

    fn queries_of(&self, name: &Name) -> QueueId {
        QueueId { shard: self.shared.store.shard(name), ..QUERIES }
    }

    async fn record_for(
        &self,
        request: RecordRequest,
        persistence: Option<Duration>,
    ) -> Result<RecordReply> {
        let shard = self.shared.store.record_shard(&request.name);
        self.job(JobRequest::Record(request), QueueId { role: Role::Records, shard }, persistence)
            .await
    }

    async fn query<A, T, F>(
        &self,
        queue: QueueId,
        arguments: A,
        call: impl Fn(Arc<dyn Store>, A) -> F + Send + Sync + 'static,
    ) -> Result<T>
    where
        A: Clone + Send + Sync + 'static,
        T: Clone + Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let erased =
            move |store| call(store, arguments.clone()).map_ok(|it| Arc::new(it) as Answer).boxed();
        self.job(JobRequest::Other(Arc::new(erased)), queue, None).await
    }

    async fn job<T: Clone + Send + Sync + 'static>(
        &self,
        request: JobRequest,
        queue: QueueId,
        persistence: Option<Duration>,
    ) -> Result<T> {
        let (caller, answer) = oneshot::channel();
        self.send(Command::Job(Job { request, queue, persistence, callers: vec![caller] }));
        let answer = answer.await.map_err(|_| Error::closed())??;
        answer.downcast().map(Arc::unwrap_or_clone).map_err(|_| Error::closed())
    }
}
