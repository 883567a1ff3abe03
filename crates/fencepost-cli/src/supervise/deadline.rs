//! When the command must stop unless a renewal gets through.

use std::time::Duration;

use fencepost::Held;
use rustix::time::{ClockId, clock_gettime};

/// The most notice that a command gets, so that a long lease is spent on riding out the outage.
const LONGEST_NOTICE: Duration = Duration::from_secs(30);

/// Two readings of [`now`], which every process of the host shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Deadline {
    pub term_at: Duration,
    pub kill_at: Duration,
}

/// How long before the guard turns invalid the command gets TERM.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Notice(Duration);

impl Notice {
    pub(super) fn deadline(&mut self, held: &Held) -> Deadline {
        // The clock is read first, so a pause in between can only bring the deadline forward.
        let asked_at = now();
        self.before(asked_at, held.remaining())
    }

    /// The notice is a share of the most time that the guard has had left, and not of the lease:
    /// a slow store or an ensemble leaves less, and renewals need the rest.
    fn before(&mut self, now: Duration, remaining: Duration) -> Deadline {
        self.0 = self.0.max(remaining * 2 / 9).min(LONGEST_NOTICE);
        let invalid_at = now + remaining;
        Deadline {
            term_at: invalid_at.saturating_sub(self.0),
            kill_at: invalid_at.saturating_sub(self.0 / 4),
        }
    }
}

impl Deadline {
    /// The time until TERM.
    pub(super) fn left(self) -> Duration {
        self.term_at.saturating_sub(now())
    }

    /// TERM at once, and KILL after `grace` at the latest.
    pub(super) fn immediate(self, grace: Duration) -> Self {
        let now = now();
        Self { term_at: self.term_at.min(now), kill_at: self.kill_at.min(now + grace) }
    }
}

/// The clock that guards are judged by: it never steps, and counts time spent suspended.
pub(super) fn now() -> Duration {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let reading = clock_gettime(ClockId::Boottime);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let reading = clock_gettime(ClockId::Monotonic);
    Duration::try_from(reading).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn both_signals_come_while_the_guard_is_valid() {
        let deadline = Notice::default().before(Duration::ZERO, 13_500 * MS);
        assert_eq!(deadline, Deadline { term_at: 10_500 * MS, kill_at: 12_750 * MS });
    }

    #[test]
    fn a_grant_with_little_time_left_is_not_overdue() {
        assert_eq!(Notice::default().before(Duration::ZERO, 1800 * MS).term_at, 1400 * MS);
    }

    #[test]
    fn the_deadline_stays_while_no_renewal_comes_and_outlasts_an_election() {
        // An ensemble's guard at the default lease, renewed 2.1 s before its leader fell silent.
        let mut notice = Notice::default();
        let deadline = notice.before(Duration::ZERO, 21_000 * MS);
        assert_eq!(notice.before(14_000 * MS, 7000 * MS), deadline);
        assert!(deadline.term_at > (2100 + 14_000) * MS);
    }
}
