//! A cluster of three shards.

use std::net::SocketAddr;

use async_trait::async_trait;
use futures_util::future::join_all;

use super::options::{ADMIN, Options};
use super::server::{Server, major_version, start_all, stop_all};
use crate::deployment::Deployment;
use crate::{process, wait};

const SHARDS: usize = 3;
const SLOTS: usize = 16384;

/// It fails over by itself once a primary has been silent for 3 seconds. While one shard is
/// down, the others serve.
pub struct Cluster {
    nodes: Vec<Server>,
}

/// A slot on its way from one shard to another.
pub struct Migration<'a> {
    cluster: &'a Cluster,
    slot: String,
    source: &'a Server,
    target: &'a Server,
}

/// One line of `CLUSTER NODES`.
struct Member {
    port: u16,
    primary_id: Option<String>,
    slots: Vec<(u16, u16)>,
}

impl Cluster {
    /// Starts it with this many replicas for each primary, and waits until it serves.
    pub async fn launch(options: Options, replicas: usize) -> Self {
        let options = options
            .config("cluster-enabled yes")
            .config("cluster-node-timeout 3000")
            .config("cluster-require-full-coverage no")
            .config("cluster-replica-validity-factor 0")
            // Replicas stay in their shards. With `cluster-allow-replica-migration no`, an old
            // primary that hears of its slots' new owner in two steps would never follow it.
            .config("cluster-migration-barrier 99");
        let options = &options;
        let launch = |_| async move {
            // Redis 6 always has its bus 10,000 ports higher.
            if major_version() < 7 {
                let node = Server::launch(options.clone()).await;
                let bus = node.address().port() + 10_000;
                return (node, bus);
            }
            let bus = process::free_port();
            (Server::launch(options.clone().config(format!("cluster-port {bus}"))).await, bus)
        };
        let launched = join_all((0..SHARDS * (1 + replicas)).map(launch)).await;
        let (nodes, buses): (Vec<_>, Vec<_>) = launched.into_iter().unzip();
        for (shard, primary) in nodes[..SHARDS].iter().enumerate() {
            let slots: Vec<_> = (shard * SLOTS / SHARDS..(shard + 1) * SLOTS / SHARDS).collect();
            let add = redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).take();
            add.exec_async(&mut primary.connection().await.unwrap()).await.unwrap();
            primary.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(shard + 1).to_string()]).await;
        }
        // Introducing every pair is quicker than gossip.
        for (index, node) in nodes.iter().enumerate() {
            for (other, bus) in nodes.iter().zip(&buses).take(index) {
                let port = other.address().port().to_string();
                node.run(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus.to_string()]).await;
            }
        }
        for (index, replica) in nodes.iter().enumerate().skip(SHARDS) {
            let follow = ["CLUSTER", "REPLICATE", &id(&nodes[index % SHARDS]).await];
            let accepted = || async { replica.try_call::<String>(&follow).await.is_ok() };
            wait::until("a replica knows its primary", accepted).await;
        }
        let this = Self { nodes };
        this.start().await;
        this
    }

    /// Every node, in an order that never changes.
    pub fn nodes(&self) -> &[Server] {
        &self.nodes
    }

    /// The running nodes that take themselves for primaries.
    pub async fn primaries(&self) -> Vec<&Server> {
        let roles = join_all(self.nodes.iter().map(Server::is_primary)).await;
        self.nodes.iter().zip(roles).filter_map(|(node, is)| is.then_some(node)).collect()
    }

    /// The slot of a key.
    pub async fn slot(&self, key: &str) -> u16 {
        self.running().next().unwrap().call(&["CLUSTER", "KEYSLOT", key]).await
    }

    /// The primary that serves a key, once the running nodes agree on it.
    pub async fn primary_of(&self, key: &str) -> &Server {
        let slot = self.slot(key).await;
        wait::until_some("the nodes agree on a slot's primary", || self.agreed_owner(slot)).await
    }

    /// The primary that serves a key, and a running replica of it, once the primary knows of one.
    pub async fn shard_of(&self, key: &str) -> (&Server, &Server) {
        wait::until_some("the primary knows its replica", || async {
            let primary = self.primary_of(key).await;
            let (primary_id, members) = (Some(id(primary).await), members(primary).await);
            let mut replicas = members.iter().filter(|member| member.primary_id == primary_id);
            let running =
                |it: &Member| self.running().find(|node| node.address().port() == it.port);
            Some((primary, replicas.find_map(running)?))
        })
        .await
    }

    /// Has a key's primary hand over to its replica, which loses nothing. Returns the new primary.
    pub async fn fail_over(&self, key: &str) -> &Server {
        let (old, replica) = self.shard_of(key).await;
        replica.run(&["CLUSTER", "FAILOVER"]).await;
        self.successor_of(old, key).await
    }

    /// Kills a key's primary, and returns the one that the cluster elects.
    /// [`start`](Self::start) brings the old one back as a replica.
    pub async fn crash_primary(&self, key: &str) -> &Server {
        let old = self.primary_of(key).await;
        old.stop().await;
        self.successor_of(old, key).await
    }

    /// Moves a key's slot to another shard.
    pub async fn reshard(&self, key: &str) {
        self.begin_migration(key).await.finish().await;
    }

    /// Marks a key's slot as moving to another shard, and moves no key yet.
    pub async fn begin_migration(&self, key: &str) -> Migration<'_> {
        let (slot, source) = (self.slot(key).await.to_string(), self.primary_of(key).await);
        let mut others = self.primaries().await.into_iter();
        let target = others.find(|node| node.address() != source.address()).unwrap();
        target.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &id(source).await]).await;
        delete_leftovers(target, &slot).await;
        source.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &id(target).await]).await;
        Migration { cluster: self, slot, source, target }
    }

    /// Ends every import, as an operator would when no slot is meant to be moving.
    ///
    /// A node that restarts with leftovers of a slot marks it as importing, and so misses the next
    /// failover of its owner.
    pub async fn cancel_imports(&self) {
        for node in self.primaries().await {
            let table: String = node.call(&["CLUSTER", "NODES"]).await;
            for (slot, _) in table.split('[').skip(1).filter_map(|it| it.split_once("-<-")) {
                node.run(&["CLUSTER", "SETSLOT", slot, "STABLE"]).await;
            }
        }
    }

    fn running(&self) -> impl Iterator<Item = &Server> {
        self.nodes.iter().filter(|node| node.is_running())
    }

    async fn successor_of(&self, old: &Server, key: &str) -> &Server {
        let slot = self.slot(key).await;
        wait::until_some("the cluster promotes a replica", || async {
            self.agreed_owner(slot).await.filter(|new| new.address() != old.address())
        })
        .await
    }

    async fn agreed_owner(&self, slot: u16) -> Option<&Server> {
        let serves = |member: &&Member| member.slots.iter().any(|(a, z)| (a..=z).contains(&&slot));
        let mut ports = Vec::new();
        for node in self.running() {
            // A node ignores all news of a slot that it is importing.
            if !node.call::<String>(&["CLUSTER", "NODES"]).await.contains(&format!("[{slot}-<-")) {
                ports.push(members(node).await.iter().find(serves)?.port);
            }
        }
        self.nodes.iter().find(|node| ports.iter().all(|port| *port == node.address().port()))
    }

    /// Whether `node` serves, and tells clients of every slot and every replica.
    async fn is_settled(&self, node: &Server) -> bool {
        let state: String = node.call(&["CLUSTER", "INFO"]).await;
        // Each range has its two ends, and then its nodes.
        let ranges: Vec<Vec<redis::Value>> = node.call(&["CLUSTER", "SLOTS"]).await;
        state.contains("cluster_state:ok")
            && state.contains(&format!("cluster_slots_ok:{SLOTS}"))
            && ranges.iter().all(|range| range.len() == 2 + self.nodes.len() / SHARDS)
    }
}

