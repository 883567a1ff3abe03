//! Calls that concern no ticket of ours: looking at the store, and breaking a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use backon::Retryable;
use futures_util::TryFutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::send_queue::pauses;
use super::{ATTEMPTS, Driver, PATIENCE, within};
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::store::{Extent, Queue, Record, Store};

/// For calls whose cost grows with the size of the store.
const LONG_PATIENCE: Duration = Duration::from_secs(60);

impl Driver {
    pub(crate) async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.errand(PATIENCE, name.clone(), move |store, name| async move {
            store.inspect(&name, extent).await
        })
        .await
    }

    pub(crate) async fn list(&self, prefix: Name) -> Result<Vec<(Name, Queue)>> {
        self.errand(LONG_PATIENCE, prefix, |store, prefix| async move {
            store.list(prefix.as_str()).await
        })
        .await
    }

    pub(crate) async fn find_records(
        &self,
        prefix: Name,
        marker: &'static str,
    ) -> Result<Vec<(Name, Record)>> {
        self.errand(LONG_PATIENCE, prefix, move |store, prefix| async move {
            store.find_records(prefix.as_str(), marker).await
        })
        .await
    }

    /// Takes the lock from a holder. Its place is kept for it to stop in, unless `now`.
    pub(crate) async fn break_holder(&self, name: &Name, handle: &[u8], now: bool) -> Result<bool> {
        let sent = AtomicBool::new(false);
        self.errand(PATIENCE, (name.clone(), handle.to_vec()), move |store, (name, handle)| {
            // An earlier attempt, whose reply was lost, may be what removed it.
            let resent = sent.swap(true, Ordering::Relaxed);
            async move {
                let broken =
                    if now { store.evict(&name, &handle) } else { store.revoke(&name, &handle) };
                Ok(broken.await? || resent)
            }
        })
        .await
    }

    pub(crate) async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.errand(LONG_PATIENCE, (), |store, ()| async move { store.diagnose().await }).await
    }

    /// Runs a call in a task of its own, so that the caller cannot cancel it halfway.
    async fn errand<A, T, F>(
        &self,
        limit: Duration,
        arguments: A,
        call: impl Fn(Arc<dyn Store>, A) -> F + Send + Sync + 'static,
    ) -> Result<T>
    where
        A: Clone + Send + Sync + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        // Bounded, or in an outage each caller would sit through the timeouts of all before it.
        let turn = self.errands.clone().acquire_owned().map_err(|_| Error::closed());
        let permit = within(limit, turn).await?;
        let store = self.shared.store.clone();
        let (sender, reply) = oneshot::channel();
        self.runtime.handle().spawn(async move {
            let outcome = retry_briefly(|| within(limit, call(store.clone(), arguments.clone())));
            let _ = sender.send(outcome.await);
            drop(permit);
        });
        reply.await.unwrap_or_else(|_| Err(Error::closed()))
    }
}

/// Repeats a call that fails quickly, but does not sit through an outage.
pub(super) async fn retry_briefly<T, F>(call: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    call.retry(pauses(PATIENCE).with_max_times(usize::from(ATTEMPTS) - 1))
        .when(|error| error.is_outage() && started.elapsed() < PATIENCE)
        .await
}
