//! An ensemble of three ZooKeeper servers.

use std::net::SocketAddr;

use async_trait::async_trait;
use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::network::Network;
use testkit::wait;
use testkit::zookeeper::{Ensemble, Options, Server};
use tokio::time::sleep;

use super::{Scene, StoreFault, Target};
use crate::history::{LEASE, Peer};

/// A member that is cut off goes on serving for 4 seconds: long enough for its clients' sessions
/// to expire behind its back.
pub(super) async fn launch(_: &Network) -> impl Target + use<> {
    Ensemble::launch(Options::new().config("syncLimit=40")).await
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
                sleep(LEASE).await;
            }
            _ => self.stop().await,
        }
        scene.last().await;
        drop(partition);
        self.start().await;
    }
}
