//! Who asked when, and who was known to be queued by then. It learns that from the messages on
//! each client's link, and nothing from the driver or the store.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::sync::lock;
use crate::base::ticket::{Kind, Ticket, TicketId};

#[derive(Default)]
pub(super) struct Arrivals(Mutex<State>);

#[derive(Default)]
struct State {
    /// Orders events, of which many share an instant.
    step: u64,
    /// By the step at which they began, which is also their tickets' label.
    asks: BTreeMap<u64, Ask>,
    fault: Option<String>,
}

/// What a caller asks for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    pub client: usize,
    pub name: &'static str,
    pub kind: Kind,
    pub permits: usize,
    pub waits: bool,
    /// It has `max_waiters(1)`.
    pub only_waiter: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Ask {
    pub wanted: Wanted,
    /// The first of its tickets.
    ticket: Option<TicketId>,
    /// The store has granted one of its tickets, whoever knows of it.
    was_granted: bool,
    /// The step at which the store's answer to its join came back.
    queued: Option<u64>,
    /// Nine tenths of a lease from when its last acknowledged join or renewal was sent.
    lapses: Instant,
}

/// An acquire under way. Dropping it takes the ask back.
pub(super) struct Asking<'a> {
    arrivals: &'a Arrivals,
    step: u64,
    pub found_others_waiting: bool,
    /// Another acquire of the name was under way on the same client.
    pub found_own_client: bool,
}

impl Arrivals {
    pub(super) fn ask(&self, wanted: Wanted) -> Asking<'_> {
        let mut state = lock(&self.0);
        state.step += 1;
        let (step, lapses) = (state.step, Instant::now());
        let mut others = state.asks.values().filter(|ask| ask.wanted.name == wanted.name);
        let found_others_waiting = others.clone().any(|ask| ask.queued.is_some());
        let found_own_client = others.any(|ask| ask.wanted.client == wanted.client);
        let ask = Ask { wanted, ticket: None, was_granted: false, queued: None, lapses };
        state.asks.insert(step, ask);
        Asking { arrivals: self, step, found_others_waiting, found_own_client }
    }

    /// `ticket` is the first of so many adjacent joins.
    pub(super) fn join_sent(&self, ticket: &Ticket, count: usize) {
        let (state, step) = (&mut *lock(&self.0), step_of(ticket));
        let Some(ask) = state.asks.get(&step).cloned() else { return };
        let Wanted { client, name, permits, only_waiter, .. } = ask.wanted;
        let is_waiting = |other: &Ask| {
            (other.wanted.client, other.wanted.name) == (client, name)
                && (other.wanted.waits && other.is_live() && !other.was_granted)
        };
        if count < permits {
            state.fault = Some(format!("{ask:?} sent only {count} of its permits together"));
        }
        if only_waiter
            && ask.ticket.is_none()
            && state.asks.range(..step).any(|it| is_waiting(it.1))
        {
            state.fault = Some(format!("{ask:?} joined, though another of its client's waits"));
        }
        if ask.ticket != Some(ticket.id) {
            if ask.is_live() {
                state.fault = Some(format!("{ask:?} gave up its place before it lapsed"));
            }
            let lapses = Instant::now() + trust(ticket.lease);
            state.asks.insert(step, Ask { ticket: Some(ticket.id), queued: None, lapses, ..ask });
        }
    }

    pub(super) fn granted(&self, ticket: TicketId) {
        for ask in lock(&self.0).asks.values_mut() {
            ask.was_granted |= ask.ticket == Some(ticket);
        }
    }

    pub(super) fn join_answered(&self, ticket: &Ticket) {
        self.update(ticket, |ask, step| ask.queued = ask.queued.or(Some(step)));
    }

    pub(super) fn renewed(&self, ticket: &Ticket, sent: Instant) {
        self.update(ticket, |ask, _| ask.lapses = ask.lapses.max(sent + trust(ticket.lease)));
    }

    pub(super) fn fault(&self) -> Option<String> {
        lock(&self.0).fault.clone()
    }

    fn update(&self, ticket: &Ticket, change: impl FnOnce(&mut Ask, u64)) {
        let state = &mut *lock(&self.0);
        state.step += 1;
        let ask = state.asks.get_mut(&step_of(ticket));
        if let Some(ask) = ask.filter(|ask| ask.ticket == Some(ticket.id) && ask.is_live()) {
            change(ask, state.step);
        }
    }
}

impl Ask {
    fn is_live(&self) -> bool {
        Instant::now() < self.lapses
    }
}

impl Asking<'_> {
    pub(super) fn label(&self) -> String {
        self.step.to_string()
    }

    pub(super) fn has_sent_a_join(&self) -> bool {
        lock(&self.arrivals.0).asks[&self.step].ticket.is_some()
    }

    /// Those that were queued before this one asked, and have neither been granted nor lapsed.
    pub(super) fn still_ahead(&self) -> Vec<Ask> {
        let asks = &lock(&self.arrivals.0).asks;
        let ahead = asks.values().filter(|ask| {
            let was_queued = ask.queued.is_some_and(|queued| queued < self.step);
            was_queued && ask.is_live() && ask.wanted.name == asks[&self.step].wanted.name
        });
        ahead.cloned().collect()
    }
}

impl Drop for Asking<'_> {
    fn drop(&mut self) {
        lock(&self.arrivals.0).asks.remove(&self.step);
    }
}

fn step_of(ticket: &Ticket) -> u64 {
    ticket.label.as_deref().and_then(|label| label.parse().ok()).unwrap_or_default()
}

pub(super) fn trust(lease: Duration) -> Duration {
    lease - lease / 10
}
