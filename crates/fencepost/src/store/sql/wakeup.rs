//! How a waiter learns of its grant: from a notice, or by polling.
//!
//! One snapshot of a queue settles all of a client's tickets there. So where polling is needed,
//! only the first of them polls often.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::handover::Handovers;
use super::notice::Notice;
use super::snapshot::Snapshot;
use crate::base::lease;
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Event, Events, Request, Standing};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// For a first waiter that is next in line and that nobody wakes.
const LONGEST_PAUSE_AT_HEAD: Duration = Duration::from_millis(100);
/// For any first waiter that has to poll.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// What a waiter hears of without asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wakeups {
    /// Every release.
    All,
    /// Every release, but a holder's death frees the lock too, and is found only by looking.
    #[cfg_attr(not(all(feature = "local", unix)), allow(dead_code))]
    NotDeaths,
    None,
}

/// Passes news of this client's tickets to the driver.
pub(super) struct Inbox {
    client: u64,
    pub events: Events,
    pub handovers: Handovers,
}

impl Inbox {
    pub(super) fn new(client: u64, events: Events) -> Self {
        Self { client, events, handovers: Handovers::default() }
    }

    /// Takes a notice that is known to be true.
    pub(super) fn deliver(&self, serial: u64, notice: Notice) {
        let id = TicketId { client: self.client, serial };
        self.events.send(match notice {
            Notice::Granted(token) => {
                self.handovers.holds(serial);
                Event::Granted(id, token)
            }
            Notice::Evicted => {
                self.handovers.remove(serial);
                Event::Gone(id)
            }
        });
    }

    /// Takes a message that may be forged. What comes without proof only makes the ticket ask.
    #[cfg(feature = "postgres")]
    pub(super) fn deliver_untrusted(&self, message: &str) {
        for (serial, secret) in super::notice::message::proofs(message) {
            if let Some(token) = self.handovers.proven(serial, secret) {
                self.deliver(serial, Notice::Granted(token));
            }
        }
        for (serial, notice) in super::notice::message::read(message) {
            if notice == Notice::Evicted || self.handovers.has_held(serial) != Some(true) {
                self.events.send(Event::Check(TicketId { client: self.client, serial }));
            }
        }
    }
}

/// Chooses the pauses between polls. For each name that is polled, it has the last holder that
/// was seen, and since when.
#[derive(Default)]
pub(super) struct Pacer(Mutex<HashMap<Name, (Option<Token>, Instant)>>);

impl Pacer {
    /// The answer for a ticket that waits behind the holders of `snapshot`.
    pub(super) fn waiting(
        &self,
        Request { ticket, first_for, .. }: &Request,
        snapshot: &Snapshot,
        wakeups: Wakeups,
    ) -> Standing {
        let first_expiry = snapshot.ahead_of(ticket.id).iter().map(|ahead| ahead.left).min();
        let recheck = lease::recheck(ticket.lease, first_expiry).min(match (wakeups, first_for) {
            (Wakeups::All, _) | (_, None) => Duration::MAX,
            (Wakeups::NotDeaths, Some(_)) => LONGEST_PAUSE,
            (Wakeups::None, Some(first_for)) => self.pause(ticket, *first_for, snapshot),
        });
        // The token of a ticket far back is not read, but a client's tickets join by serial.
        let place = Token::new(ticket.id.serial.cast_signed()).filter(|_| wakeups != Wakeups::All);
        Standing::Waiting { recheck, place }
    }

    pub(super) fn forget(&self, name: &Name) {
        lock(&self.0).remove(name);
    }

    /// Drops what is left by tickets that never came to leave.
    pub(super) fn prune(&self, older_than: Duration) {
        lock(&self.0).retain(|_, (_, since)| since.elapsed() < older_than);
    }

    /// A fraction of how long the holder has held, once for each turn that must come before ours.
    /// Polling then adds a like share to a short hold and to a long one.
    fn pause(&self, ticket: &Ticket, first_for: Duration, snapshot: &Snapshot) -> Duration {
        let holder = snapshot.holders().last().map(|holder| holder.token);
        let mut holders = lock(&self.0);
        let seen = holders.entry(ticket.name.clone()).or_insert_with(|| (holder, Instant::now()));
        if seen.0 != holder {
            *seen = (holder, Instant::now());
        }
        let turn = (seen.1.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE_AT_HEAD);
        let ahead = snapshot.ahead_of(ticket.id).len().saturating_sub(snapshot.holders().len());
        let pause = turn.saturating_mul(u32::try_from(ahead + 1).unwrap_or(u32::MAX));
        // Out of sight of the head, only the wait so far hints at the wait to come.
        let unseen = if snapshot.contains(ticket.id) { SHORTEST_PAUSE } else { first_for / 8 };
        pause.max(unseen).min(LONGEST_PAUSE)
    }
}
