//! Redis with one replica for each primary: behind one address, under Sentinel and as a cluster.
//!
//! Each fault begins with the replicas in sync, so no failover may lose an acknowledged write.

use std::cell::Cell;
use std::net::SocketAddr;

use crate::deployment::Deployment;
use crate::network::Network;
use crate::proxy::Direction;
use crate::redis::{Cluster, Options, Sentinel, Server};
use crate::wait;
use async_trait::async_trait;

use super::scene::Endpoint;
use super::{Excuse, Scene, StoreFault, Target};

const FAULTS: [StoreFault; 4] = [
    StoreFault::PrimaryCrash,
    StoreFault::PrimaryCutOff { one_way: false },
    StoreFault::PrimaryCutOff { one_way: true },
    StoreFault::ReplicaCrash,
];

pub(super) async fn replicated(network: &'static Network) -> impl Target {
    let servers = [Server::launch(Options::new()).await, Server::launch(Options::new()).await];
    demote(&servers[1], &servers[0]).await;
    servers[0].wait_for_replicas(1).await;
    let endpoint = Endpoint::new(network, servers[0].address());
    Replicated { servers, primary: Cell::new(0), endpoint }
}

pub(super) async fn sentinel() -> impl Target {
    Sentinel::launch(Options::new().config("appendfsync no"), 1).await
}

pub(super) async fn cluster() -> impl Target {
    Cluster::launch(Options::new(), 1).await
}

/// Clients get a plain `redis://` URL, and know nothing of the failovers.
struct Replicated {
    servers: [Server; 2],
    primary: Cell<usize>,
    endpoint: Endpoint,
}

impl Replicated {
    async fn promote(&self, replica: &Server) {
        replica.run(&["REPLICAOF", "NO", "ONE"]).await;
        replica.run(&["CONFIG", "REWRITE"]).await;
        self.endpoint.point_at(replica.address());
        self.primary.set(1 - self.primary.get());
    }
}

#[async_trait(?Send)]
impl Target for Replicated {
    fn url(&self) -> String {
        self.servers[0].url_through(&[self.endpoint.address])
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.endpoint.address]
    }

    async fn contents(&self) -> Vec<String> {
        self.servers[self.primary.get()].contents().await
    }

    fn faults(&self) -> Vec<StoreFault> {
        FAULTS.into()
    }

    async fn suffer(&self, fault: StoreFault, mut scene: Scene) {
        let [primary, replica] = [0, 1].map(|it| &self.servers[it ^ self.primary.get()]);
        match fault {
            StoreFault::ReplicaCrash => {
                return resync(replica, primary, &scene, primary.wait_for_replicas(1)).await;
            }
            StoreFault::PrimaryCutOff { one_way } => {
                // A primary that hears its replica hang up goes on alone, as it must if that has died.
                let direction = if one_way { Direction::Replies } else { Direction::Both };
                let mut partition =
                    scene.cut_off_in(&[primary.address()], &addresses(&self.servers), direction);
                self.promote(replica).await;
                self.endpoint.keep_stale(&mut partition, primary.address());
                scene.last().await;
                demote(primary, replica).await;
            }
            _ => {
                primary.stop().await;
                self.promote(replica).await;
                scene.last().await;
                primary.start().await;
                demote(primary, replica).await;
            }
        }
        replica.wait_for_replicas(1).await;
    }
}

#[async_trait(?Send)]
impl Target for Sentinel {
    fn url(&self) -> String {
        Deployment::url(self)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        [addresses(self.sentinels()), addresses(self.servers())].concat()
    }

    async fn contents(&self) -> Vec<String> {
        Deployment::contents(self).await
    }

    fn faults(&self) -> Vec<StoreFault> {
        [&FAULTS[..], &[StoreFault::Crash, StoreFault::Failover]].concat()
    }

