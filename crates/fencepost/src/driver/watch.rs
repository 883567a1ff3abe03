//! What a caller can see of its ticket, without asking the driver.
//!
//! The clock is always read under the slot's lock. So once anyone has seen a guard's deadline
//! pass, no renewal can be accepted for it: a lost guard stays lost.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;

use super::{Shared, Work};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::telemetry;
use crate::base::ticket::Ticket;
use crate::base::token::Token;

pub(crate) struct Slot {
    name: Name,
    shared: Arc<Shared>,
    /// The serial of the ticket that serves it now. Only the driver's task uses this.
    serial: AtomicU64,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Whether the store has taken the ticket, or else why the last attempt failed.
    queued: Option<Result<()>>,
    grant: Option<Grant>,
    ending: Option<Ending>,
    /// The ticket, if the store has said that it is gone, perhaps just after its holder let go.
    removed: Option<Arc<Ticket>>,
}

struct Grant {
    token: Token,
    at: Moment,
    valid_until: Moment,
    /// Set by `expire_after`.
    ends_at: Moment,
    downgraded: bool,
}

/// Why a slot is finished. The first reason stands.
#[derive(Clone, Debug)]
pub(crate) enum Ending {
    /// The holder or waiter let go.
    Released,
    /// It would have had to wait, and was told not to.
    Busy,
    Failed(Error),
    /// Its lease was not renewed in time.
    Lapsed,
    /// The store no longer has the ticket.
    Removed,
    /// `expire_after` has passed.
    Expired,
    /// A database has refused its token.
    Fenced,
    Closed,
}

impl Ending {
    pub(super) fn cause(&self) -> &'static str {
        match self {
            Self::Released => "its guard was released",
            Self::Busy | Self::Failed(_) => "it was never granted",
            Self::Lapsed => "its lease could not be renewed in time",
            Self::Removed => "the store no longer has it (it was broken, evicted or expired)",
            Self::Expired => "the time given to expire_after has passed",
            Self::Fenced => "the database has seen a later holder's token",
            Self::Closed => "its client was closed, or its runtime has shut down",
        }
    }
}

/// The driver's hold on a slot. However the driver stops, dropping this tells the caller.
pub(super) struct Link {
    pub slot: Arc<Slot>,
    pub _work: Work,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.slot.end(Ending::Closed);
    }
}

impl Slot {
    pub(super) fn new(name: Name, shared: Arc<Shared>) -> Self {
        let serial = AtomicU64::new(0);
        Self { name, shared, serial, state: Mutex::default(), changed: Notify::new() }
    }

    pub(crate) fn name(&self) -> &Name {
        &self.name
    }

