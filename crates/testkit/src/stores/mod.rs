//! Every store, as the behaviour suite, the command's tests, torture and the benchmarks see it.
//!
//! A new store is a file here and a line in [`STORES`]. Those suites ask an entry what it can do.

mod faults;
mod local;
mod redis;
mod redis_failover;
mod scene;
mod sql;
mod zookeeper;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, LocalBoxFuture};

pub use self::faults::{Excuse, Peer, Setup, StoreFault, Target};
pub use self::scene::Scene;
use crate::deployment::Deployment;

/// All but `memory:`, which only the library can make.
pub const STORES: &[Store] =
    &[redis::STORE, zookeeper::STORE, sql::POSTGRES, sql::MYSQL, local::STORE];

/// One kind of store.
pub struct Store {
    /// The library's cargo feature for it.
    pub feature: &'static str,
    /// Its name in prose.
    pub title: &'static str,
    /// Whether it has a server, and so a clock of its own and a package to install.
    pub has_server: bool,
    /// Whether a ticket ends with its client's session, so that it cannot be detached.
    pub has_sessions: bool,
    /// What the behaviour suite runs on. The first is the plainest.
    pub recipes: &'static [Recipe],
    /// What torture runs on.
    pub setups: &'static [Setup],
    /// What the benchmarks run on.
    pub benchmark: Benchmark,
}

/// How to start one kind of deployment.
#[derive(Clone, Copy)]
pub struct Recipe {
    /// Its name in test names, such as `redis` or `pgbouncer`.
    pub name: &'static str,
    /// Whether all of a client's traffic goes to the addresses in its URL. If it finds other
    /// servers by itself, as with Sentinel and Cluster, a proxy cannot cut it off.
    pub proxyable: bool,
    /// Whether it refuses a name with a brace that is not part of a hash tag.
    pub refuses_stray_braces: bool,
    /// Whether it refuses to detach a read lock.
    pub refuses_detached_readers: bool,
    /// Starts a fresh one, or panics with the name of the package that is missing.
    pub start: fn() -> BoxFuture<'static, Box<dyn Deployment>>,
}

/// How a store is measured.
pub struct Benchmark {
    /// Starts a server with the durability that it has by default.
    pub start: fn() -> BoxFuture<'static, Box<dyn Measured>>,
    /// How many locks one client is to hold.
    pub held_locks: usize,
    /// How many waiters make a long queue.
    pub waiters: usize,
    /// Whether the server takes seconds of work to reach its pace.
    pub warms_up_slowly: bool,
}

/// A deployment under a benchmark.
#[async_trait(?Send)]
pub trait Measured: Deployment {
    /// Runs `work`, and gives the server's count of requests meanwhile. A server that keeps no
    /// count does neither.
    async fn count_requests(&self, _work: LocalBoxFuture<'_, ()>) -> Option<u64> {
        None
    }
}

impl Store {
    /// The store with this cargo feature.
    pub fn named(feature: &str) -> &'static Self {
        let store = STORES.iter().find(|store| store.feature == feature);
        store.unwrap_or_else(|| panic!("no store has the feature {feature}"))
    }

    /// Starts its plainest deployment.
    pub async fn start(&self) -> Box<dyn Deployment> {
        (self.recipes[0].start)().await
    }
}

impl Recipe {
    /// One that a proxy can stand before, and that refuses nothing.
    pub const fn new(
        name: &'static str,
        start: fn() -> BoxFuture<'static, Box<dyn Deployment>>,
    ) -> Self {
        Self {
            name,
            proxyable: true,
            refuses_stray_braces: false,
            refuses_detached_readers: false,
            start,
        }
    }

    /// One that no proxy can stand before.
    pub const fn unproxyable(self) -> Self {
        Self { proxyable: false, ..self }
    }
}

/// Makes a `start` or `launch` function of an expression that gives a future of the servers.
macro_rules! boxed {
    (|$argument:pat_param| $servers:expr) => {
        |$argument| Box::pin(async move { Box::new($servers.await) as _ })
    };
    (|| $servers:expr) => {
        || Box::pin(async move { Box::new($servers.await) as _ })
    };
}
use boxed;
