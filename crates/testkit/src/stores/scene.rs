//! What the faults of all stores are made of: crashes, partitions, and an address that moves.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use crate::deployment::Deployment;
use crate::network::{Fate, Host, Network, Rule};
use crate::process::free_address;
use crate::proxy::Direction;
use fastrand::Rng;
use tokio::time::sleep;

/// What one fault of a store has to work with.
pub struct Scene {
    /// Where it happens.
    pub network: &'static Network,
    /// The workers' hosts.
    pub clients: Vec<Host>,
    /// How long it lasts, besides the time that the servers take to fail over and to recover.
    pub duration: Duration,
    /// The workers' lease.
    pub lease: Duration,
    /// Names that are nearly always held.
    pub busy_names: &'static [&'static str],
    /// For its choices.
    pub rng: Rng,
}

/// Dropping it heals the network.
pub(super) struct Partition {
    /// The clients that are cut off with the minority.
    clients: Vec<Host>,
    rules: Vec<Rule>,
}

/// An address that leads to whichever server is the primary, as a hosted database has.
pub(super) struct Endpoint {
    pub address: SocketAddr,
    network: &'static Network,
    route: Cell<Option<Rule>>,
}

impl Scene {
    pub(super) async fn last(&self) {
        sleep(self.duration).await;
    }

    pub(super) async fn crash(&self, deployment: &dyn Deployment) {
        deployment.stop().await;
        self.last().await;
        deployment.start().await;
    }

    /// As [`cut_off_in`](Self::cut_off_in), both ways or in either one.
    pub(super) fn cut_off(
        &mut self,
        minority: &[SocketAddr],
        all: &[SocketAddr],
        one_way: bool,
    ) -> Partition {
        let either = if self.rng.bool() { Direction::Requests } else { Direction::Replies };
        self.cut_off_in(minority, all, if one_way { either } else { Direction::Both })
    }

    /// Cuts `minority` and one or two clients off from the rest of `all` and from the other clients,
    /// but for one client that reaches both sides. What the minority sends counts as requests.
    pub(super) fn cut_off_in(
        &mut self,
        minority: &[SocketAddr],
        all: &[SocketAddr],
        direction: Direction,
    ) -> Partition {
        self.rng.shuffle(&mut self.clients);
        let (inside, outside) = self.clients[1..].split_at(self.rng.usize(1..=2));
        let (mut near, mut far) = (inside.to_vec(), outside.to_vec());
        for address in all {
            let side = if minority.contains(address) { &mut near } else { &mut far };
            side.push(self.network.host_at(*address));
        }
        let rules = self.network.spoil_between(&near, &far, direction, Fate::Dropped);
        Partition { clients: inside.to_vec(), rules }
    }
}

impl Endpoint {
    pub(super) fn new(network: &'static Network, primary: SocketAddr) -> Self {
        let this = Self { address: free_address(), network, route: Cell::new(None) };
        this.point_at(primary);
        this
    }

    /// Connections that are open stay where they are.
    pub(super) fn point_at(&self, primary: SocketAddr) {
        self.route.set(Some(self.network.route(None, self.address, primary)));
    }

    /// The clients that are cut off with the old primary do not hear that the address has moved.
    pub(super) fn keep_stale(&self, partition: &mut Partition, old: SocketAddr) {
        let route = |&client| self.network.route(Some(client), self.address, old);
        partition.rules.extend(partition.clients.iter().map(route));
    }
}
