//! The stores under test, and the faults that hit a store.

mod local;
mod redis;
mod redis_failover;
mod scene;
mod sql;
mod zookeeper;

use std::net::SocketAddr;

use async_trait::async_trait;
use clap::ValueEnum;
use clap::builder::PossibleValue;
use futures_util::future::LocalBoxFuture;
use testkit::network::Network;

pub(crate) use self::scene::Scene;
use crate::history::{Excuse, Peer};

/// One way to deploy a store.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub name: &'static str,
    pub launch: fn(&'static Network) -> LocalBoxFuture<'static, Box<dyn Target>>,
    /// Whether its servers answer too late for the short lease while other rounds share the cores.
    pub needs_idle_cores: bool,
}

macro_rules! setup {
    ($name:literal, $launch:path) => {
        Setup {
            name: $name,
            launch: |network| Box::pin(async move { Box::new($launch(network).await) as _ }),
            needs_idle_cores: false,
        }
    };
}

/// The slowest come first, so that the rounds end together.
pub(crate) const SETUPS: &[Setup] = &[
    setup!("redis-cluster", redis_failover::cluster),
    setup!("redis-sentinel", redis_failover::sentinel),
    setup!("postgres-standby", sql::postgres_with_standby),
    setup!("redis-replicated", redis_failover::replicated),
    setup!("redis-redisson", redis::beside_redisson),
    setup!("mysql", sql::mysql),
    setup!("pgbouncer", sql::pgbouncer),
    setup!("postgres", sql::postgres),
    setup!("redis", redis::plain),
    setup!("redis-cache", redis::cache),
    setup!("local", local::launch),
    // An ensemble must answer within an eighth of the lease.
    Setup { needs_idle_cores: true, ..setup!("zookeeper", zookeeper::launch) },
];

impl Setup {
    pub(crate) fn named(name: &str) -> Self {
        Self::from_str(name, false).unwrap()
    }
}

impl ValueEnum for Setup {
    fn value_variants<'a>() -> &'a [Self] {
        SETUPS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreFault {
    /// Every server is killed, and started again with its data.
    Crash,
    RestartEmpty,
    FullMemory,
    FullDisk,
    PoolerRestart,
    /// A replica is promoted while the primary lives.
    Failover,
    /// The primary or leader is killed, and comes back once another has taken over.
    PrimaryCrash,
    /// It is cut off with some of the clients until another has taken over, and a while longer.
    PrimaryCutOff {
        one_way: bool,
    },
    /// A replica is killed, and has to catch up when it is back.
    ReplicaCrash,
    /// A replica or follower is cut off with some of the clients.
    ReplicaCutOff {
        one_way: bool,
    },
    QuorumLoss,
    /// A slot with a busy lock moves to another shard.
    Reshard,
    /// Its source fails over midway.
    CrashInReshard,
}

/// A running store.
#[async_trait(?Send)]
pub(crate) trait Target {
    /// What clients are given. It has no option that trades safety either way.
    fn url(&self) -> String;

    /// Every address that a client may connect to, whether it is told of it or finds it.
    fn addresses(&self) -> Vec<SocketAddr>;

    /// See [`Deployment::contents`](testkit::deployment::Deployment::contents).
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

    fn faults(&self) -> Vec<StoreFault>;

    /// What the store's page allows that fault to do here.
    fn excuses(&self, _fault: StoreFault) -> Vec<Excuse> {
        Vec::new()
    }

    /// Does one of its `faults`, and returns once the store is whole again.
    async fn suffer(&self, fault: StoreFault, scene: Scene);
}
