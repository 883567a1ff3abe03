//! A line of tickets that wait to be sent, and its back-off while the store fails.

use std::collections::VecDeque;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::base::clock::Moment;

/// Renewals have lanes of their own, so that they never queue behind other work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Renew,
    Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneId {
    pub duty: Duty,
    pub shard: u32,
}

pub(super) struct Lane {
    /// Serials. Those of tickets that have finished meanwhile are skipped.
    pub queue: VecDeque<u64>,
    in_flight: usize,
    most_in_flight: usize,
    lease: Duration,
    /// Set while calls fail.
    trouble: Option<Trouble>,
}

struct Trouble {
    failures: u32,
    pauses: ExponentialBackoff,
    resume_at: Moment,
}

impl Lane {
    pub(super) fn new(most_in_flight: usize, lease: Duration) -> Self {
        Self { queue: VecDeque::new(), in_flight: 0, most_in_flight, lease, trouble: None }
    }

    /// When it can send its next batch.
    pub(super) fn ready_at(&self) -> Moment {
        match &self.trouble {
            _ if self.queue.is_empty() => Moment::NEVER,
            None if self.in_flight < self.most_in_flight => Moment::ZERO,
            Some(trouble) if self.in_flight == 0 => trouble.resume_at,
            _ => Moment::NEVER,
        }
    }

    /// Counts a call, and says how long it may take. The first attempt leaves time for more
    /// within the lease. Later ones get longer, in case the store is only slow.
    pub(super) fn start_call(&mut self) -> Duration {
        self.in_flight += 1;
        let first = (self.lease / 5).clamp(Duration::from_millis(400), Duration::from_secs(3));
        let failures = self.trouble.as_ref().map_or(0, |trouble| trouble.failures);
        first + first * failures.min(4) / 2
    }

    /// Answers whether this call is the first of a run of failures.
    pub(super) fn end_call(&mut self, succeeded: bool, now: Moment, seed: u64) -> bool {
        self.in_flight -= 1;
        if succeeded {
            self.trouble = None;
            return false;
        }
        let longest = (self.lease / 20).min(Duration::from_millis(500));
        let trouble = self.trouble.get_or_insert_with(|| Trouble {
            failures: 0,
            pauses: pauses(longest).with_jitter_seed(seed).without_max_times().build(),
            resume_at: now,
        });
        trouble.failures = trouble.failures.saturating_add(1);
        trouble.resume_at = now + trouble.pauses.next().unwrap_or(longest);
        trouble.failures == 1
    }
}

/// The pauses between attempts. Jitter makes each up to twice as long.
pub(super) fn pauses(longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(10))
        .with_max_delay(longest)
        .with_jitter()
}
