//! The statements on `fencepost_tickets`.
//!
//! A transaction takes its locks in one order, so that ours cannot deadlock: counters by stripe,
//! then tickets by primary key, in one statement for each client.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sha2::{Digest, Sha256};

use super::dialect::{Cell, Dialect, joined, micros};
use super::snapshot::{TicketRow, code_of};
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::Renewal;

/// How many counters the names share. It is part of the format: the lock on a name's counter is
/// what makes its tickets commit in the order of their tokens.
pub(super) const STRIPES: u8 = 16;

/// Expired tickets that are deleted in one transaction.
pub(super) const SWEEP_STEP: usize = 1000;

/// The first column of a row, which says what it answers. The second is a number of the caller's,
/// and the rest are [`TicketRow::columns`].
pub(super) mod tag {
    /// A ticket at the front of a queue after the batch's writes.
    pub(in crate::store::sql) const SNAPSHOT: i64 = 0;
    /// The same before them.
    pub(in crate::store::sql) const SNAPSHOT_BEFORE: i64 = 1;
    pub(in crate::store::sql) const REMOVED: i64 = 2;
    pub(in crate::store::sql) const LIVE: i64 = 3;
    pub(in crate::store::sql) const LAST_PERMIT: i64 = 4;
    /// A holder whose client has been told so by the query itself.
    pub(in crate::store::sql) const NOTIFIED: i64 = 5;
    /// A ticket of ours, and then the description of the one right ahead of it.
    pub(in crate::store::sql) const FOLLOWER: i64 = 6;
    pub(in crate::store::sql) const EXPIRED: i64 = 7;
    /// Says that all which matters has been done, and has no other column.
    pub(in crate::store::sql) const DONE: i64 = 8;
}

/// A ticket to queue, and whether it may wait.
pub(super) type Joiner<'a> = (&'a Ticket, bool);

/// The ticket that another is to become, and that other's id and token.
pub(super) type Mover<'a> = (&'a Ticket, TicketId, Token);

/// The first rows of a name to read, and the number to mark them with.
pub(super) struct Window<'a> {
    pub mark: usize,
    pub name: &'a Name,
    pub rows: usize,
}

/// Each method returns whole statements, or nothing if it is given nothing.
pub(super) struct Statements<'a> {
    dialect: &'a dyn Dialect,
    now: String,
    columns: String,
}

impl<'a> Statements<'a> {
    pub(super) fn new(dialect: &'a dyn Dialect) -> Self {
        let now = dialect.now();
        Self { dialect, columns: TicketRow::columns(&now), now }
    }

