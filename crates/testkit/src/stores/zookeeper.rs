//! ZooKeeper, and the faults of an ensemble of three.

use std::net::SocketAddr;

use crate::deployment::Deployment;
use crate::wait;
use crate::zookeeper::{Ensemble, Options, Server};
use async_trait::async_trait;
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::time::sleep;

use super::faults::Slow;
use super::{Benchmark, Measured, Peer, Recipe, Scene, Setup, Store, StoreFault, Target, boxed};

pub(super) const STORE: Store = Store {
    feature: "zookeeper",
    title: "ZooKeeper",
    has_server: true,
    has_sessions: true,
    recipes: &[
        Recipe::new("zookeeper", boxed!(|| Server::launch(Options::new()))),
        Recipe::new("zookeeper_ensemble", boxed!(|| Ensemble::launch(Options::new()))),
    ],
    setups: &[
        // A member that is cut off goes on serving for 4 seconds: long enough for its clients'
        // sessions to expire behind its back.
        Setup::new(
            "zookeeper",
            boxed!(|_| Ensemble::launch(Options::new().config("syncLimit=40"))),
        ),
        Setup::mild("zookeeper-frozen", boxed!(|_| Freezing::launch())),
        Setup::mild(
            "zookeeper-slow",
            boxed!(|_| Slow::launch(Server::launch(Options::new().stock_timing()))),
        ),
    ],
    benchmark: Benchmark {
        start: boxed!(|| Server::launch(Options::new().production())),
        held_locks: 10_000,
        waiters: 1_000,
        warms_up_slowly: true,
    },
};

#[async_trait(?Send)]
impl Measured for Server {
    async fn count_requests(&self, work: LocalBoxFuture<'_, ()>) -> Option<u64> {
        let before = self.counter("zk_packets_received").await;
        work.await;
        Some(self.counter("zk_packets_received").await - before)
    }
}

/// An ensemble of which one server at a time is frozen.
struct Freezing(Ensemble);

impl Freezing {
    async fn launch() -> Self {
        Self(Ensemble::launch(Options::new().stock_timing()).await)
    }
}

#[async_trait(?Send)]
impl Target for Freezing {
    fn url(&self) -> String {
        Deployment::url(&self.0)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        Deployment::addresses(&self.0)
    }

    async fn contents(&self) -> Vec<String> {
        Deployment::contents(&self.0).await
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![StoreFault::ReplicaFrozen, StoreFault::PrimaryFrozen]
    }

    async fn suffer(&self, fault: StoreFault, scene: Scene) {
        let servers = self.0.servers();
        let mut frozen = self.0.leader().await;
        if fault == StoreFault::ReplicaFrozen {
            let clients = servers.iter().map(|it| it.counter("zk_num_alive_connections"));
            let clients = join_all(clients).await;
            let followers = (0..servers.len()).filter(|index| *index != frozen);
            frozen = followers.max_by_key(|index| clients[*index]).unwrap();
        }
        servers[frozen].process().pause();
        scene.last().await;
        servers[frozen].process().resume();
        // It says that it serves until it notices that the others went on without it.
        wait::until("all three are in step", || async {
            let leader = self.0.leader().await;
            leader != frozen && servers[leader].counter("zk_synced_followers").await == 2
        })
        .await;
    }
}

#[async_trait(?Send)]
impl Target for Ensemble {
    fn url(&self) -> String {
        Deployment::url(self)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        Deployment::addresses(self)
    }

    async fn contents(&self) -> Vec<String> {
        Deployment::contents(self).await
    }

    fn peers(&self) -> Vec<Peer> {
        vec![Peer::Released, Peer::Curator, Peer::Kazoo]
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![
            StoreFault::Crash,
            StoreFault::QuorumLoss,
            StoreFault::PrimaryCrash,
            StoreFault::PrimaryCutOff { one_way: false },
            StoreFault::ReplicaCutOff { one_way: false },
            StoreFault::ReplicaCutOff { one_way: true },
        ]
    }

    async fn suffer(&self, fault: StoreFault, mut scene: Scene) {
        let all = Deployment::addresses(self);
        let mut partition = None;
        match fault {
            StoreFault::PrimaryCrash => self.kill_leader().await,
            StoreFault::QuorumLoss => self.kill_quorum().await,
            StoreFault::PrimaryCutOff { one_way } => {
                let old = self.leader().await;
                partition = Some(scene.cut_off(&[all[old]], &all, one_way));
                wait::until("another member leads", || async {
                    let mut modes = join_all(self.servers().iter().map(Server::mode)).await;
                    modes.remove(old);
                    modes.contains(&Some("leader".to_owned()))
                })
                .await;
            }
            StoreFault::ReplicaCutOff { one_way } => {
                partition = Some(scene.cut_off(&[all[self.follower().await]], &all, one_way));
                sleep(scene.lease).await;
            }
            _ => self.stop().await,
        }
        scene.last().await;
        drop(partition);
        self.start().await;
    }
}
