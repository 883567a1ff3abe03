//! Deletes the tickets of clients that have gone.

use super::dialect::{Lasting, joined};
use super::lazy::Line;
use super::statements::Statements;
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::ticket::TicketId;

/// Tickets deleted in one transaction.
const STEP: usize = 1000;

/// Deletes the expired tickets of these names, however many.
pub(super) async fn names(line: &Line, names: &[&Name]) -> Result<()> {
    dead_clients(line).await?;
    let names = names.iter().map(|name| line.backend().bytes(name.as_str().as_bytes()));
    let filter = format!("name IN ({}) AND", joined(names, ","));
    while expired(line, &filter).await? {}
    Ok(())
}

/// Deletes some expired tickets of any name, and answers whether there may be more.
pub(super) async fn anywhere(line: &Line) -> Result<bool> {
    dead_clients(line).await?;
    expired(line, "").await
}

/// Finds them without locks and deletes them by key, so that live tickets are never locked.
async fn expired(line: &Line, filter: &str) -> Result<bool> {
    let backend = line.backend();
    let query = format!(
        "SELECT client, serial FROM fencepost_tickets WHERE {filter} expires <= {} LIMIT {STEP};",
        backend.now()
    );
    let mut ids = Vec::new();
    for row in line.read(&query).await? {
        let (client, serial) = (row.int(0)?.cast_unsigned(), row.int(1)?.cast_unsigned());
        ids.push(TicketId { client, serial });
    }
    if !ids.is_empty() {
        let delete = Statements::new(backend).remove_expired(&ids);
        line.run(backend.write(Lasting::WhileClientsRun, &delete)).await?;
    }
    Ok(ids.len() == STEP)
}

/// The proof of a death is removed only after the tickets, which would otherwise need a lease.
async fn dead_clients(line: &Line) -> Result<()> {
    let backend = line.backend();
    for dead in backend.dead_clients().chunks(STEP) {
        let clients = joined(dead.iter().map(|client| client.cast_signed()), ",");
        let delete = format!("DELETE FROM fencepost_tickets WHERE client IN ({clients});");
        line.run(backend.write(Lasting::Always, &delete)).await?;
        dead.iter().for_each(|client| backend.forget(*client));
    }
    Ok(())
}