    /// Locks the joiners' counters until the commit, and takes a token for each joiner from each.
    pub(super) fn draw_tokens(&self, joiners: &[Joiner<'_>]) -> String {
        if joiners.is_empty() {
            return String::new();
        }
        let (now, count, greatest) = (&self.now, joiners.len(), self.dialect.greatest());
        let stripes: BTreeSet<u8> =
            joiners.iter().map(|(ticket, _)| stripe(&ticket.name)).collect();
        let rows = joined(stripes.iter().map(|stripe| format!("({stripe},{now}+{count})")), ",");
        format!(
            "INSERT INTO fencepost_counters (stripe, highest) VALUES {rows} {} \
             highest = {greatest}(fencepost_counters.highest, {now}) + {count};",
            self.dialect.or_update("stripe"),
        )
    }

    /// Queues the joiners in order, with the tokens just drawn. Those that are there already, and
    /// those that must be refused, are left out.
    pub(super) fn join(
        &self,
        joiners: &[Joiner<'_>],
        describe: impl Fn(&Ticket) -> String,
    ) -> String {
        let Some((first, _)) = joiners.first() else { return String::new() };
        // Neighbours with one condition share a statement, which does not see its own rows.
        let mut runs: Vec<(String, Vec<Vec<Cell<'_>>>)> = Vec::new();
        let mut kinds_in_run = HashMap::new();
        for (index, &(ticket, wait)) in joiners.iter().enumerate() {
            let condition = self.admission(ticket, wait);
            let row = vec![
                Cell::Int(ticket.id.serial.cast_signed()),
                Cell::Int(stripe(&ticket.name).into()),
                Cell::count(joiners.len() - 1 - index),
                Cell::Int(code_of(ticket.kind)),
                Cell::Int(micros(ticket.lease)),
                Cell::name(&ticket.name),
                Cell::Bytes(describe(ticket).into_bytes().into()),
            ];
            let is_independent = (kinds_in_run.insert(&ticket.name, ticket.kind))
                .is_none_or(|earlier| condition.is_empty() || (wait && earlier == ticket.kind));
            match runs.last_mut() {
                Some((shared, rows)) if *shared == condition && is_independent => rows.push(row),
                _ => {
                    kinds_in_run = HashMap::from([(&ticket.name, ticket.kind)]);
                    runs.push((condition, vec![row]));
                }
            }
        }
        let (now, client) = (&self.now, first.id.client.cast_signed());
        let statements = runs.iter().map(|(condition, rows)| {
            format!(
                "INSERT INTO fencepost_tickets \
                 (client, serial, token, kind, joined, expires, name, description) \
                 SELECT {client}, column1, highest - column3, column4, {now}, {now} + column5, \
                 column6, column7 FROM {} AS joiner, fencepost_counters \
                 WHERE stripe = column2{condition} {};",
                self.dialect.table(rows),
                self.dialect.or_skip("fencepost_tickets"),
            )
        });
        statements.collect()
    }

    /// What must be true of the queue for a ticket to be stored. It only keeps a refused ticket
    /// from ever standing in the way: grants are decided by [`Snapshot`](super::snapshot::Snapshot).
    fn admission(&self, ticket: &Ticket, wait: bool) -> String {
        const QUEUE: &str = "FROM fencepost_tickets AS queued WHERE queued.name = column6";
        // Not NOT EXISTS, which a planner may answer by reading the whole table.
        let none = |such: &str| format!(" AND (SELECT 1 {QUEUE}{such} LIMIT 1) IS NULL");
        let only_its_kind = || none(" AND kind <> column4");
        match (ticket.kind, wait) {
            (Kind::Permit(_), true) if !ticket.other_limits => format!(
                " AND column4 = COALESCE((SELECT kind {QUEUE} {}), column4)",
                self.last_permit_only()
            ),
            (_, true) => String::new(),
            (Kind::Mutex | Kind::Write, false) => none(""),
            (Kind::Read, false) => only_its_kind(),
            (Kind::Permit(_), false) => {
                format!("{} AND (SELECT COUNT(*) {QUEUE}) < column4", only_its_kind())
            }
        }
    }

    /// The last permit speaks for all. While a limit is being changed, it has the newest.
    fn last_permit_only(&self) -> String {
        format!("AND kind > 0 AND expires > {} ORDER BY token DESC LIMIT 1", self.now)
    }

    pub(super) fn last_permit(&self, mark: usize, name: &Name) -> String {
        let filter = format!("name = {} {}", self.name(name), self.last_permit_only());
        self.select(tag::LAST_PERMIT, mark, &filter)
    }

    /// Deletes tickets. Returns a query to run before the transaction and a statement to run in
    /// it, of which one yields their rows.
    pub(super) fn remove(&self, ids: &[TicketId]) -> (String, String) {
        let delete = |filter: &str| format!("DELETE FROM fencepost_tickets WHERE {filter}");
        if self.dialect.returns_deleted_rows() {
            let returning = format!("RETURNING {}, 0, {}", tag::REMOVED, self.columns);
            (String::new(), for_ids(ids, |filter| format!("{} {returning};", delete(filter))))
        } else {
            let select = for_ids(ids, |filter| self.select(tag::REMOVED, 0, filter));
            (select, for_ids(ids, |filter| delete(filter) + ";"))
        }
    }

    /// Finds some expired tickets of these names, or of any if there are none.
    pub(super) fn expired(&self, names: &[&Name]) -> String {
        let names = joined(names.iter().map(|name| self.name(name)), ",");
        let filter = if names.is_empty() { names } else { format!("name IN ({names}) AND ") };
        self.select(tag::EXPIRED, 0, &format!("{filter}expires <= {} LIMIT {SWEEP_STEP}", self.now))
    }

    /// Deletes those of the tickets that are still expired once their rows are locked.
    pub(super) fn remove_expired(&self, ids: &[TicketId]) -> String {
        let now = &self.now;
        for_ids(ids, |ids| {
            format!("DELETE FROM fencepost_tickets WHERE {ids} AND expires <= {now};")
        })
    }

    /// Moves a live ticket to its revoked id, unless that is taken: a delayed join can bring back
    /// the id of a ticket that has moved already.
    pub(super) fn revoke(&self, id: TicketId) -> String {
        let (client, revoked) = (id.client.cast_signed(), id.revoked().serial.cast_signed());
        for_ids(&[id], |id| {
            // MySQL lets an update read its own table only through a derived one.
            format!(
                "UPDATE fencepost_tickets SET serial = {revoked} WHERE {id} AND expires > {} \
                 AND 0 = (SELECT taken FROM (SELECT COUNT(*) AS taken FROM fencepost_tickets \
                 WHERE client = {client} AND serial = {revoked}) AS earlier);",
                self.now
            )
        })
    }

    /// Gives live tickets of one name their new ids and leases: all of them, or none.
    ///
    /// Of two such statements, the second waits for the first row and then finds them all moved.
    pub(super) fn move_all(
        &self,
        movers: &[Mover<'_>],
        describe: impl Fn(&Ticket) -> String,
    ) -> String {
        let Some((first, from, _)) = movers.first() else { return String::new() };
        // By token, since MySQL lets an assignment see those before it.
        let each = |value: &dyn Fn(&Ticket, TicketId) -> String| {
            let cases =
                movers.iter().map(|&(to, from, token)| format!("{token} THEN {}", value(to, from)));
            format!("CASE token WHEN {} END", joined(cases, " WHEN "))
        };
        let among = |part: fn(TicketId) -> u64| {
            let values = movers.iter().map(|mover| part(mover.1).cast_signed());
            let own = each(&|_, from| part(from).cast_signed().to_string());
            (joined(values, ","), own)
        };
        let ((clients, client), (serials, serial)) = (among(|id| id.client), among(|id| id.serial));
        let (now, name) = (&self.now, self.name(&first.name));
        let rows = format!(
            "client IN ({clients}) AND serial IN ({serials}) AND client = {client} \
             AND serial = {serial} AND name = {name} AND expires > {now}"
        );
        let expires = format!("{now} + {}", micros(first.lease));
        let changes = if first.id == *from {
            format!("expires = {}(expires, {expires})", self.dialect.greatest())
        } else {
            format!(
                "client = {}, serial = {}, description = {}, expires = {expires}",
                each(&|to, _| to.id.client.cast_signed().to_string()),
                each(&|to, _| to.id.serial.cast_signed().to_string()),
                each(&|to, _| self.dialect.bytes(describe(to).as_bytes())),
            )
        };
        format!(
            "UPDATE fencepost_tickets SET {changes} WHERE {rows} AND {} = (SELECT found FROM \
             (SELECT COUNT(*) AS found FROM fencepost_tickets WHERE {rows}) AS movers);",
            movers.len(),
        )
    }

    pub(super) fn downgrade(&self, ids: &[TicketId]) -> String {
        let read = code_of(Kind::Read);
        for_ids(ids, |ids| format!("UPDATE fencepost_tickets SET kind = {read} WHERE {ids};"))
    }

    /// Never shortens a lease, since a renewal that was given up may be applied after a later one.
    /// `describe` gives a holder's new description, if it is to have one.
    pub(super) fn renew(
        &self,
        renewals: &[Renewal],
        describe: impl Fn(&Renewal) -> Option<String>,
    ) -> String {
        let described = renewals.iter().filter_map(|renewal| {
            let (serial, token) = (renewal.ticket.id.serial, renewal.token?);
            let description = self.dialect.bytes(describe(renewal)?.as_bytes());
            Some(format!("WHEN serial = {serial} AND token = {token} THEN {description} "))
        });
        let mut described: String = described.collect();
        if !described.is_empty() {
            described = format!(", description = CASE {described}ELSE description END");
        }
        let usual = renewals.iter().map(|renewal| renewal.lease).max().unwrap_or_default();
        let shorter: String = (renewals.iter().filter(|renewal| renewal.lease != usual))
            .map(|renewal| {
                format!("WHEN {} THEN {} ", renewal.ticket.id.serial, micros(renewal.lease))
            })
            .collect();
        let lease = match micros(usual) {
            usual if shorter.is_empty() => usual.to_string(),
            usual => format!("CASE serial {shorter}ELSE {usual} END"),
        };
        let (now, greatest) = (&self.now, self.dialect.greatest());
        let ids: Vec<TicketId> = renewals.iter().map(|renewal| renewal.ticket.id).collect();
        for_ids(&ids, |ids| {
            format!(
                "UPDATE fencepost_tickets SET expires = {greatest}(expires, {now} + {lease}){described} \
                 WHERE {ids} AND expires > {now};"
            )
        })
    }

    /// Reads those of the tickets that are there and have not expired.
    pub(super) fn live(&self, ids: &[TicketId]) -> String {
        for_ids(ids, |ids| self.select(tag::LIVE, 0, &format!("{ids} AND expires > {}", self.now)))
    }

    /// Reads each ticket with the description of the one right ahead, which is empty for none.
    pub(super) fn followers(&self, ids: &[TicketId]) -> String {
        for_ids(ids, |ids| {
            format!(
                "SELECT {}, 0, {}, COALESCE((SELECT description FROM fencepost_tickets AS ahead \
                 WHERE ahead.name = ours.name AND ahead.token < ours.token \
                 ORDER BY ahead.token DESC LIMIT 1), {}) FROM fencepost_tickets AS ours WHERE {ids};",
                tag::FOLLOWER,
                self.columns,
                self.dialect.bytes(&[]),
            )
        })
    }

    pub(super) fn snapshots(&self, tag: i64, windows: &[Window<'_>]) -> String {
        if windows.len() < 2 || !self.dialect.joins_laterally() {
            let queries = windows.iter().map(|Window { mark, name, rows }| {
                let filter = format!("name = {} ORDER BY token LIMIT {rows}", self.name(name));
                self.select(tag, *mark, &filter)
            });
            return queries.collect();
        }
        let rows = windows.iter().map(|Window { mark, name, rows }| {
            vec![Cell::count(*mark), Cell::name(name), Cell::count(*rows)]
        });
        format!(
            "SELECT {tag}, column1, front.* FROM {} AS wanted, LATERAL (SELECT {} \
             FROM fencepost_tickets WHERE name = column2 ORDER BY token LIMIT column3) AS front;",
            self.dialect.table(&rows.collect::<Vec<_>>()),
            self.columns,
        )
    }

    fn select(&self, tag: i64, mark: usize, filter: &str) -> String {
        format!("SELECT {tag}, {mark}, {} FROM fencepost_tickets WHERE {filter};", self.columns)
    }

    fn name(&self, name: &Name) -> String {
        self.dialect.bytes(name.as_str().as_bytes())
    }
}

/// One statement for each client, made from a condition that selects its tickets among `ids`.
fn for_ids(ids: &[TicketId], statement: impl Fn(&str) -> String) -> String {
    let mut by_client = BTreeMap::<i64, Vec<i64>>::new();
    for id in ids {
        by_client.entry(id.client.cast_signed()).or_default().push(id.serial.cast_signed());
    }
    let statements = by_client.iter().map(|(client, serials)| {
        statement(&format!("client = {client} AND serial IN ({})", joined(serials, ",")))
    });
    statements.collect()
}

fn stripe(name: &Name) -> u8 {
    Sha256::digest(name.as_str())[0] % STRIPES
}

#[test]
fn a_name_keeps_its_stripe_for_good() {
    // SHA-256 of "abc" starts with 0xba.
    assert_eq!(stripe(&Name::stored("abc")), 0xa);
}
