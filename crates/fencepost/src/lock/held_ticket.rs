//! A ticket on the caller's side, and the count of the guards that share it.

use std::sync::{Arc, Mutex};

use crate::base::request::LockRequest;
use crate::base::sync::lock;
use crate::base::ticket::{Detached, Kind};
use crate::client::Client;
use crate::driver::{Receipt, TicketWatch};

/// One request's tickets. They leave when the last [`TicketRef`] is given up.
pub(super) struct HeldTicket {
    client: Client,
    watch: Arc<TicketWatch>,
    refs: Mutex<Refs>,
}

struct Refs {
    /// As the store has it, or will once the downgrade arrives.
    kind: Kind,
    all: usize,
    exclusive: usize,
    /// It is being detached, so no further guard may share it.
    sole: bool,
}

/// One use of a ticket: by a pending acquire, and then by its guard.
pub(super) struct TicketRef {
    held: Arc<HeldTicket>,
    /// `None` once it has been given up.
    kind: Option<Kind>,
}

/// Why a ticket cannot be shared.
pub(super) enum Unshareable {
    /// Its last reference has been given up.
    Released,
    /// It is held as this kind, which does not cover the one asked for.
    HeldAs(Kind),
    /// It has only so many permits.
    TooFew(u32),
}

impl HeldTicket {
    /// Another reference to a ticket that is held.
    pub(super) fn share(
        self: &Arc<Self>,
        kind: Kind,
        permits: u32,
    ) -> Result<TicketRef, Unshareable> {
        let mut refs = lock(&self.refs);
        if refs.all == 0 || refs.sole {
            return Err(Unshareable::Released);
        }
        let is_lock = |kind| !matches!(kind, Kind::Permit(_));
        if refs.kind != kind && !(refs.kind.is_exclusive() && is_lock(kind)) {
            return Err(Unshareable::HeldAs(refs.kind));
        }
        if permits > self.watch.request.permits {
            return Err(Unshareable::TooFew(self.watch.request.permits));
        }
        refs.all += 1;
        refs.exclusive += usize::from(kind.is_exclusive());
        Ok(TicketRef { held: self.clone(), kind: Some(kind) })
    }
}

impl TicketRef {
    /// Starts a new ticket, or takes over a `detached` one.
    pub(super) fn join(client: &Client, request: LockRequest, detached: Option<Detached>) -> Self {
        let kind = request.kind;
        let refs = Refs { kind, all: 1, exclusive: usize::from(kind.is_exclusive()), sole: false };
        let watch = client.driver().join(request, detached);
        let held = HeldTicket { client: client.clone(), watch, refs: Mutex::new(refs) };
        Self { held: Arc::new(held), kind: Some(kind) }
    }

    pub(super) fn held(&self) -> &Arc<HeldTicket> {
        &self.held
    }

    pub(super) fn client(&self) -> &Client {
        &self.held.client
    }

    pub(super) fn watch(&self) -> &Arc<TicketWatch> {
        &self.held.watch
    }

    pub(super) fn kind(&self) -> Option<Kind> {
        self.kind
    }

    /// If this is the only reference, keeps it so, and gives the kind that the store has.
    pub(super) fn make_sole(&self) -> Option<Kind> {
        let mut refs = lock(&self.held.refs);
        refs.sole = refs.all == 1;
        refs.sole.then_some(refs.kind)
    }

    /// Lets go of a ticket that has been detached, without releasing it.
    pub(super) fn forget(&mut self) {
        self.kind = None;
        self.held.client.driver().forget(&self.held.watch);
    }

    /// Gives the reference up. The receipt is for the leave or downgrade that this calls for, if any.
    pub(super) fn give_up(&mut self) -> Option<Receipt> {
        let kind = self.kind.take()?;
        let HeldTicket { client, watch, refs } = &*self.held;
        let mut refs = lock(refs);
        refs.all -= 1;
        refs.exclusive -= usize::from(kind.is_exclusive());
        if refs.all == 0 {
            drop(refs);
            Some(client.driver().leave(watch))
        } else if refs.exclusive == 0 && refs.kind == Kind::Write {
            refs.kind = Kind::Read;
            drop(refs);
            Some(client.driver().downgrade(watch))
        } else {
            None
        }
    }
}

impl Drop for TicketRef {
    fn drop(&mut self) {
        self.give_up();
    }
}
