//! What a caller can see of its ticket, without asking the driver.
//!
//! The clock is always read under the watch's lock. So once anyone has seen a guard's deadline
//! pass, no renewal can be accepted for it: a lost guard stays lost.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;

use super::shared::Shared;
use crate::base::clock::Moment;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::sync::lock;
use crate::base::telemetry;
use crate::base::ticket::{Kind, TicketId};
use crate::base::token::Token;

pub(crate) struct TicketWatch {
    pub request: LockRequest,
    shared: Arc<Shared>,
    /// Its entry in the driver's table. Only the driver's task uses this.
    key: AtomicU64,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// How the last request or renewal went, once the store has been asked.
    contact: Option<Result<()>>,
    grant: Option<Grant>,
    ending: Option<Ending>,
    /// Its id, if the store has said that it is gone, perhaps just after its holder let go.
    removed: Option<TicketId>,
    detached_tokens: Box<[Token]>,
}

struct Grant {
    token: Token,
    at: Moment,
    valid_until: Moment,
    /// Set by `expire_after`.
    ends_at: Moment,
    downgraded: bool,
}

/// Why a watch is finished. The first reason stands.
#[derive(Clone, Debug)]
pub(crate) enum Ending {
    /// The holder or waiter let go.
    Released,
    /// It would have had to wait, and was told not to.
    Busy,
    /// As many of the client's requests wait as `max_waiters` allows.
    QueueFull,
    Failed(Error),
    Detached,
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
            Self::Busy | Self::QueueFull | Self::Failed(_) => "it was never granted",
            Self::Detached => "its guard was detached",
            Self::Lapsed => "its lease could not be renewed in time",
            Self::Removed => "the store no longer has it (it was broken, evicted or expired)",
            Self::Expired => "the time given to expire_after has passed",
            Self::Fenced => "the database has seen a later holder's token",
            Self::Closed => "its client was closed, or its runtime has shut down",
        }
    }
}

impl TicketWatch {
    pub(super) fn new(request: LockRequest, shared: Arc<Shared>) -> Self {
        let (key, state, changed) = Default::default();
        Self { request, shared, key, state, changed }
    }

    pub(crate) fn name(&self) -> &Name {
        &self.request.name
    }

    /// The name without its namespace.
    pub(crate) fn given_name(&self) -> &str {
        self.shared.namespace.strip(self.name())
    }

    pub(crate) fn runtime(&self) -> &tokio::runtime::Handle {
        &self.shared.runtime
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
    pub(crate) async fn contact(&self) -> Result<()> {
        self.wait_for(|| lock(&self.state).contact.clone()).await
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
        let watching = async {
            loop {
                let changed = pin!(self.changed.notified());
                match self.remaining(exclusive) {
                    // The timer is the caller's own, since the driver's runtime may be stalled.
                    Ok(left) => drop(tokio::time::timeout(left, changed).await),
                    Err(ending) => return ending,
                }
            }
        };
        self.shared.with_timers(watching).await
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        self.current().0.ending.clone()
    }

    pub(crate) fn error(&self, ending: Ending) -> Error {
        let (LockRequest { name, max_waiters, .. }, state) = (&self.request, lock(&self.state));
        let lost = Error::lost(name, ending.cause());
        let error = match (ending, &state.contact) {
            (Ending::Failed(error), _) => error,
            (Ending::QueueFull, _) => Error::new(
                ErrorKind::Busy,
                format!("lock {name} is busy: {max_waiters} of this client's callers wait already"),
            ),
            (Ending::Closed, _) if state.grant.is_none() => Error::closed(),
            (Ending::Fenced, _) => lost.fenced(),
            (Ending::Lapsed, Some(Err(error))) => {
                lost.noting(format_args!("at the last attempt, {error}")).caused_by(error.clone())
            }
            _ => lost,
        };
        error.about(self.given_name())
    }

    /// The answer to a downgrade or detach that this ending has overtaken.
    pub(super) fn cut_short(&self, ending: Ending) -> Result<()> {
        match ending {
            // The last reader has let go too, which gives up more than was asked.
            Ending::Released => Ok(()),
            ending => Err(self.error(ending)),
        }
    }

    pub(super) fn removed_id(&self) -> Option<TicketId> {
        lock(&self.state).removed
    }

    pub(super) fn set_removed(&self, id: TicketId) {
        let mut state = lock(&self.state);
        state.removed = Some(id);
        let has_let_go = matches!(state.ending, Some(Ending::Released | Ending::Detached));
        drop(state);
        if has_let_go {
            report_loss(&self.shared, self.name(), self.request.kind, &Ending::Removed, None);
        }
    }

    pub(super) fn key(&self) -> u64 {
        self.key.load(Ordering::Relaxed)
    }

    pub(super) fn set_key(&self, key: u64) {
        self.key.store(key, Ordering::Relaxed);
    }

    pub(super) fn set_contact(&self, contact: Option<Result<()>>) {
        lock(&self.state).contact = contact;
        self.changed.notify_waiters();
    }

    /// Keeps what a holder's renewal met, to explain a loss.
    pub(super) fn renewal_failed(&self, error: Error) {
        if matches!(*lock(&self.state), State { grant: Some(_), ending: None, .. }) {
            self.set_contact(Some(Err(error)));
        }
    }

    pub(super) fn detach(&self, tokens: Vec<Token>) -> Result<()> {
        self.end(Ending::Detached);
        lock(&self.state).detached_tokens = tokens.into();
        match self.ending() {
            Some(Ending::Detached) | None => Ok(()),
            Some(earlier) => Err(self.error(earlier)),
        }
    }

    pub(super) fn detached_tokens(&self) -> Box<[Token]> {
        lock(&self.state).detached_tokens.clone()
    }

    pub(super) fn grant(&self, token: Token, valid_until: Moment, ends_at: Moment) {
        let (mut state, at) = self.current();
        if state.ending.is_none() {
            state.grant = Some(Grant { token, at, valid_until, ends_at, downgraded: false });
            state.contact = Some(Ok(()));
        }
        drop(state);
        self.changed.notify_waiters();
    }

    /// Moves the deadline, unless it has passed. Answers whether the watch is still live.
    pub(super) fn extend(&self, valid_until: Moment) -> bool {
        let (mut state, _) = self.current();
        let live = state.ending.is_none();
        if let Some(grant) = state.grant.as_mut().filter(|_| live) {
            grant.valid_until = valid_until;
            drop(state);
            self.set_contact(Some(Ok(())));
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
        telemetry::held(self.store_kind(), self.request.kind, held);
        if let Ending::Released | Ending::Detached | Ending::Closed = ending {
            return tracing::debug!(name = %self.name(), ?held, "released");
        }
        let met = lock(&self.state).contact.clone().and_then(Result::err);
        report_loss(&self.shared, self.name(), self.request.kind, ending, met);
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

/// Counts and logs an ending, if it is a loss. `met` is why its last renewal failed.
pub(super) fn report_loss(
    shared: &Shared,
    name: &Name,
    kind: Kind,
    ending: &Ending,
    met: Option<Error>,
) {
    let reason = match ending {
        Ending::Lapsed => "lapsed",
        Ending::Removed => "removed",
        Ending::Expired => "expired",
        Ending::Fenced => "fenced",
        _ => return,
    };
    telemetry::lost(shared.store.kind(), kind, reason);
    tracing::warn!(%name, reason, error = met.map(tracing::field::display), "lock lost");
}
