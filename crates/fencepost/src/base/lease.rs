//! The arithmetic of leases: how long a ticket is trusted, and when it is renewed.

use std::time::Duration;

use crate::base::clock::Moment;
use crate::base::error::{Error, ErrorKind, Result};

pub(crate) const DEFAULT: Duration = Duration::from_secs(15);
const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn check(lease: Duration) -> Result<()> {
    if lease < SHORTEST {
        return Err(Error::invalid(format!(
            "a lease of {lease:?} is too short to renew: the least is {SHORTEST:?}"
        )));
    }
    if lease > LONGEST {
        return Err(Error::invalid(format!("a lease of {lease:?} is too long: the most is 24 h")));
    }
    Ok(())
}

/// The lease of a ticket that may be held for `cap` at most, so that the store frees it in time
/// even if its client dies.
pub(crate) fn capped(lease: Duration, cap: Option<Duration>) -> Duration {
    cap.map_or(lease, |cap| cap.max(SHORTEST).min(lease))
}

/// How long a waiter may go without asking: until the first ticket ahead would expire, which
/// nobody announces, and no longer than a third of its lease in case a wake-up is lost.
pub(crate) fn recheck(lease: Duration, first_expiry_ahead: Option<Duration>) -> Duration {
    let fallback = lease / 3;
    first_expiry_ahead.map_or(fallback, |left| fallback.min(left + Duration::from_millis(1)))
}

/// A lease that the server sets for all of a client's tickets together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionLease {
    pub timeout: Duration,
    /// How much sooner than `timeout` after an acknowledged request the server may expire it.
    pub slack: Duration,
}

/// The deadlines that follow from one lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    length: Duration,
    /// Covers clocks that run at different rates, and gives a holder time to stop.
    margin: Duration,
    /// Whether the store keeps a lease for each ticket, which a renewal may shorten.
    per_ticket: bool,
}

impl Terms {
    pub(crate) fn new(lease: Duration, session: Option<SessionLease>) -> Self {
        match session {
            None => Self { length: lease, margin: lease / 10, per_ticket: true },
            Some(SessionLease { timeout, slack }) => {
                Self { length: timeout, margin: timeout / 10 + slack, per_ticket: false }
            }
        }
    }

    pub(crate) fn length(self) -> Duration {
        self.length
    }

    fn validity(self) -> Duration {
        self.length.saturating_sub(self.margin)
    }

    /// The end of trust in a ticket whose join or renewal for `lease` was sent at `sent`.
    pub(crate) fn valid_until(self, sent: Moment, lease: Duration) -> Moment {
        let granted = if self.per_ticket { lease } else { self.length };
        sent + granted.saturating_sub(self.margin)
    }

    /// A third of the way in, which leaves room for a failed renewal and its retries.
    pub(crate) fn renew_at(self, sent: Moment) -> Moment {
        let mut interval = self.validity() / 3;
        // Where servers elect a leader, most of the validity is needed to ride that out.
        if self.margin > self.length / 10 {
            interval = interval.min((self.validity() / 10).max(Duration::from_secs(2)));
        }
        (sent + interval).aligned(interval / 8)
    }

    /// The lease to ask for at `now`, for a ticket that is of no use after `ends_at`.
    pub(crate) fn renewal(self, now: Moment, ends_at: Moment) -> Duration {
        self.length.min(ends_at.since(now).saturating_add(self.margin))
    }

    /// When the store will have dropped a ticket that was last renewed before `now`. A session's
    /// tickets last as long as it does.
    pub(crate) fn expired_by(self, now: Moment) -> Moment {
        if self.per_ticket { now + self.length } else { Moment::NEVER }
    }

    /// Refuses a store so slow that one renewal is not back before the last has run out.
    pub(crate) fn check_round_trip(self, round_trip: Duration) -> Result<()> {
        if round_trip < self.validity() / 2 {
            return Ok(());
        }
        let message = format!(
            "the store takes {round_trip:.1?} to answer, which is too slow for a lease of {:?}: \
             use a lease of {} s or more",
            self.length,
            round_trip.saturating_mul(5).as_secs() + 1
        );
        Err(Error::new(ErrorKind::Unreachable, message))
    }

    /// Whether a grant has enough time left to be worth handing over before the next renewal.
    pub(crate) fn is_fresh(self, now: Moment, valid_until: Moment) -> bool {
        valid_until.since(now) > self.validity() / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn trust_ends_a_tenth_before_the_lease() {
        let terms = Terms::new(10 * SECOND, None);
        assert_eq!(terms.valid_until(Moment::ZERO, 10 * SECOND), Moment::ZERO + 9 * SECOND);
        assert!(terms.renew_at(Moment::ZERO) <= Moment::ZERO + 3 * SECOND);
    }

    #[test]
    fn a_lease_is_from_half_a_second_to_a_day() {
        let (least, most, step) = (SECOND / 2, 86_400 * SECOND, Duration::from_nanos(1));
        let allowed = [least - step, least, most, most + step].map(|lease| check(lease).is_ok());
        assert_eq!(allowed, [false, true, true, false]);
    }

    #[test]
    fn a_waiter_asks_just_after_the_first_expiry_or_after_a_third_of_its_lease() {
        assert_eq!(recheck(15 * SECOND, Some(SECOND)), Duration::from_millis(1001));
        assert_eq!(recheck(15 * SECOND, Some(6 * SECOND)), 5 * SECOND);
        assert_eq!(recheck(15 * SECOND, None), 5 * SECOND);
    }

    #[test]
    fn a_grant_is_fresh_while_over_half_its_validity_is_left() {
        let terms = Terms::new(10 * SECOND, None);
        let is_fresh =
            |left| terms.is_fresh(Moment::ZERO, Moment::ZERO + Duration::from_millis(left));
        assert_eq!([4500, 4501].map(is_fresh), [false, true]);
    }

    #[test]
    fn a_session_overrides_the_tickets_lease_and_adds_its_slack() {
        let terms =
            Terms::new(SECOND, Some(SessionLease { timeout: 10 * SECOND, slack: 2 * SECOND }));
        assert_eq!(terms.valid_until(Moment::ZERO, SECOND), Moment::ZERO + 7 * SECOND);
    }

    #[test]
    fn the_last_renewal_reaches_exactly_to_the_cap() {
        let terms = Terms::new(10 * SECOND, None);
        let (now, cap) = (Moment::ZERO + SECOND, Moment::ZERO + 4 * SECOND);
        assert_eq!(terms.valid_until(now, terms.renewal(now, cap)), cap);
        assert_eq!(terms.renewal(now, Moment::NEVER), 10 * SECOND);
    }
}
