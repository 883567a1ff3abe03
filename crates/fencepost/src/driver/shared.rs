//! What the driver's handle, its task and the callers' watches all read.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use crate::base::clock::Clock;
use crate::base::error::Result;
use crate::base::lease::Terms;
use crate::base::name::Namespace;
use crate::store::Store;

/// How often a call that does not wait is sent before its failure is reported. The first failure
/// is often just an idle connection that the server has closed.
pub(super) const ATTEMPTS: u8 = 3;

/// Tells a caller that its command is done. Dropping it says that the client is closed.
pub(super) type Ack = oneshot::Sender<Result<()>>;

/// While this lives, `close` waits. Each ticket in use has one, as do claims and their writes.
#[derive(Debug)]
pub(crate) struct Work {
    pub(super) _receiver: watch::Receiver<()>,
}

pub(crate) struct Shared {
    pub store: Arc<dyn Store>,
    pub namespace: Namespace,
    /// The URL without credentials or options.
    pub address: String,
    pub(super) clock: Clock,
    pub(super) lease: Duration,
    pub(super) runtime: Handle,
    /// Counts the requests about records that failed, and so may yet arrive.
    pub(super) failed_records: AtomicU64,
    /// Counts the answers of each shard, to tell a slow store from a silent one.
    answers: [AtomicU64; 13],
    /// How long the last answer about tickets took, in microseconds.
    round_trip: AtomicU64,
}

impl Shared {
    /// It must be made inside the client's runtime.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        namespace: Namespace,
        address: String,
        lease: Duration,
    ) -> Self {
        let (failed_records, answers, round_trip) = Default::default();
        let (clock, runtime) = (store.clock(), Handle::current());
        Self {
            store,
            namespace,
            address,
            clock,
            lease,
            runtime,
            failed_records,
            answers,
            round_trip,
        }
    }

    pub(super) fn terms(&self, lease: Duration) -> Terms {
        Terms::new(lease, self.store.session())
    }

    /// The lease in force, which the server may have changed.
    pub(super) fn lease_in_force(&self) -> Duration {
        self.terms(self.lease).length()
    }

    pub(super) fn answers(&self, shard: u32) -> &AtomicU64 {
        &self.answers[shard as usize % self.answers.len()]
    }

    pub(super) fn has_answered(&self) -> bool {
        self.answers.iter().any(|count| count.load(Relaxed) > 0)
    }

    pub(super) fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip.load(Relaxed))
    }

    pub(super) fn set_round_trip(&self, time: Duration) {
        self.round_trip.store(time.as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// Lends the client's timers to a future that is polled outside Tokio, where it would panic.
    pub(super) async fn with_timers<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        std::future::poll_fn(|context| {
            let outside = Handle::try_current().is_err_and(|error| error.is_missing_context());
            let _runtime = outside.then(|| self.runtime.enter());
            future.as_mut().poll(context)
        })
        .await
    }
}
