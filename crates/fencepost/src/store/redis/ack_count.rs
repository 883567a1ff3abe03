//! How many of several replicas a write must wait for, under `replicas=auto`.
//!
//! One is too few, since it may be cut off together with the primary while another takes over. So
//! a write waits for all that could, and goes on without some only once the deployment has been
//! seen to stand by the primary since they went missing.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than the sentinels take to hear of a promotion.
pub(super) const MARGIN: Duration = Duration::from_millis(1500);
/// The shortest lease that outlasts the wait for such news, wherever it falls between two renewals.
pub(super) const SHORTEST_LEASE: Duration = Duration::from_secs(10);
/// How long a replica that seems to follow, but was too slow, is taken to be missing.
const SLOW_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct AckCount {
    /// How many the deployment could promote. `None` if one has to do.
    candidates: Option<u16>,
    /// How many follow, if the primary says.
    current: Option<u16>,
    /// How many answered the last `WAIT` that timed out, and when that was.
    prompt: Option<(u16, Instant)>,
    shortfall: Option<Shortfall>,
    /// This user may not ask whether the deployment stands by the primary.
    pub cannot_confirm: bool,
}

#[derive(Clone, Copy, Debug)]
struct Shortfall {
    following: u16,
    since: Instant,
    is_waived: bool,
}

impl AckCount {
    /// At least 1. Whether a write may do with none is not decided here.
    pub(super) fn needed(&self) -> u16 {
        let waived = self.shortfall.filter(|shortfall| shortfall.is_waived);
        waived.map_or(self.all(), |shortfall| shortfall.following)
    }

    pub(super) fn needs_confirming(&self) -> bool {
        self.shortfall.is_some_and(|shortfall| !shortfall.is_waived)
    }

    pub(super) fn seen_by_primary(&mut self, current: Option<u16>, now: Instant) {
        if std::mem::replace(&mut self.current, current) < current {
            self.prompt = None;
        }
        self.update(now);
    }

    pub(super) fn seen_by_deployment(&mut self, candidates: Option<u16>, now: Instant) {
        self.candidates = candidates;
        self.update(now);
    }

    /// Takes the reply to a `WAIT` for `asked` replicas.
    pub(super) fn acknowledged(&mut self, count: u16, asked: u16, now: Instant) {
        if count < asked {
            self.prompt = Some((count, now));
        } else {
            self.prompt.take_if(|(prompt, _)| count > (*prompt).max(1));
        }
        self.update(now);
    }

    /// The primary was in touch with the majority at this moment, or later.
    pub(super) fn confirmed(&mut self, at: Instant) {
        if let Some(shortfall) = &mut self.shortfall {
            shortfall.is_waived |= at > shortfall.since + MARGIN;
        }
    }

    /// Whoever confirmed the primary may be cut off by now.
    pub(super) fn forget_confirmation(&mut self) {
        self.shortfall = None;
    }

    fn all(&self) -> u16 {
        let candidates = self.candidates.filter(|_| !self.cannot_confirm);
        candidates.map_or(1, |count| count.max(self.current.unwrap_or(0)).max(1))
    }

    fn update(&mut self, now: Instant) {
        self.prompt.take_if(|(_, at)| now > *at + SLOW_TIME);
        let all = self.all();
        let prompt = self.prompt.map_or(all, |(count, _)| count);
        let following = self.current.unwrap_or(all).min(prompt).max(1);
        // A waiver covers only the replicas that were missing when it was given.
        let earlier = self.shortfall.filter(|earlier| earlier.following <= following);
        let shortfall = earlier.unwrap_or(Shortfall { following, since: now, is_waived: false });
        self.shortfall = (following < all).then_some(Shortfall { following, ..shortfall });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(replicas: u16) -> (AckCount, Instant) {
        let (mut ack_count, now) = (AckCount::default(), Instant::now());
        ack_count.seen_by_deployment(Some(replicas), now);
        ack_count.seen_by_primary(Some(replicas), now);
        (ack_count, now)
    }

    #[test]
    fn each_loss_needs_news_from_after_it() {
        let (mut ack_count, mut now) = of(3);
        for left in [2, 1] {
            ack_count.seen_by_primary(Some(left), now);
            ack_count.confirmed(now + MARGIN);
            assert_eq!(ack_count.needed(), 3);
            now += 2 * MARGIN;
            ack_count.confirmed(now);
            assert_eq!(ack_count.needed(), left);
        }
        ack_count.seen_by_primary(Some(2), now);
        assert_eq!(ack_count.needed(), 2);
        ack_count.forget_confirmation();
        assert_eq!(ack_count.needed(), 3);
    }

    #[test]
    fn a_slow_replica_is_left_out_for_a_while() {
        let (mut ack_count, now) = of(2);
        ack_count.acknowledged(1, 2, now);
        ack_count.confirmed(now + 2 * MARGIN);
        ack_count.acknowledged(1, 1, now + SLOW_TIME);
        ack_count.seen_by_primary(Some(2), now + SLOW_TIME);
        assert_eq!(ack_count.needed(), 1);
        ack_count.seen_by_primary(Some(2), now + 2 * SLOW_TIME);
        assert_eq!(ack_count.needed(), 2);
    }
}
