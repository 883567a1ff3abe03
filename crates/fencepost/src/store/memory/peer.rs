//! A client, as the `memory:` store knows it.

use tokio::sync::watch;

use crate::store::{Event, Events, Identity};

pub(super) struct Peer {
    pub identity: Identity,
    events: Events,
    paused: watch::Sender<bool>,
}

impl Peer {
    pub(super) fn new(identity: Identity, events: Events) -> Self {
        Self { identity, events, paused: watch::Sender::new(false) }
    }

    pub(super) fn tell(&self, event: Event) {
        if !self.is_paused() {
            self.events.send(event);
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        *self.paused.borrow()
    }

    /// Answers whether it was running.
    pub(super) fn pause(&self) -> bool {
        !self.paused.send_replace(true)
    }

    /// Has the client ask after all of its tickets, since it has missed the news.
    pub(super) fn resume(&self) {
        self.paused.send_replace(false);
        self.tell(Event::Reconnected);
    }

    pub(super) async fn until_resumed(&self) {
        if self.is_paused() {
            // It fails only without a sender, and we have one.
            let _ = self.paused.subscribe().wait_for(|paused| !paused).await;
        }
    }
}
