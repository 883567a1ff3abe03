//! Deletes the tickets of clients that have gone.
//!
//! Expired tickets are found without locks and deleted by key, so live ones are never locked.

use super::backend::Backend;
use super::dialect::{Durability, joined};
use super::lazy::LazyConnection;
use super::snapshot::TicketRow;
use super::statements::{SWEEP_STEP, Statements};
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::ticket::TicketId;

/// Deletes the expired tickets of these names, however many.
pub(super) async fn names(
    backend: &dyn Backend,
    connection: &LazyConnection,
    names: &[&Name],
) -> Result<()> {
    dead_clients(backend, connection).await?;
    loop {
        let rows = connection.read(&Statements::new(backend).expired(names)).await?;
        let ids = rows.iter().map(|row| TicketRow::id(row, 2)).collect::<Result<Vec<_>>>()?;
        expired(connection, &ids).await?;
        if ids.len() < SWEEP_STEP {
            return Ok(());
        }
    }
}

/// Deletes those of the tickets that are still expired.
pub(super) async fn expired(connection: &LazyConnection, ids: &[TicketId]) -> Result<()> {
    if !ids.is_empty() {
        let delete = Statements::new(connection.connector()).remove_expired(ids);
        connection.write(Durability::WhileClientsRun, &delete).await?;
    }
    Ok(())
}

/// The proof of a death is removed only after the tickets, which would otherwise need a lease.
pub(super) async fn dead_clients(backend: &dyn Backend, connection: &LazyConnection) -> Result<()> {
    for dead in backend.dead_clients().chunks(SWEEP_STEP) {
        let clients = joined(dead.iter().map(|client| client.cast_signed()), ",");
        let delete = format!("DELETE FROM fencepost_tickets WHERE client IN ({clients});");
        connection.write(Durability::Always, &delete).await?;
        dead.iter().for_each(|client| backend.forget(*client));
    }
    Ok(())
}