    async fn suffer(&self, fault: StoreFault, mut scene: Scene) {
        let primary = self.primary().await;
        let replica = self.servers().iter().find(|it| it.address() != primary.address()).unwrap();
        match fault {
            // On busy cores, the sentinels may fail over by themselves meanwhile.
            StoreFault::ReplicaCrash => resync(replica, primary, &scene, self.start()).await,
            StoreFault::PrimaryCutOff { one_way } => {
                let sentinel = scene.rng.choice(self.sentinels()).unwrap();
                let minority = [primary.address(), sentinel.address()];
                let _partition = scene.cut_off(&minority, &Target::addresses(self), one_way);
                wait::until("the replica is promoted", || replica.is_primary()).await;
                scene.last().await;
            }
            StoreFault::Failover => _ = self.fail_over().await,
            StoreFault::PrimaryCrash => {
                self.crash_primary().await;
                scene.last().await;
            }
            _ => scene.crash(self).await,
        }
        self.start().await;
    }
}

#[async_trait(?Send)]
impl Target for Cluster {
    fn url(&self) -> String {
        Deployment::url(self)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        addresses(self.nodes())
    }

    async fn contents(&self) -> Vec<String> {
        Deployment::contents(self).await
    }

    fn faults(&self) -> Vec<StoreFault> {
        let reshards = [StoreFault::Reshard, StoreFault::CrashInReshard];
        [&FAULTS[..], &[StoreFault::Crash, StoreFault::Failover], &reshards].concat()
    }

    fn excuses(&self, fault: StoreFault) -> Vec<Excuse> {
        // Holders whose keys had moved lose their locks.
        if fault == StoreFault::CrashInReshard { vec![Excuse::TicketLost] } else { Vec::new() }
    }

    async fn suffer(&self, fault: StoreFault, mut scene: Scene) {
        let key = *scene.rng.choice(scene.busy_names).unwrap();
        let (primary, replica) = self.shard_of(key).await;
        match fault {
            StoreFault::ReplicaCrash => {
                resync(replica, primary, &scene, primary.wait_for_replicas(1)).await;
            }
            StoreFault::PrimaryCutOff { one_way } => {
                let _partition =
                    scene.cut_off(&[primary.address()], &addresses(self.nodes()), one_way);
                wait::until("the replica is promoted", || replica.is_primary()).await;
                scene.last().await;
            }
            StoreFault::Reshard => {
                // It stalls with the lock's keys split between the shards.
                let migration = self.begin_migration(key).await;
                migration.move_key().await;
                scene.last().await;
                migration.finish().await;
            }
            StoreFault::CrashInReshard => {
                let migration = self.begin_migration(key).await;
                while migration.move_key().await {}
                primary.wait_for_replicas(1).await;
                self.crash_primary(key).await;
                scene.last().await;
                // It follows whoever takes its last slot, which must not be the other shard.
                primary.start().await;
                wait::until("the old primary steps down", || async { !primary.is_primary().await })
                    .await;
                migration.finish_at_target().await;
            }
            StoreFault::Failover => _ = self.fail_over(key).await,
            StoreFault::PrimaryCrash => {
                self.crash_primary(key).await;
                scene.last().await;
            }
            _ => scene.crash(self).await,
        }
        self.start().await;
        self.cancel_imports().await;
    }
}

/// Restarts a replica, whose primary then takes some seconds to send it all the data.
async fn resync(replica: &Server, primary: &Server, scene: &Scene, is_whole: impl Future) {
    primary.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "2"]).await;
    scene.crash(replica).await;
    is_whole.await;
    primary.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "0"]).await;
}

async fn demote(server: &Server, primary: &Server) {
    server.run(&["REPLICAOF", "127.0.0.1", &primary.address().port().to_string()]).await;
    server.run(&["CONFIG", "REWRITE"]).await;
}

fn addresses(servers: &[Server]) -> Vec<SocketAddr> {
    servers.iter().map(Server::address).collect()
}
