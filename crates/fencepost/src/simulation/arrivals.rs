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
    needless_rejoin: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Ask {
    name: String,
    pub kind: Kind,
    ticket: Option<TicketId>,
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
}

impl Arrivals {
    pub(super) fn ask(&self, name: &str, kind: Kind) -> Asking<'_> {
        let mut state = lock(&self.0);
        state.step += 1;
        let (step, lapses) = (state.step, Instant::now());
        let found_others_waiting =
            state.asks.values().any(|ask| ask.name == name && ask.queued.is_some());
        state
            .asks
            .insert(step, Ask { name: name.into(), kind, ticket: None, queued: None, lapses });
        Asking { arrivals: self, step, found_others_waiting }
    }

    pub(super) fn join_sent(&self, ticket: &Ticket) {
        let state = &mut *lock(&self.0);
        let Some(ask) = state.asks.get_mut(&step_of(ticket)) else { return };
        if ask.ticket != Some(ticket.id) {
            if ask.is_live() {
                state.needless_rejoin = Some(format!("{ask:?} gave up its place before it lapsed"));
            }
            let lapses = Instant::now() + trust(ticket.lease);
            *ask = Ask { ticket: Some(ticket.id), queued: None, lapses, ..ask.clone() };
        }
    }

    pub(super) fn join_answered(&self, ticket: &Ticket) {
        self.update(ticket, |ask, step| ask.queued = ask.queued.or(Some(step)));
    }

    pub(super) fn renewed(&self, ticket: &Ticket, sent: Instant) {
        self.update(ticket, |ask, _| ask.lapses = ask.lapses.max(sent + trust(ticket.lease)));
    }

    pub(super) fn needless_rejoin(&self) -> Option<String> {
        lock(&self.0).needless_rejoin.clone()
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

    /// Those that were queued before this one asked, and have neither been granted nor lapsed.
    pub(super) fn still_ahead(&self) -> Vec<Ask> {
        let asks = &lock(&self.arrivals.0).asks;
        let ahead = asks.values().filter(|ask| {
            let was_queued = ask.queued.is_some_and(|queued| queued < self.step);
            was_queued && ask.is_live() && ask.name == asks[&self.step].name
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

fn trust(lease: Duration) -> Duration {
    lease - lease / 10
}
