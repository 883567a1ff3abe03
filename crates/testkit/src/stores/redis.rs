//! Redis, and the faults of a single server.

use std::net::SocketAddr;

use crate::deployment::Deployment;
use crate::redis::{Cluster, Layout, Monitor, Options, Sentinel, Server};
use async_trait::async_trait;

use super::faults::Slow;
use super::{Benchmark, Excuse, Measured, Peer, Recipe, Scene, Setup, Store, StoreFault, Target};
use super::{boxed, redis_failover as failover};
use futures_util::future::LocalBoxFuture;

const MEMORY_BYTES: usize = 64 << 20;

macro_rules! recipe {
    ($name:literal, $layout:ident, $start:ident) => {
        Recipe {
            refuses_detached_readers: matches!(Layout::$layout, Layout::Redisson),
            ..Recipe::new($name, || Box::pin(async { Layout::$layout.wrap($start().await) }))
        }
    };
}

pub(super) const STORE: Store = Store {
    feature: "redis",
    title: "Redis",
    has_server: true,
    has_sessions: false,
    recipes: &[
        recipe!("redis", Plain, single),
        recipe!("redis_redisson", Redisson, single),
        recipe!("redis_sentinel", Plain, sentinel).unproxyable(),
        recipe!("redis_sentinel_redisson", Redisson, sentinel).unproxyable(),
        recipe!("redis_cluster", Plain, cluster).unproxyable(),
        // Redisson's keys for such a name fall in different slots.
        Recipe {
            refuses_stray_braces: true,
            ..recipe!("redis_cluster_redisson", Redisson, cluster).unproxyable()
        },
    ],
    setups: &[
        Setup::new("redis-cluster", boxed!(|_| failover::cluster())),
        Setup::new("redis-sentinel", boxed!(|_| failover::sentinel())),
        Setup::new("redis-replicated", boxed!(|network| failover::replicated(network))),
        Setup::new("redis-redisson", boxed!(|_| beside(Peer::Redisson, Layout::Redisson))),
        Setup::new("redis", boxed!(|_| beside(Peer::RedisPy, Layout::Plain))),
        Setup::new("redis-cache", boxed!(|_| Single::launch(Layout::Plain, true, Vec::new()))),
        Setup::mild("redis-slow", boxed!(|_| Slow::launch(single()))),
    ],
    benchmark: Benchmark {
        start: boxed!(|| Server::launch(Options::new().volatile())),
        held_locks: 100_000,
        waiters: 10_000,
        warms_up_slowly: false,
    },
};

async fn single() -> Server {
    Server::launch(Options::new()).await
}

async fn sentinel() -> Sentinel {
    Sentinel::launch(Options::new(), 1).await
}

async fn cluster() -> Cluster {
    Cluster::launch(Options::new(), 0).await
}

async fn beside(peer: Peer, layout: Layout) -> Single {
    Single::launch(layout, false, vec![Peer::Released, peer]).await
}

#[async_trait(?Send)]
impl Measured for Server {
    async fn count_requests(&self, work: LocalBoxFuture<'_, ()>) -> Option<u64> {
        let mut monitor = Monitor::start(self).await;
        work.await;
        Some(monitor.commands().await.len() as u64)
    }
}

struct Single {
    server: Server,
    layout: Layout,
    /// A cache keeps nothing on disk, and evicts when it is full.
    is_cache: bool,
    peers: Vec<Peer>,
}

impl Single {
    async fn launch(layout: Layout, is_cache: bool, peers: Vec<Peer>) -> Self {
        // A server that syncs every write is trusted at once after a start, so it must not start empty.
        let mut options = Options::new().config("appendfsync no");
        if is_cache {
            options = options.volatile().config("maxmemory-policy volatile-lru");
        }
        let server = Server::launch(options.config(format!("maxmemory {MEMORY_BYTES}"))).await;
        Self { server, layout, is_cache, peers }
    }
}

#[async_trait(?Send)]
impl Target for Single {
    fn url(&self) -> String {
        self.layout.url(&self.server.url())
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.server.addresses()
    }

    async fn contents(&self) -> Vec<String> {
        self.server.contents().await
    }

    fn is_token_counter(&self, line: &str) -> bool {
        self.layout == Layout::Redisson && line.starts_with("key redisson_lock_token:")
    }

    fn peers(&self) -> Vec<Peer> {
        self.peers.clone()
    }

    fn faults(&self) -> Vec<StoreFault> {
        let crash = (!self.is_cache).then_some(StoreFault::Crash);
        [StoreFault::RestartEmpty, StoreFault::FullMemory].into_iter().chain(crash).collect()
    }

    fn excuses(&self, fault: StoreFault) -> Vec<Excuse> {
        match fault {
            StoreFault::RestartEmpty => {
                vec![Excuse::TicketLost, Excuse::RecordLost, Excuse::PeerAdmitted]
            }
            StoreFault::FullMemory if self.is_cache => vec![Excuse::TicketLost],
            _ => Vec::new(),
        }
    }

    async fn suffer(&self, fault: StoreFault, scene: Scene) {
        match fault {
            StoreFault::RestartEmpty => self.server.restart_empty().await,
            StoreFault::FullMemory => {
                // It has no expiry, so a cache evicts everything else and is still full.
                self.server.run(&["SETRANGE", "filler", &MEMORY_BYTES.to_string(), "x"]).await;
                scene.last().await;
                self.server.run(&["DEL", "filler"]).await;
            }
            _ => scene.crash(&self.server).await,
        }
    }
}
