//! Redis and Valkey: one server, Sentinel or Cluster, in the plain layout or Redisson's.
//!
//! The queues are run by the scripts in `lua/`. Requests pass from here through `router` and
//! `topology` to a `node` and its `connection`. A node's `health` says whether its grants count,
//! and its `replication` whether they wait for a replica. In the background, `discovery` follows the
//! primaries, `monitor` checks those in use, and `listener` hears of grants.
//! docs/internals/redis.md says why this is safe, and docs/formats/redis.md what is stored.

mod ack_count;
mod checks;
mod cluster_nodes;
mod connection;
mod diagnose;
mod dialer;
mod discovery;
mod error;
mod health;
mod info;
mod inspect;
mod keys;
mod listener;
mod migration;
mod monitor;
mod node;
mod ping;
mod records;
mod replication;
mod router;
mod scripts;
mod sentinel;
mod settings;
mod tickets;
mod topology;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::Notify;

use self::connection::Task;
use self::listener::Listener;
use self::node::Common;
use self::settings::Settings;
use self::topology::Topology;
use super::{
    Capabilities, Context, Extent, Identity, MAX_RECORD_BYTES, Queue, Record, RecordReply,
    RecordRequest, Renewal, Request, Standing, Store, StoreUrl,
};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;

struct Redis {
    topology: Arc<Topology>,
    listener: Arc<Listener>,
    /// Discovery and the listener, which start with the first call.
    tasks: OnceLock<Vec<Task>>,
    identity: Identity,
}

pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let Context { identity, lease, events, access } = context;
    let settings = Settings::parse(url, access)?;
    let common = Common { settings, lease, events, stale_routes: Notify::new() };
    let topology = Arc::new(Topology::new(common));
    let listener = Arc::new(Listener::new(topology.clone(), identity.client));
    Ok(Arc::new(Redis { topology, listener, tasks: OnceLock::new(), identity }))
}

impl Redis {
    /// Waits until the primaries are known.
    async fn started(&self) -> Result<&Self> {
        self.tasks.get_or_init(|| {
            let discovery = Task::spawn(discovery::follow(self.topology.clone()));
            vec![discovery, Task::spawn(self.listener.clone().listen())]
        });
        self.topology.discovered().await.map(|()| self)
    }

    fn shard_of_key(&self, key: &str) -> u32 {
        if !self.topology.is_cluster() {
            return 0;
        }
        self.topology.node_for(keys::slot(key)).map_or(0, |node| node.number)
    }
}

#[async_trait]
impl Store for Redis {
    fn kind(&self) -> &'static str {
        "redis"
    }

    /// A script blocks the server, so batches end at a few milliseconds' work. Several are in
    /// flight, so that a request need not sit out another's round trip. No server can be set to
    /// take less than 1 MiB in a request.
    fn capabilities(&self) -> Capabilities {
        Capabilities { batch: 128, renewals: 1000, in_flight: 4, record_bytes: MAX_RECORD_BYTES }
    }

    fn shard(&self, name: &Name) -> u32 {
        self.shard_of_key(name.as_str())
    }

    fn record_shard(&self, name: &Name) -> u32 {
        self.shard_of_key(&keys::record(name))
    }

    async fn ping(&self) -> Result<()> {
        self.started().await?;
        let subscribed = self.listener.first_attempt().map(Ok);
        tokio::try_join!(ping::ping(&self.topology), subscribed).map(drop)
    }

    async fn time(&self) -> Result<SystemTime> {
        ping::time(&self.started().await?.topology).await
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        Ok(self.started().await?.apply_requests(batch).await)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        Ok(self.started().await?.renew_leases(batch).await)
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        Ok(self.started().await?.exchange_records(batch).await)
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.started().await?.inspect_one(name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        self.started().await?.list_queues(prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        self.started().await?.list_records(prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.started().await?.break_holder("revoke", name, handle).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.started().await?.break_holder("evict", name, handle).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.ping().await?;
        self.examine().await
    }

    async fn close(&self) {
        self.tasks.get_or_init(Vec::new).iter().for_each(Task::stop);
        self.topology.close();
    }
}
