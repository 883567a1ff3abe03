//! A key's last success and last failure, for monitors. This record decides nothing.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::handle::SideRecord;
use super::job::Job;
use crate::base::error::Result;

/// How a key's work stands and how it last went, from [`Once::history`](super::Once::history).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History {
    /// How it stands now.
    pub state: RunStatus,
    /// The last success of a run that kept a [history](super::Once::with_history).
    pub last_success: Option<PastRun>,
    /// Likewise the last run whose work returned an error.
    pub last_failure: Option<PastRun>,
    /// When a [periodic](super::Once::every) key is due. It is in the past if the key is overdue.
    pub next_due: Option<SystemTime>,
    /// The time by the store's clock, to compare the other times with.
    pub now: SystemTime,
}

/// How a key's work stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RunStatus {
    /// The last run succeeded.
    Done,
    /// A runner holds the key's lock. One that has died looks like this until its lease ends.
    Running,
    /// The last run returned an error, so the next caller runs the work.
    Failed,
    /// A run stopped midway, and none has succeeded since.
    Interrupted,
    /// The key has no record: it never ran, was forgotten, or its result has expired.
    Unknown,
}

/// `done`, `running`, `failed`, `interrupted` or `unknown`.
impl fmt::Display for RunStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Done => "done",
            Self::Running => "running",
            Self::Failed => "failed",
            Self::Interrupted => "interrupted",
            Self::Unknown => "unknown",
        })
    }
}

/// A run that has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PastRun {
    /// The name of its host, as the runner gave it. Escape it before printing it.
    pub host: String,
    /// Its process id on that host.
    pub pid: u32,
    /// When the work began, by the store's clock.
    pub started: SystemTime,
    /// How long the work took.
    pub duration: Duration,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct StoredHistory {
    pub success: Option<StoredRun>,
    pub failure: Option<StoredRun>,
    /// Whether the failure is the later of the two.
    pub failing: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredRun {
    host: String,
    pid: u32,
    started_ms: u64,
    duration_ms: u64,
}

impl SideRecord for StoredHistory {
    const SUFFIX: &'static str = "history";
}

impl StoredRun {
    pub(super) fn read(self) -> Option<PastRun> {
        let Self { host, pid, started_ms, duration_ms } = self;
        let duration = Duration::from_millis(duration_ms);
        Some(PastRun { host, pid, started: time_of(started_ms)?, duration })
    }
}

pub(super) fn time_of(millis: u64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
}

/// Notes a run that began at `started` and took `duration`.
pub(super) async fn add(
    job: &Job,
    started: tokio::time::Instant,
    duration: Duration,
    succeeded: bool,
) -> Result<()> {
    let millis = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
    let run = StoredRun {
        host: gethostname::gethostname().to_string_lossy().into_owned(),
        pid: std::process::id(),
        started_ms: job.record.store_time().await?.saturating_sub(millis(started.elapsed())),
        duration_ms: millis(duration),
    };
    let add = |history: &mut StoredHistory| {
        *(if succeeded { &mut history.success } else { &mut history.failure }) = Some(run.clone());
        history.failing = !succeeded;
    };
    job.record.update_side(job.mark_keep(), add).await
}
