//! Nodes whose create was given up.
//!
//! A session's requests are taken in order, and the leader refuses most that a server forwards
//! after the session has moved on. But a request can outlast its connection in a follower that is
//! cut off, and reach the leader when the link heals. Its node is then a spare: it gives its ticket
//! no right, and would block the lock for as long as the session lives.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::failure::Explain;
use super::layout;
use super::session::Session;
use crate::base::error::Result;
use crate::base::ticket::Ticket;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The pause doubles each time. That covers four minutes, long after a leader drops a follower.
const LOOKS: u32 = 10;

/// The paths of each ticket's nodes, oldest first. One that has none may get one late.
pub(super) async fn locate(
    session: &Arc<Session>,
    tickets: &[Arc<Ticket>],
    directory: &str,
) -> Result<Vec<Vec<String>>> {
    let (pulse, children) = tokio::join!(session.pulse(), session.zk.list_children(directory));
    pulse?;
    let mut children = children.if_there("list", directory)?.unwrap_or_default();
    children.sort_unstable();
    let paths_of = |ticket: &Arc<Ticket>| {
        let own = children.iter().filter(|child| layout::belongs_to(child, ticket.id));
        let paths: Vec<_> = own.map(|child| format!("{directory}/{child}")).collect();
        if paths.is_empty()
            && !ticket.id.is_revoked()
            && session.own().late.insert(ticket.id, ticket.clone()).is_none()
        {
            session.spawn(await_spares(session.clone(), ticket.clone()));
        }
        paths
    };
    Ok(tickets.iter().map(paths_of).collect())
}

/// Takes up the search that an earlier connection had begun.
pub(super) fn resume(session: &Arc<Session>) {
    for ticket in session.own().late.values() {
        session.spawn(await_spares(session.clone(), ticket.clone()));
    }
}

async fn await_spares(session: Arc<Session>, ticket: Arc<Ticket>) {
    for look in 0..LOOKS {
        sleep(FIRST_PAUSE * 2_u32.pow(look)).await;
        while !remove_spares(&session, &ticket).await.unwrap_or_else(|error| !error.is_outage()) {
            sleep(FIRST_PAUSE).await;
        }
    }
    session.own().late.remove(&ticket.id);
}

/// Gives `false` while it is not known which node is the ticket's own.
async fn remove_spares(session: &Session, ticket: &Ticket) -> Result<bool> {
    let directory = layout::directory(&ticket.name);
    let children = session.zk.list_children(&directory).await.if_there("list", &directory)?;
    for child in children.iter().flatten().filter(|child| layout::belongs_to(child, ticket.id)) {
        let path = format!("{directory}/{child}");
        let deletion = {
            let own = session.own();
            match own.node(ticket.id) {
                Some(node) if layout::has_number(child, node.number) => continue,
                None if own.is_unsure(ticket.id) => return Ok(false),
                _ => session.zk.delete(&path, None),
            }
        };
        deletion.await.if_there("delete", &path)?;
        tracing::debug!(name = %ticket.name, "removed a node that was created late");
    }
    Ok(true)
}
