//! This client's waiting tickets, and how soon each should ask again.
//!
//! One read of a queue's front settles all of a client's tickets there. So where polling is
//! needed, only the first of them, the scout, polls often.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::handover::Handovers;
use super::notice::Notice;
use super::snapshot::Front;
use crate::base::lease;
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Event, Events};

const FASTEST: Duration = Duration::from_millis(1);
/// The longest pause of a scout that is next in line and that nobody wakes.
const SLOWEST_AT_HEAD: Duration = Duration::from_millis(100);
/// The longest pause of any scout.
const SLOWEST: Duration = Duration::from_millis(250);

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

pub(super) struct Waiters {
    client: u64,
    events: Events,
    pub handovers: Handovers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Weak, since the driver forgets a ticket that it could not remove during an outage.
    by_serial: HashMap<u64, (Name, Weak<Ticket>)>,
    by_name: HashMap<Name, Party>,
}

/// Our waiters for one name.
struct Party {
    serials: BTreeSet<u64>,
    /// The one that has been told to poll often.
    scout: Option<u64>,
    scouting_since: Instant,
    /// The last holder that was seen, and since when.
    holder: (Option<Token>, Instant),
}

impl Waiters {
    pub(super) fn new(client: u64, events: Events) -> Self {
        Self { client, events, handovers: Handovers::default(), state: Mutex::default() }
    }

    /// Called before the join is sent, since a notice may overtake its reply.
    pub(super) fn add(&self, ticket: &Arc<Ticket>) {
        let mut state = lock(&self.state);
        state.by_serial.insert(ticket.id.serial, (ticket.name.clone(), Arc::downgrade(ticket)));
        let party = state.by_name.entry(ticket.name.clone()).or_insert_with(|| {
            let now = Instant::now();
            Party {
                serials: BTreeSet::new(),
                scout: None,
                scouting_since: now,
                holder: (None, now),
            }
        });
        party.serials.insert(ticket.id.serial);
    }

    /// Returns the name, if the ticket was waiting. [`replace_scout`](Self::replace_scout) is due.
    pub(super) fn remove(&self, serial: u64) -> Option<Name> {
        lock(&self.state).remove(serial)
    }

    /// Passes on news of one of our tickets. Returns the name if it thereby stops waiting.
    pub(super) fn hear(&self, serial: u64, notice: Notice) -> Option<Name> {
        let id = TicketId { client: self.client, serial };
        let waited_for = self.remove(serial);
        match notice {
            Notice::Granted(_) => self.handovers.holds(serial),
            Notice::Evicted => drop(self.handovers.remove(serial)),
        }
        match notice {
            Notice::Granted(_) if waited_for.is_none() => {}
            Notice::Granted(token) => self.events.send(Event::Granted(id, token)),
            Notice::Evicted => self.events.send(Event::Gone(id)),
        }
        waited_for
    }

    /// Takes a message that only another client can have sent.
    #[cfg(all(feature = "local", unix))]
    pub(super) fn receive(&self, message: &str, wakeups: Wakeups) {
        let notices = super::notice::message::read(message);
        let moved: Vec<Name> =
            notices.filter_map(|(serial, news)| self.hear(serial, news)).collect();
        moved.iter().for_each(|name| self.replace_scout(name, || wakeups));
    }

    /// Takes a message that may be forged. What comes without proof only makes the ticket ask.
    #[cfg(feature = "postgres")]
    pub(super) fn receive_from_anybody(&self, message: &str) {
        for (serial, secret) in super::notice::message::proofs(message) {
            let token = self.handovers.proven(serial, secret);
            if let Some(name) = token.and_then(|token| self.hear(serial, Notice::Granted(token))) {
                self.replace_scout(&name, || Wakeups::All);
            }
        }
        for (serial, notice) in super::notice::message::read(message) {
            if notice == Notice::Evicted || lock(&self.state).by_serial.contains_key(&serial) {
                self.events.send(Event::Check(TicketId { client: self.client, serial }));
            }
        }
    }

