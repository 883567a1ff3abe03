//! A ticket on the caller's side, and the count of the guards that share it.

use std::sync::{Arc, Mutex};

use crate::base::sync::lock;
use crate::base::ticket::Kind;
use crate::client::Client;
use crate::driver::{Order, Receipt, Slot};

/// One ticket. It leaves when its last [`Share`] is given up.
pub(crate) struct Hold {
    client: Client,
    slot: Arc<Slot>,
    shares: Mutex<Shares>,
}

struct Shares {
    /// As the store has it, or will once the downgrade arrives.
    kind: Kind,
    all: usize,
    exclusive: usize,
}

/// One use of a ticket: by a pending acquire, and then by its guard.
pub(crate) struct Share {
    hold: Arc<Hold>,
    /// `None` once it has been given up.
    kind: Option<Kind>,
}

/// Why a ticket cannot be shared.
pub(crate) enum Unshareable {
    /// Its last share has been given up.
    Released,
    /// It is held as this kind, which does not cover the one asked for.
    HeldAs(Kind),
}

impl Hold {
    /// Another share of a ticket that is held.
    pub(crate) fn share(self: &Arc<Self>, kind: Kind) -> Result<Share, Unshareable> {
        let mut shares = lock(&self.shares);
        if shares.all == 0 {
            return Err(Unshareable::Released);
        }
        let is_lock = |kind| !matches!(kind, Kind::Permit(_));
        if shares.kind != kind && !(shares.kind.is_exclusive() && is_lock(kind)) {
            return Err(Unshareable::HeldAs(shares.kind));
        }
        shares.all += 1;
        shares.exclusive += usize::from(kind.is_exclusive());
        Ok(Share { hold: self.clone(), kind: Some(kind) })
    }
}

impl Share {
    /// Starts a new ticket.
    pub(crate) fn join(client: &Client, order: Order) -> Self {
        let kind = order.kind;
        let shares = Shares { kind, all: 1, exclusive: usize::from(kind.is_exclusive()) };
        let slot = client.driver().join(order);
        let hold = Hold { client: client.clone(), slot, shares: Mutex::new(shares) };
        Self { hold: Arc::new(hold), kind: Some(kind) }
    }

    pub(crate) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    pub(crate) fn slot(&self) -> &Arc<Slot> {
        &self.hold.slot
    }

    pub(crate) fn kind(&self) -> Option<Kind> {
        self.kind
    }

    /// Gives the share up. The receipt is for the leave or downgrade that this calls for, if any.
    pub(crate) fn give_up(&mut self) -> Option<Receipt> {
        let kind = self.kind.take()?;
        let Hold { client, slot, shares } = &*self.hold;
        let mut shares = lock(shares);
        shares.all -= 1;
        shares.exclusive -= usize::from(kind.is_exclusive());
        if shares.all == 0 {
            drop(shares);
            Some(client.driver().leave(slot))
        } else if shares.exclusive == 0 && shares.kind == Kind::Write {
            shares.kind = Kind::Read;
            drop(shares);
            Some(client.driver().downgrade(slot))
        } else {
            None
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.give_up();
    }
}
