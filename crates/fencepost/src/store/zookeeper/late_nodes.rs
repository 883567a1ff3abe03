//! Removes a node that was created after its ticket had been searched for and not found.
//!
//! A request can outlast its connection in a follower that is cut off, and reach the leader when
//! the link heals. Its node would then block the lock for as long as the session lives.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::failure::Explain;
use super::layout;
use super::session::Session;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::ticket::Ticket;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The pause doubles each time. That covers four minutes, long after a leader drops a follower.
const LOOKS: u32 = 10;

pub(super) async fn remove(session: Arc<Session>, ticket: Ticket) {
    for look in 0..LOOKS {
        sleep(FIRST_PAUSE * 2_u32.pow(look)).await;
        while !look_once(&session, &ticket).await.unwrap_or_else(|error| !error.is_outage()) {
            sleep(FIRST_PAUSE).await;
        }
    }
}

/// Gives `false` while the ticket is in use, since it may then hold by either of its nodes.
async fn look_once(session: &Session, ticket: &Ticket) -> Result<bool> {
    let is_in_use = || lock(&session.roster).place(ticket.id).is_some();
    if is_in_use() {
        return Ok(false);
    }
    let directory = layout::directory(&ticket.name);
    let children = session.zk.list_children(&directory).await.if_there("list", &directory)?;
    for child in children.iter().flatten().filter(|child| layout::belongs_to(child, ticket.id)) {
        if is_in_use() {
            return Ok(false);
        }
        let path = format!("{directory}/{child}");
        session.zk.delete(&path, None).await.if_there("delete", &path)?;
        tracing::debug!(name = %ticket.name, "removed a node that was created late");
    }
    Ok(true)
}
