//! Reads queues for `status`. It writes nothing, so it works on a replica too.

use std::collections::HashMap;

use super::backend::Backend;
use super::dialect::span;
use super::lazy::LazyConnection;
use super::snapshot::{TicketRow, WINDOW};
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::status::Participant;
use crate::base::ticket::holding;
use crate::store::{Extent, Queue};

/// Rows in one reply. Other calls get the connection between pages.
const PAGE: usize = 10_000;

pub(super) async fn queue(
    backend: &dyn Backend,
    connection: &LazyConnection,
    name: &Name,
    extent: Extent,
) -> Result<Queue> {
    let mut pages =
        Pages::new(backend, format!("name = {}", backend.bytes(name.as_str().as_bytes())));
    let mut rows = if extent == Extent::Holders { WINDOW } else { PAGE };
    while pages.read(connection, rows).await? {
        if extent == Extent::Holders && !queue_of(&pages.seen)?.waiters.is_empty() {
            break;
        }
        rows = PAGE;
    }
    let mut queue = queue_of(&pages.seen)?;
    if extent == Extent::Holders {
        queue.waiters.clear();
    }
    Ok(queue)
}

pub(super) async fn list(
    backend: &dyn Backend,
    connection: &LazyConnection,
    prefix: &str,
) -> Result<Vec<(Name, Queue)>> {
    let mut pages = Pages::new(backend, backend.name_starts_with(prefix));
    while pages.read(connection, PAGE).await? {}
    let queues = pages.seen.chunk_by(|a, b| a.name == b.name).filter_map(|tickets| {
        let name = Name::stored(str::from_utf8(&tickets.first()?.name).ok()?);
        let queue = queue_of(tickets)
            .inspect_err(|error| tracing::warn!(%name, %error, "a lock is left out of the list"));
        Some((name, queue.ok()?))
    });
    Ok(queues.collect())
}

struct Seen {
    name: Vec<u8>,
    row: Result<TicketRow>,
    age: i64,
    description: Vec<u8>,
}

/// Live tickets by name and token.
struct Pages<'a> {
    backend: &'a dyn Backend,
    filter: String,
    /// A condition that skips the rows already read.
    resume: String,
    seen: Vec<Seen>,
    is_dead: HashMap<u64, bool>,
}

impl<'a> Pages<'a> {
    fn new(backend: &'a dyn Backend, filter: String) -> Self {
        Self { backend, filter, resume: String::new(), seen: Vec::new(), is_dead: HashMap::new() }
    }

    /// Answers whether there may be more.
    async fn read(&mut self, connection: &LazyConnection, most: usize) -> Result<bool> {
        let (backend, now) = (self.backend, self.backend.now());
        let query = format!(
            "SELECT name, description, {now} - joined, {} FROM fencepost_tickets \
             WHERE {}{} AND expires > {now} ORDER BY name, token LIMIT {most};",
            TicketRow::columns(&now),
            self.filter,
            self.resume,
        );
        let rows = connection.read(&query).await?;
        for row in &rows {
            let client = TicketRow::id(row, 3)?.client;
            if !*self.is_dead.entry(client).or_insert_with(|| backend.is_dead(client)) {
                let (name, description, age) = (row.bytes(0)?, row.bytes(1)?, row.int(2)?);
                self.seen.push(Seen { name, row: TicketRow::read(row, 3), age, description });
            }
        }
        if let Some(last) = rows.last() {
            let (name, token) = (backend.bytes(&last.bytes(0)?), last.int(5)?);
            self.resume = format!(" AND name >= {name} AND (name > {name} OR token > {token})");
        }
        Ok(rows.len() == most)
    }
}

fn queue_of(tickets: &[Seen]) -> Result<Queue> {
    let rows = tickets.iter().map(|seen| seen.row.clone()).collect::<Result<Vec<_>>>()?;
    let holding = holding(rows.iter().map(|row| row.kind));
    let mut all = rows.iter().zip(tickets).enumerate().map(|(index, (row, seen))| {
        let (token, age) = ((index < holding).then_some(row.token), Some(span(seen.age)));
        let known = Participant::of(row.kind, row.id.to_string());
        let mut participant = Participant { token, age, broken: row.id.is_revoked(), ..known }
            .described_by(&seen.description);
        participant.held_for = participant.held_for.filter(|_| index < holding);
        participant
    });
    Ok(Queue { holders: all.by_ref().take(holding).collect(), waiters: all.collect() })
}
