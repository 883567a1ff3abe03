//! When a periodic key is due. Times are milliseconds since 1970, by the store's clock.
//!
//! A success stores the next due time in its own record, so the two are one write. A failure
//! removes that record, so the start of the current period is kept beside it as well. Otherwise a
//! late retry would move the schedule, and every host would skip the next period.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::body::RecordBody;
use super::handle::SideRecord;
use super::job::Job;
use crate::base::error::{Error, Result};

const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
/// Two of them fit the longest that a record is kept.
const LONGEST_PERIOD: Duration = Duration::from_secs(5 * 365 * 24 * 60 * 60);

pub(super) fn check_period(period: Duration) -> Result<()> {
    if (SHORTEST_PERIOD..=LONGEST_PERIOD).contains(&period) {
        return Ok(());
    }
    Err(Error::invalid(format!("a period can last from 1 ms to 5 years, not {period:?}")))
}

/// The start of the period in which a run last began.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Schedule {
    pub due_ms: Option<u64>,
}

impl SideRecord for Schedule {
    const SUFFIX: &'static str = "schedule";
}

/// A caller of a periodic key. It is judged by when it arrived, however long it then waits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    at: u64,
    period: u64,
}

impl Arrival {
    pub(super) async fn now(job: &Job) -> Result<Option<Self>> {
        let Some(period) = job.every else { return Ok(None) };
        let period = u64::try_from(period.as_millis()).unwrap_or(u64::MAX);
        Ok(Some(Self { at: job.record.store_time().await?, period }))
    }

    /// Hosts' clocks differ, so a caller may be a tenth of a period early.
    fn latest_due(self) -> u64 {
        self.at.saturating_add(self.period / 10)
    }

    pub(super) fn is_due(self, due: u64) -> bool {
        due <= self.latest_due()
    }

    /// The start of this caller's period, a whole number of periods after `due`.
    fn period_start(self, due: u64) -> u64 {
        due + self.latest_due().saturating_sub(due) / self.period * self.period
    }

    /// Stores the start of this caller's period, and gives its end.
    pub(super) async fn open_period(self, job: &Job, last: Option<&RecordBody>) -> Result<u64> {
        let due = last.filter(|body| body.is_finished()).and_then(|body| body.due_ms);
        let mut start = self.at;
        let advance = |schedule: &mut Schedule| {
            start = self.period_start(due.max(schedule.due_ms).unwrap_or(self.at));
            schedule.due_ms = Some(start);
        };
        job.record.update_side(job.mark_keep(), advance).await?;
        Ok(start.saturating_add(self.period))
    }
}
