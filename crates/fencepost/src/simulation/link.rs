//! One client's link to the store: the fate of each message, and what the link has seen.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use super::arrivals::trust;
use super::{LEASE, STORM};
use crate::Token;
use crate::base::sync::lock;
use crate::base::ticket::TicketId;
use crate::store::{self, Capabilities};

/// Well over a lease, so that a message can outlive the ticket that it is about.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(5);
const USUAL_DELAY: Duration = Duration::from_millis(8);
/// Covers the rounding of a few timers.
const ROUNDING: Duration = Duration::from_millis(4);
/// How often a client's first waiter polls a store that does not announce grants.
pub(super) const POLL: Duration = Duration::from_millis(250);

/// What one schedule's store is like, and how bad its network is.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// The chance of each kind of mishap, for each message.
    mishap: f64,
    /// What a slow store adds to each way of a call, and from when.
    slowness: Option<(Duration, Instant)>,
    /// The share of a lease that the store grants, as if its clock ran fast.
    pub clock_rate: f64,
    pub capabilities: Capabilities,
    /// Tokens are drawn at the join, and grants are not announced.
    pub tokens_at_join: bool,
    /// Callers give one semaphore two limits.
    pub changing_limit: bool,
    calm_at: Instant,
}

impl Conditions {
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let now = Instant::now();
        let mishap = [0.0, 0.0, 0.02, 0.08, 0.2][rng.usize(..5)];
        let slowness =
            (LEASE.mul_f64(0.05 + 0.25 * rng.f64()), now + LEASE.mul_f64(rng.f64() / 2.0));
        // Only a link with no mishap can show that a loss was needless.
        let is_slow = rng.u8(..10) < if mishap == 0.0 { 6 } else { 2 };
        Self {
            mishap,
            slowness: is_slow.then_some(slowness),
            clock_rate: 1.0 - 0.08 * rng.f64(),
            capabilities: Capabilities {
                record_bytes: store::MAX_RECORD_BYTES,
                batch: rng.usize(1..=4),
                renewals: rng.usize(1..=4),
                in_flight: rng.usize(1..=2),
            },
            tokens_at_join: rng.bool(),
            changing_limit: rng.bool(),
            calm_at: now + STORM,
        }
    }
}

pub(super) struct Link {
    pub conditions: Conditions,
    /// The store is down from the client's start until then.
    pub up_at: Instant,
    /// The link is silent throughout this.
    outage: Range<Instant>,
    rng: Mutex<Rng>,
    had_mishap: AtomicBool,
    /// For each renewal that the store took: when its answer is in, and how far it reaches.
    renewals: Mutex<Vec<(Token, Range<Instant>)>>,
    /// Grants that the client has not asked about yet.
    unannounced: Mutex<BTreeMap<TicketId, Instant>>,
}

impl Link {
    pub(super) fn new(conditions: Conditions, mut rng: Rng) -> Self {
        let now = Instant::now();
        let up_at = now + if rng.u8(..6) == 0 { LEASE.mul_f64(rng.f64()) } else { Duration::ZERO };
        let silent_from = now + (STORM * 3 / 2).mul_f64(rng.f64());
        let silent_until = conditions.calm_at.min(silent_from + (2 * LEASE).mul_f64(rng.f64()));
        Self {
            conditions,
            up_at,
            outage: silent_from..silent_until,
            rng: rng.into(),
            had_mishap: (up_at > now).into(),
            renewals: Mutex::default(),
            unannounced: Mutex::default(),
        }
    }

    pub(super) fn mishap(&self) -> bool {
        let Conditions { calm_at, mishap, .. } = self.conditions;
        self.note(Instant::now() < calm_at && lock(&self.rng).f64() < mishap)
    }

    fn note(&self, is_mishap: bool) -> bool {
        self.had_mishap.fetch_or(is_mishap, Relaxed);
        is_mishap
    }

    /// Whether every message so far has arrived once, however slow the store was.
    pub(super) fn is_reliable(&self) -> bool {
        !self.had_mishap.load(Relaxed)
    }

    pub(super) fn is_perfect(&self) -> bool {
        self.is_reliable() && self.conditions.slowness.is_none()
    }

    pub(super) fn slowness(&self) -> Duration {
        let is_on = |from| (from..self.conditions.calm_at).contains(&Instant::now());
        self.conditions.slowness.filter(|(_, from)| is_on(*from)).map_or(Duration::ZERO, |it| it.0)
    }

    /// How long a message takes, or `None` if it is lost.
    pub(super) fn transit(&self) -> Option<Duration> {
        if self.note(self.outage.contains(&Instant::now())) || self.mishap() {
            return None;
        }
        let longest = if self.mishap() { LONGEST_DELAY } else { USUAL_DELAY };
        Some(longest.mul_f64(lock(&self.rng).f64().powi(2)).max(self.slowness()))
    }

    /// When each copy of a message arrives.
    pub(super) fn delays(&self, may_repeat: bool) -> Vec<Duration> {
        let repeat = (may_repeat && self.mishap())
            .then(|| LONGEST_DELAY.mul_f64(lock(&self.rng).f64().powi(3)));
        self.transit().into_iter().chain(repeat).collect()
    }

    /// The store has just renewed a holder. The answer comes whether or not anyone still listens.
    pub(super) fn renewed(&self, token: Token, until: Instant) {
        let answered = Instant::now() + USUAL_DELAY.max(self.slowness()) + ROUNDING;
        lock(&self.renewals).push((token, answered..until - ROUNDING));
    }

    /// Whether the driver would say that the store is too slow for the lease. It then has more
    /// renewals under way than the two that it listens to.
    pub(super) fn is_too_slow(&self) -> bool {
        self.conditions.slowness.is_some_and(|(each_way, _)| 2 * each_way >= trust(LEASE) / 2)
    }

    /// Whether an answer has come that keeps this holder valid now.
    pub(super) fn has_renewed(&self, token: Token) -> bool {
        let now = Instant::now();
        lock(&self.renewals).iter().any(|(of, covered)| *of == token && covered.contains(&now))
    }

    pub(super) fn granted_silently(&self, ticket: TicketId) {
        lock(&self.unannounced).insert(ticket, Instant::now());
    }

    pub(super) fn asked_about(&self, ticket: TicketId) {
        lock(&self.unannounced).remove(&ticket);
    }

    /// A grant that the client should have found by now. It polls its first waiter closely, and
    /// the next one as soon as that has become the first.
    pub(super) fn overlooked_grant(&self) -> Option<TicketId> {
        let is_overdue = |granted: Instant| granted.elapsed() > POLL + 12 * USUAL_DELAY;
        let grants = lock(&self.unannounced);
        grants.iter().find(|(_, at)| self.is_perfect() && is_overdue(**at)).map(|(id, _)| *id)
    }
}
