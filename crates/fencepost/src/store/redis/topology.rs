//! Which primary serves each slot.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::ack_count::SHORTEST_LEASE;
use super::keys::SLOTS;
use super::node::{Common, Node};
use super::replication::Verdict;
use super::settings::{Address, Deployment, Replicas, Settings};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::Event;

/// What the deployment says of one range of slots.
#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub slots: RangeInclusive<u16>,
    pub primary: Address,
    pub replicas: Verdict,
    /// How many replicas could be promoted, if we can also tell when the primary may do with fewer.
    pub candidates: Option<u16>,
    /// When the primary was last known to be in touch with whoever could replace it.
    pub confirmed_at: Option<Instant>,
}

pub(super) struct Topology {
    pub common: Arc<Common>,
    /// Sorted by slot. `None` once the store is closed.
    routes: Mutex<Option<Vec<Route>>>,
}

type Route = (RangeInclusive<u16>, Arc<Node>);

impl Shard {
    pub(super) fn whole(primary: Address, replicas: Verdict) -> Self {
        Self { slots: 0..=SLOTS - 1, primary, replicas, candidates: None, confirmed_at: None }
    }
}

impl Topology {
    pub(super) fn new(common: Common) -> Self {
        Self { common: Arc::new(common), routes: Mutex::new(Some(Vec::new())) }
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.common.settings
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.settings().deployment, Deployment::Cluster)
    }

    /// Whether only the server itself can say if it has a replica to wait for.
    pub(super) fn finds_replicas_unaided(&self) -> bool {
        let settings = self.settings();
        matches!(settings.deployment, Deployment::Single) && settings.replicas == Replicas::Auto
    }

    /// The slot of a key. Without a cluster there is only one.
    pub(super) fn slot(&self, key: &str) -> u16 {
        if self.is_cluster() { super::keys::slot(key) } else { 0 }
    }

    /// Takes new routes. A node that is still a primary keeps its connections.
    pub(super) fn update(&self, mut shards: Vec<Shard>) {
        let mut routes = lock(&self.routes);
        let Some(routes) = routes.as_mut() else { return };
        let mut nodes = distinct_nodes(routes);
        let known = nodes.len();
        shards.sort_by_key(|shard| *shard.slots.start());
        routes.clear();
        for shard in shards {
            let node = self.find_or_add(&mut nodes, shard.primary);
            let mut state = node.state();
            state.replication.seen_by_deployment(shard.replicas, Instant::now());
            let candidates = shard.candidates.filter(|_| self.common.lease >= SHORTEST_LEASE);
            state.replication.tally.seen_by_deployment(candidates, Instant::now());
            shard.confirmed_at.inspect(|at| state.replication.confirmed(*at));
            drop(state);
            routes.push((shard.slots, node));
        }
        // A new primary may lack some tickets.
        if (1..nodes.len()).contains(&known) {
            self.common.events.send(Event::Reconnected);
        }
    }

    pub(super) fn close(&self) {
        *lock(&self.routes) = None;
    }

    pub(super) fn node_for(&self, slot: u16) -> Result<Arc<Node>> {
        let routes = lock(&self.routes);
        let routes = routes.as_ref().ok_or_else(Error::closed)?;
        let route = routes.get(routes.partition_point(|(slots, _)| *slots.end() < slot));
        route.filter(|(slots, _)| slots.contains(&slot)).map(|(_, node)| node.clone()).ok_or_else(
            || Error::unreachable(format_args!("no node of the cluster serves slot {slot}")),
        )
    }

    /// The lowest slot that the node serves.
    pub(super) fn first_slot_of(&self, node: &Node) -> Option<u16> {
        let routes = lock(&self.routes);
        let route = routes.iter().flatten().find(|(_, owner)| owner.address == node.address);
        route.map(|(slots, _)| *slots.start())
    }

    /// The node to which a cluster has redirected a request.
    pub(super) fn node_at(&self, address: Address) -> Arc<Node> {
        self.find_or_add(&mut self.nodes(), address)
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        lock(&self.routes).as_deref().map(distinct_nodes).unwrap_or_default()
    }

    /// Whether a message that announces a grant needs no poll to confirm it. It does not say which
    /// node made the grant, so that goes for all on which this client may have a ticket.
    pub(super) fn believes_messages(&self) -> bool {
        let mut nodes = self.nodes();
        // A slot that has just moved can bring tickets to a node that we have never asked.
        let is_used = |node: &Node| node.state().watch.is_some();
        nodes.retain(|node| is_used(node) || node.acks() > 0);
        !nodes.is_empty() && nodes.iter().all(|node| node.is_believed())
    }

    fn find_or_add(&self, nodes: &mut Vec<Arc<Node>>, address: Address) -> Arc<Node> {
        if let Some(node) = nodes.iter().find(|node| node.address == address) {
            return node.clone();
        }
        let node = Arc::new(Node::new(address, self.common.clone()));
        nodes.push(node.clone());
        node
    }
}

fn distinct_nodes(routes: &[Route]) -> Vec<Arc<Node>> {
    let mut nodes: Vec<Arc<Node>> = Vec::new();
    for (_, node) in routes {
        if !nodes.iter().any(|seen| Arc::ptr_eq(seen, node)) {
            nodes.push(node.clone());
        }
    }
    nodes
}