impl Migration<'_> {
    /// The primary that the slot moves to.
    pub fn target(&self) -> &Server {
        self.target
    }

    /// Moves one of the slot's keys, and answers whether there was one.
    pub async fn move_key(&self) -> bool {
        let keys: Vec<Vec<u8>> =
            self.source.call(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "1"]).await;
        let Some(key) = keys.first() else { return false };
        self.move_named(key).await;
        true
    }

    /// Moves this key of the slot.
    pub async fn move_named(&self, key: &[u8]) {
        let mut migrate = redis::cmd("MIGRATE");
        migrate.arg("127.0.0.1").arg(self.target.address().port()).arg(key).arg(0).arg(30_000);
        migrate.arg(&["AUTH2", ADMIN, ADMIN]);
        migrate.exec_async(&mut self.source.connection().await.unwrap()).await.unwrap();
    }

    /// Moves the other keys, and hands the slot over, also if its source has failed over.
    pub async fn finish(mut self) {
        let slot = self.slot.parse().unwrap();
        self.source =
            wait::until_some("the slot has an owner", || self.cluster.agreed_owner(slot)).await;
        while self.move_key().await {}
        let hand_over = ["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.target).await];
        self.target.run(&hand_over).await;
        self.source.run(&hand_over).await;
        self.wait_for_agreement().await;
    }

    /// Has the target take the slot with the keys that it has. The source drops any others.
    pub async fn finish_at_target(self) {
        self.target.run(&["CLUSTER", "SETSLOT", &self.slot, "NODE", &id(self.target).await]).await;
        self.wait_for_agreement().await;
    }

    async fn wait_for_agreement(&self) {
        let slot = self.slot.parse().unwrap();
        wait::until("the nodes learn of the slot's move", || async {
            let owner = self.cluster.agreed_owner(slot).await;
            owner.is_some_and(|owner| owner.address() == self.target.address())
        })
        .await;
    }
}