    pub(crate) fn store_kind(&self) -> &'static str {
        self.shared.store.kind()
    }

    /// Waits for the grant.
    pub(crate) async fn granted(&self) -> Result<Token, Ending> {
        self.wait_for(|| {
            let (state, _) = self.current();
            match (&state.ending, &state.grant) {
                (Some(ending), _) => Some(Err(ending.clone())),
                (None, grant) => grant.as_ref().map(|grant| Ok(grant.token)),
            }
        })
        .await
    }

    /// Waits until the store has taken the ticket, or an attempt to send it has failed.
    pub(crate) async fn queued(&self) -> Result<()> {
        self.wait_for(|| lock(&self.state).queued.clone()).await
    }

    /// How long the grant stays valid, for a holder that does or does not count on `exclusive` use.
    pub(crate) fn remaining(&self, exclusive: bool) -> Result<Duration, Ending> {
        let (state, now) = self.current();
        match (&state.ending, &state.grant) {
            (Some(ending), _) => Err(ending.clone()),
            (None, Some(grant)) if !(exclusive && grant.downgraded) => {
                Ok(grant.valid_until.min(grant.ends_at).since(now))
            }
            (None, _) => Err(Ending::Released),
        }
    }

    /// Waits until `remaining` fails.
    pub(crate) async fn ended(&self, exclusive: bool) -> Ending {
        loop {
            let changed = pin!(self.changed.notified());
            match self.remaining(exclusive) {
                // The timer is the caller's own, since the driver's runtime may be stalled.
                Ok(left) => drop(tokio::time::timeout(left, changed).await),
                Err(ending) => return ending,
            }
        }
    }

    pub(crate) fn error(&self, ending: Ending) -> Error {
        match ending {
            Ending::Failed(error) => error,
            Ending::Closed if lock(&self.state).grant.is_none() => Error::closed(),
            _ => Error::lost(&self.name, ending.cause()),
        }
    }

    pub(super) fn removed_ticket(&self) -> Option<Arc<Ticket>> {
        lock(&self.state).removed.clone()
    }

    pub(super) fn set_removed(&self, ticket: Arc<Ticket>) {
        lock(&self.state).removed = Some(ticket);
    }

    pub(super) fn serial(&self) -> u64 {
        self.serial.load(Ordering::Relaxed)
    }

    pub(super) fn set_serial(&self, serial: u64) {
        self.serial.store(serial, Ordering::Relaxed);
    }

    pub(super) fn set_queued(&self, queued: Result<()>) {
        lock(&self.state).queued = Some(queued);
        self.changed.notify_waiters();
    }

    pub(super) fn grant(&self, token: Token, valid_until: Moment, ends_at: Moment) {
        let (mut state, at) = self.current();
        if state.ending.is_none() {
            state.grant = Some(Grant { token, at, valid_until, ends_at, downgraded: false });
        }
        drop(state);
        self.changed.notify_waiters();
    }

    /// Moves the deadline, unless it has passed. Answers whether the slot is still live.
    pub(super) fn extend(&self, valid_until: Moment) -> bool {
        let (mut state, _) = self.current();
        let live = state.ending.is_none();
        if let Some(grant) = state.grant.as_mut().filter(|_| live) {
            grant.valid_until = valid_until;
        }
        live
    }

    pub(super) fn downgrade(&self) {
        if let Some(grant) = &mut lock(&self.state).grant {
            grant.downgraded = true;
        }
        self.changed.notify_waiters();
    }

    pub(crate) fn end(&self, ending: Ending) {
        let (mut state, now) = self.current();
        if state.ending.is_some() {
            return;
        }
        let held = state.grant.as_ref().map(|grant| now.since(grant.at));
        state.ending = Some(ending.clone());
        drop(state);
        self.announce(&ending, held);
    }

    /// The state as of now, ended if its deadline has passed.
    fn current(&self) -> (MutexGuard<'_, State>, Moment) {
        let mut state = lock(&self.state);
        let now = self.shared.clock.now();
        let Some(grant) = state.grant.as_ref().filter(|_| state.ending.is_none()) else {
            return (state, now);
        };
        if now < grant.valid_until.min(grant.ends_at) {
            return (state, now);
        }
        let ending =
            if grant.ends_at <= grant.valid_until { Ending::Expired } else { Ending::Lapsed };
        let held = now.since(grant.at);
        state.ending = Some(ending.clone());
        // Wakers and subscribers are other people's code, which must not run under our lock.
        drop(state);
        self.announce(&ending, Some(held));
        (lock(&self.state), now)
    }

    fn announce(&self, ending: &Ending, held: Option<Duration>) {
        self.changed.notify_waiters();
        let Some(held) = held else { return };
        telemetry::held(self.store_kind(), held);
        let reason = match ending {
            Ending::Lapsed => "lapsed",
            Ending::Removed => "removed",
            Ending::Expired => "expired",
            Ending::Fenced => "fenced",
            _ => return tracing::debug!(name = %self.name, ?held, "released"),
        };
        telemetry::lost(self.store_kind(), reason);
        tracing::warn!(name = %self.name, ?held, reason, "lock lost");
    }

    async fn wait_for<T>(&self, look: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            match look() {
                Some(seen) => return seen,
                None => changed.await,
            }
        }
    }
}
