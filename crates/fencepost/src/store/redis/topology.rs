//! Which primary serves each slot.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::ack_count::SHORTEST_LEASE;
use super::connection::HEAD_START;
use super::dialer::Address;
use super::keys::SLOTS;
use super::node::{Common, Node};
use super::replication::ReplicaReport;
use super::settings::{Deployment, Replicas, Settings};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::Event;

/// What the deployment says of one range of slots.
#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub slots: RangeInclusive<u16>,
    pub primary: Address,
    pub replicas: ReplicaReport,
    /// How many replicas could be promoted, if we can also tell when the primary may do with fewer.
    pub candidates: Option<u16>,
    /// When the primary was last known to be in touch with whoever could replace it.
    pub confirmed_at: Option<Instant>,
}

pub(super) struct Topology {
    pub common: Arc<Common>,
    /// Sorted by slot. `None` once the store is closed.
    routes: Mutex<Option<Vec<Route>>>,
    /// Why there are no routes yet, as of the last attempt.
    discovery: watch::Sender<Result<()>>,
}

type Route = (RangeInclusive<u16>, Arc<Node>);

impl Shard {
    pub(super) fn whole(primary: Address, replicas: ReplicaReport) -> Self {
        Self { slots: 0..=SLOTS - 1, primary, replicas, candidates: None, confirmed_at: None }
    }
}

impl Topology {
    pub(super) fn new(common: Common) -> Self {
        let discovery = watch::Sender::new(Err(Error::unreachable("no server has answered yet")));
        let this =
            Self { common: Arc::new(common), routes: Mutex::new(Some(Vec::new())), discovery };
        if let Settings { deployment: Deployment::Single, seeds, .. } = this.settings() {
            let whole = |seed: &Address| Shard::whole(seed.clone(), ReplicaReport::Unwatched);
            this.update(seeds.iter().map(whole).collect());
        }
        this
    }

    /// Returns at once if there are routes. Otherwise it waits for the next attempt to find them.
    pub(super) async fn discovered(&self) -> Result<()> {
        if self.discovery.borrow().is_ok() {
            return Ok(());
        }
        let mut attempts = self.discovery.subscribe();
        if attempts.borrow_and_update().is_err() {
            let mut next = pin!(attempts.changed());
            // The first attempt needs no prompting, and a prompt would have it made twice.
            while timeout(HEAD_START, &mut next).await.is_err() {
                self.common.stale_routes.notify_waiters();
            }
        }
        self.discovery.borrow().clone()
    }

    pub(super) fn discovery_failed(&self, error: Error) {
        self.discovery.send_if_modified(|last| last.as_mut().map_err(|it| *it = error).is_err());
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.common.settings
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self.settings().deployment, Deployment::Cluster)
    }

    /// Whether only the server itself can say if it has a replica to wait for.
    pub(super) fn detects_replicas(&self) -> bool {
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
        let had_routes = !nodes.is_empty();
        nodes.retain(|node| shards.iter().any(|shard| shard.primary == node.address));
        let kept = nodes.len();
        shards.sort_by_key(|shard| *shard.slots.start());
        routes.clear();
        for shard in shards {
            let node = self.find_or_add(&mut nodes, shard.primary);
            let mut state = node.state();
            state.replication.seen_by_deployment(shard.replicas, Instant::now());
            let candidates = shard.candidates.filter(|_| self.common.lease >= SHORTEST_LEASE);
            state.replication.ack_count.seen_by_deployment(candidates, Instant::now());
            shard.confirmed_at.inspect(|at| state.replication.confirmed(*at));
            drop(state);
            routes.push((shard.slots, node));
        }
        // A new primary may lack some tickets.
        if had_routes && nodes.len() > kept {
            self.common.events.send(Event::Reconnected);
        }
        self.discovery.send_modify(|outcome| *outcome = Ok(()));
    }

    pub(super) fn close(&self) {
        self.nodes().iter().for_each(|node| node.state().watch = None);
        *lock(&self.routes) = None;
        self.discovery.send_modify(|outcome| *outcome = Ok(()));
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
        let number = (0..).find(|number| nodes.iter().all(|node| node.number != *number));
        let node = Node::new(address, number.unwrap_or(0), self.common.clone());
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::store::{Access, Events, StoreUrl};

    #[test]
    fn nodes_that_are_replaced_leave_nothing_and_their_numbers_are_reused() {
        let url = StoreUrl::parse("redis+cluster://seed").unwrap();
        let topology = Topology::new(Common {
            settings: Settings::parse(url, Access::default()).unwrap(),
            lease: Duration::from_secs(15),
            events: Events::channel().0,
            stale_routes: Default::default(),
        });
        let shard = |port: u16| Shard {
            slots: port % 3..=port % 3,
            ..Shard::whole(Address { host: "node".to_owned(), port }, ReplicaReport::Gone)
        };
        let mut seen = Vec::new();
        for oldest in 0..50 {
            topology.update((oldest..oldest + 3).map(shard).collect());
            let mut numbers: Vec<_> = topology.nodes().iter().map(|node| node.number).collect();
            numbers.sort_unstable();
            assert_eq!(numbers, [0, 1, 2]);
            seen.push(Arc::downgrade(&topology.node_for(oldest % 3).unwrap()));
        }
        assert_eq!(seen.iter().filter(|node| node.strong_count() > 0).count(), 1);
    }
}
