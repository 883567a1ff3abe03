//! What a session knows of its own tickets. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::Notify;

use super::layout;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::token::Token;

/// A server logs the end of a session as one record with the paths of all its nodes. If that
/// outgrows `jute.maxbuffer`, the server cannot read its own log, and no longer starts.
const MOST_PATH_BYTES: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Roster {
    places: BTreeMap<TicketId, Place>,
    /// What the paths of `places` take in that record, without the chroot.
    path_bytes: usize,
    lines: HashMap<Name, Line>,
    /// The newest ticket that this session or an earlier one has sent.
    newest: Option<TicketId>,
    /// The same, as it was when this session began.
    inherited: Option<TicketId>,
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    /// Its node may or may not exist, under a number that is not known.
    Unsure,
    Known(Node),
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub number: u32,
    /// Its `czxid`.
    pub token: Token,
    pub stage: Stage,
    /// Others have been seen at this lock, so someone probably waits for the release.
    pub contended: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Stage {
    Waiting,
    Held,
    /// It holds by its write node or by its read node.
    Downgrading,
    Downgraded,
    /// It has a node, but can never be granted.
    Failed(Error),
}

/// The session's waiters for one lock. One task serves it, for as long as it exists.
struct Line {
    /// By token, which is the order of the queue.
    waiters: BTreeMap<Token, Arc<Ticket>>,
    first_changed: Arc<Notify>,
}

impl Roster {
    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The roster of the session that follows this one.
    pub(super) fn successor(&self) -> Self {
        Self { newest: self.newest, inherited: self.newest, ..Self::default() }
    }

    /// Whether an earlier session may have made a node for the ticket. That node can outlast the
    /// session here, and must never be taken for this session's.
    pub(super) fn is_spent(&self, id: TicketId) -> bool {
        Some(id) <= self.inherited
    }

    pub(super) fn clear(&mut self) -> impl Iterator<Item = TicketId> + use<> {
        self.lines.clear();
        self.path_bytes = 0;
        std::mem::take(&mut self.places).into_keys()
    }

    pub(super) fn place(&self, id: TicketId) -> Option<Place> {
        self.places.get(&id).cloned()
    }

    /// Notes that a ticket's node is about to be made, unless the session has no room for it.
    pub(super) fn attempt(&mut self, ticket: &Ticket, chroot: &str) -> Result<()> {
        self.set(ticket, Place::Unsure);
        if self.path_bytes + self.places.len() * chroot.len() <= MOST_PATH_BYTES {
            return Ok(());
        }
        self.forget(ticket);
        let message = format!(
            "this client holds or awaits {} locks, and their paths fill the {MOST_PATH_BYTES} \
             bytes that a ZooKeeper session can have: release some, or use another client",
            self.places.len()
        );
        Err(Error::new(ErrorKind::Store, message))
    }

    pub(super) fn set(&mut self, ticket: &Ticket, place: Place) {
        self.newest = self.newest.max(Some(ticket.id));
        if self.places.insert(ticket.id, place).is_none() {
            self.path_bytes += layout::listed_size(ticket);
        }
    }

    pub(super) fn forget(&mut self, ticket: &Ticket) {
        self.step_out(ticket);
        if self.places.remove(&ticket.id).is_some() {
            self.path_bytes -= layout::listed_size(ticket);
        }
    }

    pub(super) fn has_line(&self, name: &Name) -> bool {
        self.lines.contains_key(name)
    }

    /// Puts a waiter in line. If that starts a line, the result is for the task that must serve it.
    #[must_use]
    pub(super) fn enqueue(&mut self, ticket: &Arc<Ticket>, token: Token) -> Option<Arc<Notify>> {
        let is_new = !self.has_line(&ticket.name);
        let empty = || Line { waiters: BTreeMap::new(), first_changed: Arc::default() };
        let line = self.lines.entry(ticket.name.clone()).or_insert_with(empty);
        if line.waiters.first_key_value().is_some_and(|(first, _)| token < *first) {
            line.first_changed.notify_one();
        }
        line.waiters.insert(token, ticket.clone());
        is_new.then(|| line.first_changed.clone())
    }

    /// Takes a ticket out of its line, and gives its node if it was in one.
    pub(super) fn step_out(&mut self, ticket: &Ticket) -> Option<&mut Node> {
        let Some(Place::Known(node)) = self.places.get_mut(&ticket.id) else { return None };
        let line = self.lines.get_mut(&ticket.name)?;
        if line.waiters.first_key_value().is_some_and(|(first, _)| node.token == *first) {
            line.first_changed.notify_one();
        }
        line.waiters.remove(&node.token).and(Some(node))
    }

    pub(super) fn first(&self, name: &Name) -> Option<&Arc<Ticket>> {
        self.lines.get(name)?.waiters.values().next()
    }

    /// The first waiter of a line. If there is none the line ends, and its task must stop.
    pub(super) fn first_or_end(&mut self, name: &Name) -> Option<Arc<Ticket>> {
        let first = self.first(name).cloned();
        if first.is_none() {
            self.lines.remove(name);
        }
        first
    }
}
