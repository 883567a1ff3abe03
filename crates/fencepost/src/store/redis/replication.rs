//! Whether a primary has a replica that a write must wait for, under `replicas=auto`.
//!
//! A primary that hears no replica may have lost them, or may itself be cut off while one takes
//! over. So it is excused only once the deployment has been seen to stand by it since then.

use std::time::Duration;

use tokio::time::Instant;

use super::ack_count::Tally;

/// Longer than the sentinels take to hear of a promotion.
pub(super) const MARGIN: Duration = Duration::from_millis(1500);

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
pub(super) enum Verdict {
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
    verdict: Verdict,
    /// `None` if the primary does not say.
    best: Option<Replica>,
    /// Since when no replica has been following.
    alone_since: Option<Instant>,
    is_excused: bool,
    /// An unwatched server has refused `WAIT`.
    pub cannot_wait: bool,
    pub tally: Tally,
}

impl Replication {
    pub(super) fn new(verdict: Verdict) -> Self {
        let tally = Tally::default();
        Self {
            verdict,
            best: None,
            alone_since: None,
            is_excused: false,
            cannot_wait: false,
            tally,
        }
    }

    /// How many replicas must acknowledge a write.
    pub(super) fn acks(&self) -> u16 {
        if self.must_wait() { self.tally.needed() } else { 0 }
    }

    fn must_wait(&self) -> bool {
        match (self.verdict, self.best) {
            (Verdict::Unwatched, None) => false,
            _ => !self.is_excused && !self.cannot_wait,
        }
    }

    /// Whether writes are stuck until the deployment confirms the primary.
    pub(super) fn needs_confirming(&self) -> bool {
        (self.alone_since.is_some() || self.tally.needs_confirming()) && self.must_wait()
    }

    pub(super) fn seen_by_primary(&mut self, best: Option<Replica>, now: Instant) {
        self.best = best;
        self.update(now);
    }

    pub(super) fn seen_by_deployment(&mut self, verdict: Verdict, now: Instant) {
        self.verdict = verdict;
        if verdict == Verdict::Unknown {
            self.tally.doubt();
        }
        self.update(now);
    }

    /// The primary was in touch with the majority at this moment, or later.
    pub(super) fn confirmed(&mut self, at: Instant) {
        if self.verdict != Verdict::Unknown {
            self.is_excused |= self.alone_since.is_some_and(|since| at > since + MARGIN);
            self.tally.confirmed(at);
        }
    }

    fn update(&mut self, now: Instant) {
        let alone_for = match (self.best, self.verdict) {
            (Some(Replica::Current), _) => None,
            // Nobody can say on which side of the silence the failover will be.
            (Some(Replica::Silent(_)), Verdict::Unwatched) => None,
            (Some(Replica::Silent(time)), _) => Some(time),
            (Some(_), _) | (None, Verdict::Gone | Verdict::Behind) => Some(Duration::ZERO),
            (None, _) => None,
        };
        let Some(alone_for) = alone_for else {
            (self.alone_since, self.is_excused) = (None, false);
            return;
        };
        let since = *self.alone_since.get_or_insert(now.checked_sub(alone_for).unwrap_or(now));
        match (self.verdict, self.best) {
            (Verdict::Unknown, _) => self.is_excused = false,
            (Verdict::Gone, _) | (Verdict::Unwatched, Some(Replica::Absent)) => {
                self.is_excused = true;
            }
            // One that went silent before the very first write also seems to load, for a while.
            (Verdict::Unwatched, _) => self.is_excused |= now > since + 2 * MARGIN,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watched_primary_is_excused_only_by_news_from_after_its_loss() {
        let (mut state, now) = (Replication::new(Verdict::Following), Instant::now());
        state.seen_by_primary(Some(Replica::Absent), now);
        state.confirmed(now + MARGIN);
        assert!(state.must_wait());
        state.confirmed(now + 2 * MARGIN);
        assert!(!state.must_wait());
        state.seen_by_deployment(Verdict::Unknown, now);
        state.confirmed(now + 3 * MARGIN);
        assert!(state.must_wait());
    }

    #[test]
    fn a_replica_that_returns_counts_once_it_has_caught_up() {
        let (mut state, now) = (Replication::new(Verdict::Unknown), Instant::now());
        for (verdict, must_wait) in
            [(Verdict::Gone, false), (Verdict::Behind, false), (Verdict::Following, true)]
        {
            state.seen_by_deployment(verdict, now);
            assert_eq!(state.must_wait(), must_wait, "{verdict:?}");
        }
    }

    #[test]
    fn an_unwatched_primary_waits_for_a_silent_replica_but_not_for_one_that_loads() {
        let (mut state, now) = (Replication::new(Verdict::Unwatched), Instant::now());
        for (replica, must_wait) in [(Replica::Silent(9 * MARGIN), true), (Replica::Loading, false)]
        {
            state.seen_by_primary(Some(replica), now);
            assert!(state.must_wait());
            state.seen_by_primary(Some(replica), now + 3 * MARGIN);
            assert_eq!(state.must_wait(), must_wait, "{replica:?}");
        }
    }
}
