//! What a session knows of its own nodes. It does no I/O.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::layout;
use super::listing::{Listing, NodeKey};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::token::Token;

/// A server logs the end of a session as one record with the paths of all its nodes. If that
/// outgrows `jute.maxbuffer`, the server cannot read its own log, and no longer starts.
const MOST_PATH_BYTES: usize = 1_000_000;

#[derive(Default)]
pub(super) struct OwnNodes {
    /// `None` for a ticket whose node may or may not exist, under a number that is not known.
    nodes: BTreeMap<TicketId, Option<Node>>,
    /// What their paths take in that record, without the chroot.
    path_bytes: usize,
    /// For each lock that is awaited, by how many nodes, and its latest listing.
    listings: HashMap<Name, (usize, Listing)>,
    /// The node that must go before a waiter can hold. Dropping the sender ends the watch.
    watches: HashMap<TicketId, (Option<String>, oneshot::Sender<()>)>,
    /// Tickets for which a request that was given up may yet make a spare node.
    pub late: HashMap<TicketId, Arc<Ticket>>,
    /// The newest ticket that this session or an earlier one has sent.
    newest: Option<TicketId>,
    /// The same, as it was when this session began.
    inherited: Option<TicketId>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub ticket: Arc<Ticket>,
    pub number: u32,
    /// Its `czxid`.
    pub token: Token,
    pub state: NodeState,
    /// Others have been seen at this lock, so someone probably waits for the release.
    pub contended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeState {
    Waiting,
    Held,
    /// It holds by its write node or by its read node.
    Downgrading,
    Downgraded,
}

impl Node {
    pub(super) fn key(&self) -> NodeKey {
        (self.ticket.id, self.number)
    }

    /// While it is downgrading, that of its write node.
    pub(super) fn path(&self) -> String {
        match self.state {
            NodeState::Downgraded => layout::downgraded_node(&self.ticket, self.number, self.token),
            _ => layout::node(&self.ticket, self.number),
        }
    }
}

impl OwnNodes {
    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.late.is_empty()
    }

    /// Forgets everything. Gives the tickets that it had, and the table for the next session.
    pub(super) fn end(&mut self) -> (Vec<TicketId>, Self) {
        let Self { nodes, newest, .. } = std::mem::take(self);
        (nodes.into_keys().collect(), Self { newest, inherited: newest, ..Self::default() })
    }

    /// Whether an earlier session may have made a node for the ticket. That node can outlast the
    /// session here, and must never be taken for this session's.
    pub(super) fn is_spent(&self, id: TicketId) -> bool {
        Some(id) <= self.inherited
    }

    pub(super) fn contains(&self, id: TicketId) -> bool {
        self.nodes.contains_key(&id)
    }

    pub(super) fn node(&self, id: TicketId) -> Option<Node> {
        self.nodes.get(&id)?.clone()
    }

    /// Whether the ticket's create has been sent, and its outcome is not known.
    pub(super) fn is_unsure(&self, id: TicketId) -> bool {
        matches!(self.nodes.get(&id), Some(None))
    }

    /// Notes that the tickets' nodes are about to be made, unless the session has no room.
    pub(super) fn attempt(&mut self, tickets: &[Arc<Ticket>], chroot: &str) -> Result<()> {
        tickets.iter().for_each(|ticket| self.replace(ticket, None));
        if self.path_bytes + self.nodes.len() * chroot.len() <= MOST_PATH_BYTES {
            return Ok(());
        }
        self.forget_all(tickets);
        let message = format!(
            "this client holds or awaits {} locks, and their paths fill the {MOST_PATH_BYTES} \
             bytes that a ZooKeeper session can have: release some, or use another client",
            self.nodes.len()
        );
        Err(Error::new(ErrorKind::Store, message))
    }

    pub(super) fn set(&mut self, node: Node) {
        self.replace(&node.ticket.clone(), Some(node));
    }

    /// Makes a waiter a holder, and gives it if it was one.
    pub(super) fn grant(&mut self, key: NodeKey) -> Option<Node> {
        let node =
            self.node(key.0).filter(|it| it.key() == key && it.state == NodeState::Waiting)?;
        self.set(Node { state: NodeState::Held, ..node.clone() });
        Some(node)
    }

    pub(super) fn forget_all(&mut self, tickets: &[Arc<Ticket>]) {
        tickets.iter().for_each(|ticket| self.forget(ticket));
    }

    pub(super) fn forget(&mut self, ticket: &Ticket) {
        let Some(node) = self.nodes.remove(&ticket.id) else { return };
        self.path_bytes -= layout::listed_size(ticket);
        if node.is_some_and(|node| node.state == NodeState::Waiting)
            && let Some((waiters, _)) = self.listings.get_mut(&ticket.name)
        {
            *waiters -= 1;
            if *waiters == 0 {
                self.listings.remove(&ticket.name);
            }
            self.unwatch(ticket.id);
        }
    }

    fn replace(&mut self, ticket: &Ticket, node: Option<Node>) {
        self.forget(ticket);
        if node.as_ref().is_some_and(|node| node.state == NodeState::Waiting) {
            self.listings.entry(ticket.name.clone()).or_default().0 += 1;
        }
        self.newest = self.newest.max(Some(ticket.id));
        self.path_bytes += layout::listed_size(ticket);
        self.nodes.insert(ticket.id, node);
    }

    /// The latest listing of a lock, if one of these nodes waits there. It may be empty.
    pub(super) fn listing(&mut self, name: &Name) -> Option<&mut Listing> {
        self.listings.get_mut(name).map(|(_, listing)| listing)
    }

    pub(super) fn remember(&mut self, name: &Name, listing: Listing) {
        if let Some(latest) = self.listing(name) {
            *latest = listing;
        }
    }

    /// The path of the node that the ticket's watch waits to see deleted.
    pub(super) fn blocker(&self, id: TicketId) -> Option<String> {
        self.watches.get(&id).filter(|(_, watch)| !watch.is_closed())?.0.clone()
    }

    /// The result ends when the watch is no longer wanted. `None` if the ticket does not wait.
    pub(super) fn watch(
        &mut self,
        id: TicketId,
        blocker: Option<String>,
    ) -> Option<oneshot::Receiver<()>> {
        self.node(id).filter(|node| node.state == NodeState::Waiting)?;
        let (wanted, unwanted) = oneshot::channel();
        self.watches.insert(id, (blocker, wanted));
        Some(unwanted)
    }

    pub(super) fn unwatch(&mut self, id: TicketId) {
        self.watches.remove(&id);
    }

    pub(super) fn unwatch_all(&mut self) {
        self.watches.clear();
    }
}