    /// Has every waiter poll, since notices may have been lost.
    #[cfg(feature = "postgres")]
    pub(super) fn missed(&self) {
        self.events.send(Event::Missed);
    }

    /// Has the name's first waiter poll now, unless it is the scout already.
    pub(super) fn replace_scout(&self, name: &Name, wakeups: impl FnOnce() -> Wakeups) {
        let mut state = lock(&self.state);
        let Some(first) = state.first(name) else { return };
        let is_new = state.by_name.get_mut(name).is_some_and(|party| party.appoint(first));
        drop(state);
        if is_new && wakeups() != Wakeups::All {
            self.events.send(Event::Check(TicketId { client: self.client, serial: first }));
        }
    }

    /// How long a ticket that waits behind `front` may go without asking.
    pub(super) fn recheck(&self, ticket: &Ticket, front: &Front, wakeups: Wakeups) -> Duration {
        let first_expiry = front.ahead_of(ticket.id).iter().map(|ahead| ahead.left).min();
        let fallback = lease::recheck(ticket.lease, first_expiry);
        let mut state = lock(&self.state);
        let is_scout = state.first(&ticket.name) == Some(ticket.id.serial);
        let Some(party) = state.by_name.get_mut(&ticket.name).filter(|_| is_scout) else {
            return fallback;
        };
        party.appoint(ticket.id.serial);
        fallback.min(match wakeups {
            Wakeups::All => fallback,
            Wakeups::NotDeaths => SLOWEST,
            Wakeups::None => party.pace(ticket.id, front),
        })
    }

    /// Drops the tickets that the driver has forgotten.
    pub(super) fn prune(&self) {
        self.handovers.prune();
        let mut state = lock(&self.state);
        let forgotten =
            state.by_serial.iter().filter(|(_, (_, ticket))| ticket.strong_count() == 0);
        for serial in forgotten.map(|(serial, _)| *serial).collect::<Vec<_>>() {
            state.remove(serial);
        }
    }
}

impl State {
    fn remove(&mut self, serial: u64) -> Option<Name> {
        let (name, _) = self.by_serial.remove(&serial)?;
        let party = self.by_name.get_mut(&name)?;
        party.serials.remove(&serial);
        if party.serials.is_empty() {
            self.by_name.remove(&name);
        }
        Some(name)
    }

    fn first(&mut self, name: &Name) -> Option<u64> {
        loop {
            let first = *self.by_name.get(name)?.serials.first()?;
            if self.by_serial.get(&first)?.1.strong_count() > 0 {
                return Some(first);
            }
            self.remove(first);
        }
    }
}

impl Party {
    /// Answers whether that changes the scout.
    fn appoint(&mut self, serial: u64) -> bool {
        let is_new = self.scout.replace(serial) != Some(serial);
        if is_new {
            self.scouting_since = Instant::now();
        }
        is_new
    }

    /// A fraction of how long the holder has held, once for each turn that must come before ours.
    /// Polling then adds a like share to a short hold and to a long one.
    fn pace(&mut self, scout: TicketId, front: &Front) -> Duration {
        let holder = front.holders().last().map(|holder| holder.token);
        if self.holder.0 != holder {
            self.holder = (holder, Instant::now());
        }
        let turn = (self.holder.1.elapsed() / 8).clamp(FASTEST, SLOWEST_AT_HEAD);
        let waiting_ahead = front.ahead_of(scout).len().saturating_sub(front.holders().len());
        let pause = turn.saturating_mul(u32::try_from(waiting_ahead + 1).unwrap_or(u32::MAX));
        // Out of sight of the head, only the wait so far hints at the wait to come.
        let unseen =
            if front.contains(scout) { FASTEST } else { self.scouting_since.elapsed() / 8 };
        pause.max(unseen).min(SLOWEST)
    }
}