/// Empties a slot that `node` is importing. Keys that Redis 7.0 dropped as it gave the slot up can
/// come back with a restart or a failover, and would collide with those that move in.
async fn delete_leftovers(node: &Server, slot: &str) {
    let keys: Vec<Vec<u8>> = node.call(&["CLUSTER", "GETKEYSINSLOT", slot, "100000"]).await;
    let mut connection = node.connection().await.unwrap();
    for key in keys {
        redis::pipe().cmd("ASKING").del(key).exec_async(&mut connection).await.unwrap();
    }
}

async fn id(node: &Server) -> String {
    node.call(&["CLUSTER", "MYID"]).await
}

/// The cluster as `node` sees it.
async fn members(node: &Server) -> Vec<Member> {
    let table: String = node.call(&["CLUSTER", "NODES"]).await;
    table.lines().map(Member::parse).collect()
}

impl Member {
    /// `ID IP:PORT@BUS FLAGS PRIMARY PING PONG EPOCH LINK SLOTS...`
    fn parse(line: &str) -> Self {
        let fields: Vec<_> = line.split(' ').collect();
        // A slot in migration is listed once more, in brackets, which do not parse.
        let range = |text: &&str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            first.parse().ok().zip(last.parse().ok())
        };
        Self {
            port: fields[1].split([':', '@']).nth(1).unwrap().parse().unwrap(),
            primary_id: (fields[3] != "-").then(|| fields[3].to_owned()),
            slots: fields[8..].iter().filter_map(range).collect(),
        }
    }
}

#[async_trait]
impl Deployment for Cluster {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.nodes[..SHARDS].iter().map(Server::address).collect()
    }

    fn url_through(&self, addresses: &[SocketAddr]) -> String {
        self.nodes[0].options().url("+cluster", addresses, "")
    }

    async fn stop(&self) {
        stop_all(&self.nodes).await;
    }

    async fn start(&self) {
        start_all(&self.nodes).await;
        for node in &self.nodes {
            wait::until("the cluster settles", || self.is_settled(node)).await;
        }
        for primary in self.primaries().await {
            primary.wait_for_replicas(self.nodes.len() / SHARDS - 1).await;
        }
    }

    async fn contents(&self) -> Vec<String> {
        join_all(self.primaries().await.into_iter().map(Server::contents)).await.concat()
    }
}
