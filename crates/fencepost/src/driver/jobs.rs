//! The calls that concern no ticket of ours: records, looks at the store, and breaks. Like the
//! table of tickets, this does no I/O.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::send_queue::{Call, QueueId, Role, SendQueues, first_if_all};
use super::shared::{ATTEMPTS, Shared};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::store::{Extent, MAX_RECORD_BYTES, RecordOp, RecordRequest, Store};

/// Few, since each reply may be a whole record.
const RECORD_BATCH: usize = 32;

/// Whatever type the caller asked for.
pub(super) type Answer = Arc<dyn Any + Send + Sync>;
type Query = dyn Fn(Arc<dyn Store>) -> BoxFuture<'static, Result<Answer>> + Send + Sync;

#[derive(Clone)]
pub(super) enum JobRequest {
    Record(RecordRequest),
    /// Callers share one that has not been sent yet, so overload does not make more load.
    Inspect(Name, Extent),
    Other(Arc<Query>),
}

pub(super) struct Job {
    pub request: JobRequest,
    pub queue: QueueId,
    /// How long it is sent again through an outage. Without this, only quick failures are retried.
    pub persistence: Option<Duration>,
    /// A job that has none left is not sent.
    pub callers: Vec<oneshot::Sender<Result<Answer>>>,
}

struct Pending {
    job: Job,
    since: Moment,
    failures: u8,
    /// The cause of the last of those that was not a mere timeout.
    outage: Option<Error>,
}

pub(super) struct JobTable {
    shared: Arc<Shared>,
    last_key: u64,
    jobs: HashMap<u64, Pending>,
    unsent_looks: HashMap<(Name, Extent), u64>,
    queues: SendQueues,
}

impl JobTable {
    pub(super) fn new(shared: Arc<Shared>, jitter_seed: u64) -> Self {
        let queues = SendQueues::new(shared.clone(), jitter_seed);
        Self { shared, last_key: 0, jobs: HashMap::new(), unsent_looks: HashMap::new(), queues }
    }

    pub(super) fn wake_at(&self) -> Moment {
        self.queues.wake_at()
    }

    pub(super) fn add(&mut self, job: Job, now: Moment) {
        self.last_key += 1;
        if let JobRequest::Inspect(name, extent) = &job.request {
            let key = self.unsent_looks.entry((name.clone(), *extent)).or_default();
            if let Some(earlier) = self.jobs.get_mut(key) {
                return earlier.job.callers.extend(job.callers);
            }
            *key = self.last_key;
        }
        self.queues.push(job.queue, self.last_key);
        self.jobs.insert(self.last_key, Pending { job, since: now, failures: 0, outage: None });
    }

    pub(super) fn next_call(&mut self, now: Moment) -> Option<Call<JobRequest>> {
        loop {
            let queue = self.queues.ready(now)?;
            let batch = self.gather(queue);
            if let Some(call) = self.queues.start_call(queue, batch, now) {
                return Some(call);
            }
        }
    }

    fn gather(&mut self, queue: QueueId) -> (Vec<u64>, Vec<JobRequest>) {
        let most = if queue.role == Role::Records { RECORD_BATCH } else { 1 };
        let (mut keys, mut batch, mut bytes) = (Vec::new(), Vec::new(), 0);
        while batch.len() < most
            && bytes < MAX_RECORD_BYTES / 4
            && let Some(key) = self.queues.pop(queue)
        {
            self.stop_sharing(key);
            let Some(Pending { job, .. }) = self.jobs.get_mut(&key) else { continue };
            job.callers.retain(|caller| !caller.is_closed());
            if job.callers.is_empty() {
                self.jobs.remove(&key);
                continue;
            }
            if let JobRequest::Record(request) = &job.request
                && let RecordOp::Swap { new: Some((record, _)), .. } = &request.op
            {
                bytes += record.body.len();
            }
            keys.push(key);
            batch.push(job.request.clone());
        }
        (keys, batch)
    }

    pub(super) fn answered(
        &mut self,
        call: Call<JobRequest>,
        results: Vec<Result<Answer>>,
        now: Moment,
    ) {
        let outages = results.iter().map(|it| it.as_ref().err().filter(|error| error.is_outage()));
        let outage = first_if_all(outages).cloned();
        self.queues.end_call(&call, outage.as_ref(), now);
        if call.queue.role == Role::Records && results.iter().any(Result::is_err) {
            self.shared.failed_records.fetch_add(1, Relaxed);
        }
        let patience = self.queues.timeout(call.queue.role, 0);
        for (&key, result) in call.keys.iter().zip(results) {
            let Some(pending) = self.jobs.get_mut(&key) else { continue };
            let result = result.map_err(|error| error.or_cause(&mut pending.outage));
            if result.as_ref().is_err_and(Error::is_outage)
                && pending.goes_on(Moment::ZERO, patience, now)
            {
                self.queues.push(call.queue, key);
            } else {
                self.finish(key, result);
            }
        }
        let Some(outage) = outage else { return };
        // Those in line would each meet the same failure in turn.
        let (answered_at, mut failed) = (self.queues.answered_at(call.queue), Vec::new());
        self.queues.retain_if_stalled(call.queue, |key| {
            let goes_on = |pending: &mut Pending| pending.goes_on(answered_at, patience, now);
            let stays = call.keys.contains(key) || self.jobs.get_mut(key).is_some_and(goes_on);
            failed.extend((!stays).then_some(*key));
            stays
        });
        failed.into_iter().for_each(|key| self.finish(key, Err(outage.clone())));
    }

    fn finish(&mut self, key: u64, result: Result<Answer>) {
        self.stop_sharing(key);
        let Some(Pending { job, .. }) = self.jobs.remove(&key) else { return };
        let results = std::iter::repeat_n(result, job.callers.len());
        for (caller, result) in job.callers.into_iter().zip(results) {
            let _ = caller.send(result);
        }
    }

    fn stop_sharing(&mut self, key: u64) {
        if let Some(JobRequest::Inspect(name, extent)) =
            self.jobs.get(&key).map(|it| &it.job.request)
            && let look = (name.clone(), *extent)
            && self.unsent_looks.get(&look) == Some(&key)
        {
            self.unsent_looks.remove(&look);
        }
    }
}

impl Pending {
    /// Counts a failure, and answers whether the job is to be sent again.
    fn goes_on(&mut self, answered_at: Moment, patience: Duration, now: Moment) -> bool {
        self.failures = self.failures.saturating_add(1);
        match self.job.persistence {
            Some(persistence) => now < self.since + persistence,
            None => self.failures < ATTEMPTS && now < self.since.max(answered_at) + patience,
        }
    }
}
