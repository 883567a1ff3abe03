//! Tickets that no client renews: making one, extending it and releasing it.

use std::sync::Arc;
use std::time::Duration;

use super::task::Command;
use super::watch::{Ending, TicketWatch};
use super::{Driver, Receipt};
use crate::base::error::{Error, Result};
use crate::base::request::LockRequest;
use crate::base::ticket::{Detached, Ticket};

impl Driver {
    pub(crate) fn check_detachable(&self) -> Result<()> {
        match self.shared.store.session() {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "a lock on {} cannot be detached, since it ends with its client's session: hold \
                 it in one process, or use another store",
                self.store_kind()
            ))),
        }
    }

    /// Ends the watch, and moves its ticket to `to`. Until [`forget`](Self::forget), leaving the
    /// watch still releases it.
    pub(crate) async fn detach(&self, watch: &Arc<TicketWatch>, to: Ticket) -> Result<Detached> {
        let id = to.id;
        self.command(|ack| Command::Detach(watch.clone(), Box::new(to), ack)).wait().await?;
        Ok(Detached { id, tokens: watch.detached_tokens() })
    }

    pub(crate) fn forget(&self, watch: &Arc<TicketWatch>) {
        self.send(Command::Forget(watch.clone()));
    }

    pub(crate) async fn extend(
        &self,
        request: &LockRequest,
        detached: &Detached,
        lease: Duration,
    ) -> Result<()> {
        let tickets = request.ticket(detached.id, lease).run_of(detached.tokens.len());
        let batch = super::state::moves(detached.id, &detached.tokens, tickets).collect();
        match self.apply_detached(&request.name, batch).await? {
            true => Ok(()),
            false => Err(Error::lost(&request.name, Ending::Removed.cause())),
        }
    }

    pub(crate) fn release_detached(&self, request: &LockRequest, detached: &Detached) -> Receipt {
        let ticket = Box::new(request.ticket(detached.id, self.shared.lease));
        self.command(|ack| Command::LeaveDetached(ticket, detached.tokens.len(), ack))
    }
}
