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
#[derive(Clone, Copy, Debug)]
pub(super) struct Notice(Duration);

impl Notice {
    /// A fifth of the lease, but never so much that a fresh grant would be overdue.
    pub(super) fn new(lease: Duration, at_grant: Duration) -> Self {
        Self((lease / 5).min(at_grant / 2).min(LONGEST_NOTICE))
    }

    pub(super) fn deadline(self, held: &Held) -> Deadline {
        // The clock is read first, so a pause in between can only bring the deadline forward.
        let asked_at = now();
        self.before(asked_at + held.remaining())
    }

    fn before(self, invalid_at: Duration) -> Deadline {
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
        let deadline = Notice::new(15_000 * MS, 13_500 * MS).before(13_500 * MS);
        assert_eq!(deadline, Deadline { term_at: 10_500 * MS, kill_at: 12_750 * MS });
    }

    #[test]
    fn a_grant_with_little_time_left_is_not_overdue() {
        assert_eq!(Notice::new(15_000 * MS, 2000 * MS).before(2000 * MS).term_at, 1000 * MS);
    }
}
