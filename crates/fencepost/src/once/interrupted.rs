//! Finding the runs that stopped midway, and settling them.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::body::{MARKER, RecordBody};
use super::handle::{Versioned, new_record};
use super::job::Job;
use super::key::Key;
use super::record::{State, state_of};
use crate::base::error::{ErrorKind, Result};
use crate::base::timeout::PATIENCE;
use crate::base::wait::Wait;
use crate::client::Client;
use crate::store::RecordReply;

/// Marks that are looked into at once.
const WIDTH: usize = 4;

/// A run that stopped midway, from [`Client::interrupted_runs`]. Find out whether its work
/// applied, and then [`finish`](Self::finish) or [`forget`](Self::forget) it.
#[derive(Clone, Debug)]
pub struct Interrupted {
    job: Job,
    lock_name: String,
    /// Whether the mark says whose it is.
    is_named: bool,
    mark: Versioned,
}

impl Client {
    /// The keys of this namespace whose last run was interrupted, sorted by scope and key. It
    /// searches all of the store's records, so it is for an operator and not for each request.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn interrupted_runs(&self) -> Result<Vec<Interrupted>> {
        let namespace = self.namespace();
        let records = self.driver().find_records(namespace.run_once_name(&[]), MARKER).await?;
        let marked: Vec<_> = (records.into_iter())
            .filter_map(|(name, record)| {
                let unknown = Key::unknown(namespace.run_once_digest(&name)?);
                RecordBody::decode(&unknown, &record.body).ok()?.runner().map(|_| unknown)
            })
            .map(|key| Interrupted::find(self.clone(), key))
            .collect();
        let found: Vec<_> = stream::iter(marked).buffer_unordered(WIDTH).try_collect().await?;
        let mut runs: Vec<_> = found.into_iter().flatten().collect();
        runs.sort_by(|a, b| a.order().cmp(&b.order()));
        Ok(runs)
    }
}

impl Interrupted {
    async fn find(client: Client, unknown: Key) -> Result<Option<Self>> {
        let mut job = Job::new(&client, unknown);
        let Some((State::Interrupted, mark)) = state_of(&job.record).await? else {
            return Ok(None);
        };
        let named = mark.body.key().filter(|key| key.digest() == job.record.key.digest());
        let is_named = named.map(|key| job = Job::new(&client, key)).is_some();
        Ok(Some(Self { lock_name: job.record.lock_name(), job, is_named, mark }))
    }

    /// The scope. A mark has no room for a scope and key of over about 850 bytes together, and
    /// then only the [`lock_name`](Self::lock_name) tells whose it is.
    pub fn scope(&self) -> Option<&str> {
        self.is_named.then_some(&self.job.record.key.scope)
    }

    /// The key, if the [`scope`](Self::scope) is known. It may come from outside, so escape it
    /// before printing it.
    pub fn key(&self) -> Option<&str> {
        self.is_named.then_some(&self.job.record.key.key)
    }

    /// The same as [`Once::lock_name`](super::Once::lock_name) gives for its scope and key.
    pub fn lock_name(&self) -> &str {
        &self.lock_name
    }

    /// Records that the work applied, with the result that later callers are to get for the run's
    /// own [`keep`](super::Once::keep). Gives `false`, and changes nothing, if the key has been run
    /// or settled since it was listed. It waits 5 seconds for the key's lock, and is then
    /// [`Busy`](ErrorKind::Busy).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the result may or may not have been recorded.
    pub fn finish<T: Serialize + ?Sized>(
        &self,
        result: &T,
    ) -> impl Future<Output = Result<bool>> + Send + use<T> {
        self.record(result)
    }

    pub(crate) fn record(
        &self,
        result: &(impl Serialize + ?Sized),
    ) -> BoxFuture<'static, Result<bool>> {
        let fingerprint = self.mark.body.fingerprint().cloned();
        let (body, kept) = RecordBody::finished(&self.job.record.key, fingerprint, result);
        Box::pin(self.clone().replace_mark(Some(body), kept))
    }

    /// Records that the work did not apply, so that the next caller runs it afresh. Gives `false`,
    /// and changes nothing, if the key has been run or finished since it was listed. It waits for
    /// the key's lock as [`finish`](Self::finish) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the key may or may not have been forgotten.
    pub fn forget(&self) -> impl Future<Output = Result<bool>> + Send + use<> {
        self.clone().replace_mark(None, Ok(()))
    }

    async fn replace_mark(self, body: Option<RecordBody>, kept: Result<()>) -> Result<bool> {
        let Self { job, mark, .. } = self;
        let keep = mark.body.keep().unwrap_or(job.keep);
        let new = body.map(|body| new_record(body.due_at(mark.body.due_ms).encode()));
        let new = new.transpose()?.map(|new| (new, keep));
        let guard = match job.lock(Wait::of(Some(PATIENCE))).await {
            // A retry that is under way has replaced the mark.
            Err(busy) if busy.kind() == ErrorKind::Busy => {
                let version = job.record.read_raw().await?.map(|record| record.version);
                return if version == Some(mark.version) { Err(busy) } else { Ok(false) };
            }
            guard => guard?,
        };
        let reply = job.record.swap(Some(mark.version), new).await;
        // A lock that is left over goes with its lease.
        let _ = guard.release().await;
        match reply? {
            RecordReply::Swapped => kept.map(|()| true),
            RecordReply::Found(_) => Ok(false),
        }
    }

    fn order(&self) -> (Option<&str>, Option<&str>, &str) {
        (self.scope(), self.key(), self.lock_name())
    }
}
