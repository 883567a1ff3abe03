//! Reads queues for `status`. It writes nothing, so it works on a replica too.

use std::collections::HashMap;

use super::dialect::span;
use super::lazy::Line;
use super::snapshot::{Stored, WINDOW};
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::status::{Mode, Participant};
use crate::base::ticket::holding;
use crate::store::{Extent, Queue};

/// Rows in one reply. Other calls get the connection between pages.
const PAGE: usize = 10_000;

pub(super) async fn inspect(line: &Line, name: &Name, extent: Extent) -> Result<Queue> {
    let filter = format!("name = {}", line.backend().bytes(name.as_str().as_bytes()));
    let mut pages = Pages::new(line, filter);
    let mut rows = if extent == Extent::Holders { WINDOW } else { PAGE };
    while pages.read(rows).await? {
        if extent == Extent::Holders && holders(&pages.seen) < pages.seen.len() {
            break;
        }
        rows = PAGE;
    }
    let mut queue = queue(&pages.seen);
    if extent == Extent::Holders {
        queue.waiters.clear();
    }
    Ok(queue)
}

pub(super) async fn list(line: &Line, prefix: &str) -> Result<Vec<(Name, Queue)>> {
    let mut pages = Pages::new(line, line.backend().name_starts_with(prefix));
    while pages.read(PAGE).await? {}
    let queues = pages.seen.chunk_by(|a, b| a.name == b.name).filter_map(|tickets| {
        Some((Name::stored(str::from_utf8(&tickets.first()?.name).ok()?), queue(tickets)))
    });
    Ok(queues.collect())
}

struct Seen {
    name: Vec<u8>,
    stored: Stored,
    age: i64,
    description: Vec<u8>,
}

/// Live tickets by name and token.
struct Pages<'a> {
    line: &'a Line,
    filter: String,
    /// A condition that skips the rows already read.
    resume: String,
    seen: Vec<Seen>,
    is_dead: HashMap<u64, bool>,
}

impl<'a> Pages<'a> {
    fn new(line: &'a Line, filter: String) -> Self {
        Self { line, filter, resume: String::new(), seen: Vec::new(), is_dead: HashMap::new() }
    }

    /// Answers whether there may be more.
    async fn read(&mut self, most: usize) -> Result<bool> {
        let backend = self.line.backend();
        let now = backend.now();
        let query = format!(
            "SELECT name, description, {now} - joined, {} FROM fencepost_tickets \
             WHERE {}{} AND expires > {now} ORDER BY name, token LIMIT {most};",
            Stored::columns(&now),
            self.filter,
            self.resume,
        );
        let rows = self.line.read(&query).await?;
        for row in &rows {
            let stored = Stored::read(row, 3)?;
            let client = stored.id.client;
            if !*self.is_dead.entry(client).or_insert_with(|| backend.is_dead(client)) {
                let (name, description, age) = (row.bytes(0)?, row.bytes(1)?, row.int(2)?);
                self.seen.push(Seen { name, stored, age, description });
            }
        }
        if let Some(last) = rows.last() {
            let (name, token) = (backend.bytes(&last.bytes(0)?), Stored::read(last, 3)?.token);
            self.resume = format!(" AND name >= {name} AND (name > {name} OR token > {token})");
        }
        Ok(rows.len() == most)
    }
}

fn holders(tickets: &[Seen]) -> usize {
    holding(tickets.iter().map(|seen| seen.stored.kind))
}

fn queue(tickets: &[Seen]) -> Queue {
    let (holders, waiters) = tickets.split_at(holders(tickets));
    let participant = |seen: &Seen, holds: bool| Participant {
        token: holds.then_some(seen.stored.token),
        age: Some(span(seen.age)),
        broken: seen.stored.id.is_revoked(),
        ..Participant::new(Mode::of(seen.stored.kind), seen.stored.id.to_string())
            .described_by(&seen.description)
    };
    Queue {
        holders: holders.iter().map(|seen| participant(seen, true)).collect(),
        waiters: waiters.iter().map(|seen| participant(seen, false)).collect(),
    }
}
