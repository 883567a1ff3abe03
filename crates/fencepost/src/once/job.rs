//! One key's work, with its checked settings.

use std::time::Duration;

use super::handle::RecordHandle;
use super::key::{DEFAULT_KEEP, Fingerprint, Key, LONGEST_KEEP};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::request::LockRequest;
use crate::base::telemetry;
use crate::base::ticket::Kind;
use crate::base::wait::Wait;
use crate::client::Client;
use crate::lock::guard::Guard;

/// How often a running key's mark is kept anew. It is also longer than any write is on its way.
pub(super) const MARK_RENEWAL: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Debug)]
pub(super) struct Job {
    pub record: RecordHandle,
    pub request: LockRequest,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Duration,
    pub every: Option<Duration>,
    pub with_history: bool,
    pub refuse_interrupted: bool,
}

impl Job {
    pub(super) fn new(client: &Client, key: Key) -> Self {
        let record = RecordHandle::new(client, key);
        let label = Some(record.key.label().into());
        Self {
            request: LockRequest { label, ..LockRequest::new(record.name.clone(), Kind::Mutex) },
            record,
            fingerprint: None,
            keep: DEFAULT_KEEP,
            every: None,
            with_history: false,
            refuse_interrupted: true,
        }
    }

    pub(super) async fn lock(&self, wait: Wait) -> Result<Guard> {
        let RecordHandle { client, key, .. } = &self.record;
        client.acquire(self.request.clone(), wait).await.map_err(|error| match error.kind() {
            ErrorKind::Busy => {
                Error::busy(key, error.holders().to_vec()).about(&self.record.lock_name())
            }
            _ => error,
        })
    }

    /// A periodic result says when the next run is due, so it must outlive two periods.
    pub(super) fn result_keep(&self) -> Duration {
        self.keep.max(3 * self.every.unwrap_or_default()).min(LONGEST_KEEP)
    }

    /// An interruption is remembered as long as a result would be, and a week at least.
    pub(super) fn mark_keep(&self) -> Duration {
        self.result_keep().max(DEFAULT_KEEP) + MARK_RENEWAL
    }

    /// Logs and counts an outcome that may mean a double effect, or a missing one.
    pub(super) fn report(&self, outcome: &'static str, message: impl std::fmt::Display) {
        let RecordHandle { client, key, .. } = &self.record;
        tracing::warn!(scope = ?key.scope, key = ?key.key, outcome, "{message}");
        telemetry::run_once(client.driver().store_kind(), outcome);
    }
}
