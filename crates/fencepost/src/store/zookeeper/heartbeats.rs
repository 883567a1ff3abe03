//! What a client can prove about when the leader last heard of its session.
//!
//! Only the leader expires sessions. A follower notes which sessions have spoken, and passes that
//! on when it reads the leader's next ping, which is sent every half tick. Forwarding a write does
//! not count as hearing of the session, and goes on while pings are held up.
//!
//! So the proof has three steps, and heartbeats go by way of the leader. A first heartbeat is
//! noted by the follower. The answer to a second, sent half a tick later, comes behind a ping, so
//! the follower has reported the first by then. A write that is sent after that answer reaches
//! the leader behind the report.
//!
//! The tick is not told to clients, but a timeout is at least two of them unless the server is
//! configured otherwise. Hence the quarter below.

use std::collections::VecDeque;
use std::time::Duration;

use crate::base::clock::Moment;

/// Enough to span the slack twice over.
const BEATS_KEPT: usize = 18;

pub(super) struct HeartbeatLog {
    timeout: Duration,
    /// The leader itself opened or resumed the session, no sooner than this.
    opened: Moment,
    /// When each recent heartbeat was sent and answered, oldest first.
    beats: VecDeque<(Moment, Moment)>,
}

impl HeartbeatLog {
    pub(super) fn new(timeout: Duration, opened: Moment) -> Self {
        Self { timeout, opened, beats: VecDeque::new() }
    }

    pub(super) fn beat_interval(&self) -> Duration {
        self.timeout / 24
    }

    /// The follower's delay, and room for the pauses between heartbeats and for their round trips.
    pub(super) fn slack(&self) -> Duration {
        self.delay() + self.timeout / 8
    }

    fn delay(&self) -> Duration {
        self.timeout / 4
    }

    pub(super) fn beat(&mut self, sent: Moment, answered: Moment) {
        if self.beats.len() == BEATS_KEPT {
            self.beats.pop_front();
        }
        self.beats.push_back((sent, answered));
    }

    /// Whether a write that was sent at `written`, once acknowledged, proves that the leader has
    /// heard of the session since the slack before `start`.
    pub(super) fn vouches(&self, written: Moment, start: Moment) -> bool {
        let answered_by = |moment: Moment, earlier: Duration| {
            self.beats.iter().rfind(|(_, answered)| *answered + earlier <= moment)
        };
        let second = answered_by(written, Duration::ZERO);
        let first = second.and_then(|(sent, _)| answered_by(*sent, self.delay()));
        first.map_or(self.opened, |(sent, _)| *sent) + self.slack() >= start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Moment {
        Moment::ZERO + Duration::from_millis(millis)
    }

    fn beating_until(end: u64) -> HeartbeatLog {
        let mut log = HeartbeatLog::new(Duration::from_secs(8), at(0));
        (0..end).step_by(333).for_each(|sent| log.beat(at(sent), at(sent + 10)));
        log
    }

    #[test]
    fn steady_heartbeats_let_every_write_count() {
        for now in (0..20_000).step_by(70) {
            assert!(beating_until(now).vouches(at(now), at(now)), "{now}");
        }
    }

    #[test]
    fn after_a_pause_a_write_counts_only_once_a_heartbeat_has_been_relayed() {
        let mut log = beating_until(10_000);
        log.beat(at(17_000), at(17_010));
        assert!(!log.vouches(at(17_020), at(17_020)));
        log.beat(at(19_000), at(19_005));
        assert!(!log.vouches(at(19_005), at(17_020)));
        log.beat(at(19_010), at(19_020));
        assert!(!log.vouches(at(19_015), at(17_020)));
        assert!(log.vouches(at(19_020), at(17_020)));
    }

    /// The follower may not have read a ping since it answered the last heartbeat.
    #[test]
    fn time_alone_relays_nothing() {
        assert!(!beating_until(10_000).vouches(at(12_100), at(12_100)));
    }
}
