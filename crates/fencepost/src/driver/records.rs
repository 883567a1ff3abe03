//! Gathers the reads and swaps of run-once records into batches.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::errand::retry_briefly;
use super::{Driver, PATIENCE, Shared, one_each, within};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::{MAX_RECORD_BYTES, RecordOp, RecordReply, RecordRequest};

/// Few, since each reply may be a whole record.
const BATCH: usize = 32;

/// Each shard has a task of its own, so that a silent one holds up no other's records.
#[derive(Default)]
pub(super) struct Inboxes(Mutex<BTreeMap<u32, UnboundedSender<Job>>>);

struct Job {
    request: RecordRequest,
    reply: oneshot::Sender<Result<RecordReply>>,
}

impl Driver {
    /// Reads or swaps a record. A quick failure is retried, but an outage is reported.
    ///
    /// A request that has not been sent when its future is dropped is never sent.
    pub(crate) async fn record(&self, request: RecordRequest) -> Result<RecordReply> {
        retry_briefly(|| async {
            if self.errands.is_closed() {
                return Err(Error::closed());
            }
            let (reply, outcome) = oneshot::channel();
            self.submit(Job { request: request.clone(), reply });
            let outcome = outcome.await.unwrap_or_else(|_| Err(Error::closed()));
            self.shared.failed_records.fetch_add(outcome.is_err().into(), Relaxed);
            outcome
        })
        .await
    }

    /// A number that rises whenever an attempt of [`record`](Self::record) fails.
    pub(crate) fn failed_records(&self) -> u64 {
        self.shared.failed_records.load(Relaxed)
    }

    fn submit(&self, job: Job) {
        let shard = self.shared.store.record_shard(&job.request.name);
        let mut inboxes = lock(&self.records.0);
        let inbox = inboxes.entry(shard).or_insert_with(|| {
            let (inbox, jobs) = unbounded_channel();
            self.runtime.handle().spawn(run(self.shared.clone(), jobs));
            inbox
        });
        // A job that is never read is dropped, which tells its sender.
        let _ = inbox.send(job);
    }
}

async fn run(shared: Arc<Shared>, mut jobs: UnboundedReceiver<Job>) {
    let most_in_flight = shared.store.capabilities().in_flight;
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(outage) = calls.next() => {
                // Those in line would each sit through the same timeout in turn.
                while let Some(error) = &outage && let Ok(job) = jobs.try_recv() {
                    let _ = job.reply.send(Err(Error::clone(error)));
                }
            }
            Some(first) = jobs.recv(), if calls.len() < most_in_flight => {
                calls.push(send(&shared, gather(first, &mut jobs)));
            }
            else => return,
        }
    }
}

fn gather(first: Job, jobs: &mut UnboundedReceiver<Job>) -> Vec<Job> {
    let mut bytes = first.written_bytes();
    let mut batch = vec![first];
    while batch.len() < BATCH
        && bytes < MAX_RECORD_BYTES / 4
        && let Ok(job) = jobs.try_recv()
    {
        bytes += job.written_bytes();
        batch.push(job);
    }
    batch.retain(|job| !job.reply.is_closed());
    batch
}

/// Answers each job, and returns the error if the store could not be reached at all.
async fn send(shared: &Shared, jobs: Vec<Job>) -> Option<Error> {
    if jobs.is_empty() {
        return None;
    }
    let (batch, replies): (Vec<_>, Vec<_>) =
        jobs.into_iter().map(|job| (job.request, job.reply)).unzip();
    let outcome = within(PATIENCE, shared.store.records(&batch)).await;
    let outage = outcome.as_ref().err().filter(|error| error.is_outage()).cloned();
    for (reply, result) in replies.into_iter().zip(one_each(outcome, batch.len())) {
        let _ = reply.send(result);
    }
    outage
}

impl Job {
    fn written_bytes(&self) -> usize {
        match &self.request.op {
            RecordOp::Swap { new: Some((record, _)), .. } => record.body.len(),
            _ => 0,
        }
    }
}
