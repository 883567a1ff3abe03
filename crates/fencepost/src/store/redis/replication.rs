//! Whether a primary has a replica that a write must wait for, under `replicas=auto`.
//!
//! A primary that hears no replica may have lost them, or may itself be cut off while one takes
//! over. So the wait is waived only once the deployment has been seen to stand by it since then.

use std::time::Duration;

use tokio::time::Instant;

use super::ack_count::{AckCount, MARGIN};

/// How long an unwatched primary is suspected of having been replaced, after it has lost its
/// replicas or restarted without them.
pub(super) const FAILOVER_TIME: Duration = Duration::from_secs(60);

/// A replica as its primary sees it, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Replica {
    /// Not connected, or still being sent a copy.
    Absent,
    Loading,
    /// Connected, but not heard from for at least so long.
    Silent(Duration),
    Current,
}

/// What the sentinels or the cluster say of a primary's replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplicaReport {
    /// There is nobody to ask.
    Unwatched,
    /// Whoever answered may be cut off from the majority.
    Unknown,
    /// There is none, or all are declared down.
    Gone,
    /// Each is silent or out of sync, but may yet be promoted.
    Behind,
    Following,
}

#[derive(Debug)]
pub(super) struct Replication {
    report: ReplicaReport,
    /// `None` if the primary does not say.
    best: Option<Replica>,
    /// Since when no replica has been following.
    alone_since: Option<Instant>,
    is_waived: bool,
    /// An unwatched server has refused `WAIT`.
    pub cannot_wait: bool,
    pub ack_count: AckCount,
}

impl Replication {
    pub(super) fn new(report: ReplicaReport) -> Self {
        let (best, alone_since, is_waived, cannot_wait, ack_count) = Default::default();
        Self { report, best, alone_since, is_waived, cannot_wait, ack_count }
    }

    /// How many replicas must acknowledge a write.
    pub(super) fn acks(&self) -> u16 {
        if self.must_wait() { self.ack_count.needed() } else { 0 }
    }

    fn must_wait(&self) -> bool {
        match (self.report, self.best) {
            (ReplicaReport::Unwatched, None) => false,
            _ => !self.is_waived && !self.cannot_wait,
        }
    }

    /// Whether writes are stuck until the deployment confirms the primary.
    pub(super) fn needs_confirming(&self) -> bool {
        (self.alone_since.is_some() || self.ack_count.needs_confirming()) && self.must_wait()
    }

    pub(super) fn seen_by_primary(&mut self, best: Option<Replica>, now: Instant) {
        self.best = best;
        self.update(now);
    }

    pub(super) fn seen_by_deployment(&mut self, report: ReplicaReport, now: Instant) {
        self.report = report;
        if report == ReplicaReport::Unknown {
            self.ack_count.forget_confirmation();
        }
        self.update(now);
    }

    /// The primary was in touch with the majority at this moment, or later.
    pub(super) fn confirmed(&mut self, at: Instant) {
        if self.report != ReplicaReport::Unknown {
            self.is_waived |= self.alone_since.is_some_and(|since| at > since + MARGIN);
            self.ack_count.confirmed(at);
        }
    }

    fn update(&mut self, now: Instant) {
        let alone_for = match (self.best, self.report) {
            (Some(Replica::Current), _) => None,
            // Nobody can say on which side of the silence the failover will be.
            (Some(Replica::Silent(_)), ReplicaReport::Unwatched) => None,
            (Some(Replica::Silent(time)), _) => Some(time),
            (Some(_), _) | (None, ReplicaReport::Gone | ReplicaReport::Behind) => {
                Some(Duration::ZERO)
            }
            (None, _) => None,
        };
        let Some(alone_for) = alone_for else {
            (self.alone_since, self.is_waived) = (None, false);
            return;
        };
        let since = *self.alone_since.get_or_insert(now.checked_sub(alone_for).unwrap_or(now));
        match (self.report, self.best) {
            (ReplicaReport::Unknown, _) => self.is_waived = false,
            (ReplicaReport::Gone, _) | (ReplicaReport::Unwatched, Some(Replica::Absent)) => {
                self.is_waived = true;
            }
            // One that went silent before the very first write also seems to load, for a while.
            (ReplicaReport::Unwatched, _) => self.is_waived |= now > since + 2 * MARGIN,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_primary_goes_on_alone_only_by_news_from_after_its_loss() {
        let (mut state, now) = (Replication::new(ReplicaReport::Following), Instant::now());
        state.seen_by_primary(Some(Replica::Absent), now);
        state.confirmed(now + MARGIN);
        assert!(state.must_wait());
        state.confirmed(now + 2 * MARGIN);
        assert!(!state.must_wait());
        state.seen_by_deployment(ReplicaReport::Unknown, now);
        state.confirmed(now + 3 * MARGIN);
        assert!(state.must_wait());
    }

    #[test]
    fn a_replica_that_returns_counts_once_it_has_caught_up() {
        let (mut state, now) = (Replication::new(ReplicaReport::Unknown), Instant::now());
        for (report, must_wait) in [
            (ReplicaReport::Gone, false),
            (ReplicaReport::Behind, false),
            (ReplicaReport::Following, true),
        ] {
            state.seen_by_deployment(report, now);
            assert_eq!(state.must_wait(), must_wait, "{report:?}");
        }
    }

    #[test]
    fn an_unwatched_primary_waits_for_a_silent_replica_but_not_for_one_that_loads() {
        let (mut state, now) = (Replication::new(ReplicaReport::Unwatched), Instant::now());
        for (replica, must_wait) in [(Replica::Silent(9 * MARGIN), true), (Replica::Loading, false)]
        {
            state.seen_by_primary(Some(replica), now);
            assert!(state.must_wait());
            state.seen_by_primary(Some(replica), now + 3 * MARGIN);
            assert_eq!(state.must_wait(), must_wait, "{replica:?}");
        }
    }
}
