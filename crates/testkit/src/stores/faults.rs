//! What torture needs of a store: set-ups, and the faults that hit them.

use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::Scene;
use crate::deployment::Deployment;
use crate::network::Network;
use crate::proxy::Proxies;

/// What a store that is only slow takes to answer.
const SLOW_ANSWER: Duration = Duration::from_secs(3);

type Launch = fn(&'static Network) -> LocalBoxFuture<'static, Box<dyn Target>>;

/// One way to deploy a store.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Its name on torture's command line.
    pub name: &'static str,
    /// Starts it in this network.
    pub launch: Launch,
    /// Whether its faults are those that a client with default settings must ride out.
    pub is_mild: bool,
}

impl Setup {
    pub(super) const fn new(name: &'static str, launch: Launch) -> Self {
        Self { name, launch, is_mild: false }
    }

    pub(super) const fn mild(name: &'static str, launch: Launch) -> Self {
        Self { name, launch, is_mild: true }
    }
}

/// Another kind of client, which takes the workers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Peer {
    /// The command of the last release.
    Released,
    /// For Redis, in Java.
    Redisson,
    /// For ZooKeeper, in Java.
    Curator,
    /// For Redis, in Python.
    RedisPy,
    /// For ZooKeeper, in Python.
    Kazoo,
}

/// What the docs allow one fault to do on one set-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Excuse {
    /// A holder's ticket is taken away. That does not excuse a second holder.
    TicketLost,
    /// A run-once record is forgotten.
    RecordLost,
    /// A peer, which does not wait for lost tickets to run out, is let in beside a holder.
    PeerAdmitted,
}

/// Something that happens to the servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreFault {
    /// Every server is killed, and started again with its data.
    Crash,
    /// It comes back without its data.
    RestartEmpty,
    /// It reaches its memory limit.
    FullMemory,
    /// Its disk has no room.
    FullDisk,
    /// The connection pooler before it is killed.
    PoolerRestart,
    /// A replica is promoted while the primary lives.
    Failover,
    /// The primary or leader is killed, and comes back once another has taken over.
    PrimaryCrash,
    /// It is cut off with some of the clients until another has taken over, and a while longer.
    PrimaryCutOff {
        /// Whether packets still pass in one direction.
        one_way: bool,
    },
    /// A replica is killed, and has to catch up when it is back.
    ReplicaCrash,
    /// A replica or follower is cut off with some of the clients.
    ReplicaCutOff {
        /// Whether packets still pass in one direction.
        one_way: bool,
    },
    /// So many are killed that the rest cannot serve.
    QuorumLoss,
    /// A slot with a busy lock moves to another shard.
    Reshard,
    /// Its source fails over midway.
    CrashInReshard,
    /// It answers every request, but only after three seconds.
    Slow,
    /// The primary or leader is stopped with its connections open.
    PrimaryFrozen,
    /// So is the replica or follower that has the most clients.
    ReplicaFrozen,
}

/// A running store.
#[async_trait(?Send)]
pub trait Target {
    /// What clients are given. It has no option that trades safety either way.
    fn url(&self) -> String;

    /// Every address that a client may connect to, whether it is told of it or finds it.
    fn addresses(&self) -> Vec<SocketAddr>;

    /// See [`Deployment::contents`].
    async fn contents(&self) -> Vec<String>;

    /// Whether this line of the contents is a counter that outlives its lock.
    fn is_token_counter(&self, _line: &str) -> bool {
        false
    }

    /// The other kinds of client that share its locks.
    fn peers(&self) -> Vec<Peer> {
        Vec::new()
    }

    /// Called before any client has connected, unless no fault is to come.
    fn prepare_for_faults(&self) {}

    /// What can be done to it.
    fn faults(&self) -> Vec<StoreFault>;

    /// What the store's page allows that fault to do here.
    fn excuses(&self, _fault: StoreFault) -> Vec<Excuse> {
        Vec::new()
    }

    /// Does one of its `faults`, and returns once the store is whole again.
    async fn suffer(&self, fault: StoreFault, scene: Scene);
}

/// Any deployment, behind a proxy that can make it slow.
pub(super) struct Slow<D> {
    servers: D,
    proxies: Proxies,
}

impl<D: Deployment> Slow<D> {
    pub(super) async fn launch(servers: impl Future<Output = D>) -> Self {
        let servers = servers.await;
        Self { proxies: Proxies::before(&servers), servers }
    }
}

#[async_trait(?Send)]
impl<D: Deployment> Target for Slow<D> {
    fn url(&self) -> String {
        self.proxies.url()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.proxies.address()]
    }

    async fn contents(&self) -> Vec<String> {
        self.servers.contents().await
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![StoreFault::Slow]
    }

    async fn suffer(&self, _: StoreFault, scene: Scene) {
        self.proxies.delay(SLOW_ANSWER / 2);
        scene.last().await;
        self.proxies.heal();
    }
}
