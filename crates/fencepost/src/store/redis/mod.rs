//! Redis and Valkey: one server, Sentinel or Cluster, in the plain layout or Redisson's.
//!
//! The queues are run by the scripts in `lua/`. Requests pass from here through `router` and
//! `topology` to a `node` and its `connection`. A node's `health` says whether its grants count,
//! and its `replication` whether they wait for a replica. In the background, `discovery` follows the
//! primaries, `monitor` looks at those in use, and `listener` hears of grants. docs/manual/redis.md
//! describes what is stored.

mod ack_count;
mod checks;
mod cluster_nodes;
mod connection;
mod diagnose;
mod discovery;
mod error;
mod health;
mod info;
mod inspect;
mod keys;
mod listener;
mod monitor;
mod node;
mod records;
mod replication;
mod router;
mod scripts;
mod sentinel;
mod settings;
mod tickets;
mod tls;
mod topology;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Notify;

use self::connection::Task;
use self::listener::Listener;
use self::node::Common;
use self::router::Router;
use self::settings::Settings;
use self::topology::Topology;
use super::{
    Capabilities, Context, Extent, Identity, Queue, Record, RecordReply, RecordRequest, Renewal,
    Request, Standing, Store, StoreUrl,
};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;

struct Redis {
    router: Router,
    listener: Listener,
    discovery: Option<Task>,
    identity: Identity,
}

pub(super) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let Context { identity, lease, events, .. } = context;
    let settings = Settings::parse(url)?;
    let common = Common { settings, lease, events: events.clone(), doubt: Notify::new() };
    let topology = Arc::new(Topology::new(common));
    let discovery = discovery::start(&topology).await?;
    if topology.is_cluster() {
        keys::prepare_slot_tags();
    }
    let listener = async { Ok(Listener::start(topology.clone(), events, identity.client).await) };
    let ((), listener) = tokio::try_join!(discovery::greet(&topology), listener)?;
    Ok(Arc::new(Redis { router: Router::new(topology), listener, discovery, identity }))
}

impl Redis {
    fn topology(&self) -> &Topology {
        &self.router.topology
    }

    fn shard_of_key(&self, key: &str) -> u32 {
        if !self.topology().is_cluster() {
            return 0;
        }
        let node = self.topology().node_for(keys::slot(key));
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        node.map_or(0, |node| hasher.hash_one(&node.address) as u32)
    }
}

#[async_trait]
impl Store for Redis {
    fn kind(&self) -> &'static str {
        "redis"
    }

    /// A script blocks the server, so batches end at a few milliseconds' work. Several are in
    /// flight, so that a request need not sit out another's round trip.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            batch: 128,
            renewals: 1000,
            in_flight: 4,
            record_bytes: crate::store::MAX_RECORD_BYTES,
        }
    }

    fn shard(&self, name: &Name) -> u32 {
        self.shard_of_key(name.as_str())
    }

    fn record_shard(&self, name: &Name) -> u32 {
        self.shard_of_key(&keys::record(name))
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        Ok(self.apply_requests(batch).await)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        Ok(self.renew_leases(batch).await)
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        Ok(self.exchange_records(batch).await)
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.inspect_one(name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        self.list_queues(prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        self.list_records(prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.break_holder("revoke", name, handle).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.break_holder("evict", name, handle).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.examine().await
    }

    async fn close(&self) {
        self.discovery.iter().for_each(Task::stop);
        self.listener.stop();
        let nodes = self.topology().nodes();
        self.topology().close();
        for node in nodes {
            node.state().watch = None;
            node.opener.stop().await;
        }
    }
}

/// The same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
