//! A primary and its replicas under three Sentinels.

use std::net::SocketAddr;

use async_trait::async_trait;
use futures_util::future::join_all;

use super::options::{ADMIN, Options};
use super::replicated::Replicated;
use super::server::{Server, major_version, start_all, stop_all};
use crate::deployment::Deployment;
use crate::wait;

/// The Sentinels fail over by themselves once the primary has been silent for 3 seconds.
/// They share the servers' TLS, and ask for no password.
pub struct Sentinel {
    sentinels: Vec<Server>,
    servers: Vec<Server>,
}

impl Sentinel {
    /// What the Sentinels call the primary.
    pub const NAME: &str = "main";

    /// Starts them, and waits until they could fail over.
    pub async fn launch(options: Options, replicas: usize) -> Self {
        let servers = Replicated::launch(options.clone(), replicas).await.into_servers();
        let (name, port) = (Self::NAME, servers[0].address().port());
        let watch = options
            .for_sentinel()
            .config(format!("sentinel monitor {name} 127.0.0.1 {port} 2"))
            .config(format!("sentinel auth-user {name} {ADMIN}"))
            .config(format!("sentinel auth-pass {name} {ADMIN}"))
            .config(format!("sentinel sentinel-user {ADMIN}"))
            .config(format!("sentinel sentinel-pass {ADMIN}"))
            .config(format!("sentinel down-after-milliseconds {name} 3000"))
            .config(format!("sentinel failover-timeout {name} 4000"));
        let sentinels = join_all((0..3).map(|_| Server::launch_sentinel(watch.clone()))).await;
        let this = Self { sentinels, servers };
        this.start().await;
        this
    }

    /// The Sentinels.
    pub fn sentinels(&self) -> &[Server] {
        &self.sentinels
    }

    /// The primary and the replicas, in an order that never changes.
    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    /// The primary, once the running Sentinels agree on one.
    pub async fn primary(&self) -> &Server {
        wait::until_some("the Sentinels agree on the primary", || self.agreed_primary()).await
    }

    /// Has a replica promoted while the primary lives, and returns the new primary. For a
    /// moment the old one still takes writes, which are lost.
    pub async fn fail_over(&self) -> &Server {
        let old = self.primary().await;
        wait::until("a Sentinel starts a failover", || async {
            let sentinel = self.running_sentinels().next().unwrap();
            sentinel.try_call::<String>(&["SENTINEL", "FAILOVER", Self::NAME]).await.is_ok()
        })
        .await;
        self.successor_of(old).await
    }

    /// Kills the primary, and returns the one that the Sentinels elect. [`start`](Self::start)
    /// brings the old one back as a replica.
    pub async fn crash_primary(&self) -> &Server {
        let old = self.primary().await;
        old.stop().await;
        self.successor_of(old).await
    }

    /// Waits until the Sentinels agree on another primary than `old`.
    pub async fn successor_of(&self, old: &Server) -> &Server {
        wait::until_some("the Sentinels promote a replica", || async {
            self.agreed_primary().await.filter(|new| new.address() != old.address())
        })
        .await
    }

    fn running_sentinels(&self) -> impl Iterator<Item = &Server> {
        self.sentinels.iter().filter(|sentinel| sentinel.is_running())
    }

    async fn agreed_primary(&self) -> Option<&Server> {
        let mut ports = Vec::new();
        for sentinel in self.running_sentinels() {
            let question = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::NAME];
            ports.push(sentinel.call::<(String, u16)>(&question).await.1);
        }
        self.servers.iter().find(|server| ports.iter().all(|port| *port == server.address().port()))
    }

    /// Whether all the replicas are up to date with one primary, and every Sentinel knows everyone.
    async fn is_whole(&self) -> bool {
        let Some(primary) = self.agreed_primary().await else { return false };
        let replicas = self.servers.len() - 1;
        let expected =
            format!("status=ok,address={},slaves={replicas},sentinels=3", primary.address());
        for sentinel in &self.sentinels {
            if !sentinel.info("master0").await.is_some_and(|line| line.ends_with(&expected)) {
                return false;
            }
        }
        primary.has_replicas(replicas).await
    }
}

#[async_trait]
impl Deployment for Sentinel {
    fn addresses(&self) -> Vec<SocketAddr> {
        self.sentinels.iter().map(Server::address).collect()
    }

    fn url_through(&self, addresses: &[SocketAddr]) -> String {
        self.servers[0].options().url("+sentinel", addresses, &format!("/{}", Self::NAME))
    }

    async fn stop(&self) {
        stop_all(&self.sentinels).await;
        stop_all(&self.servers).await;
    }

    async fn start(&self) {
        start_all(&self.servers).await;
        start_all(&self.sentinels).await;
        for sentinel in self.sentinels.iter().filter(|_| major_version() >= 7) {
            // At the usual 10 and 2 seconds, most of a test would be spent on their gossip.
            let brisk = ["SENTINEL", "DEBUG", "info-period", "500", "publish-period", "300"];
            sentinel.run(&brisk).await;
        }
        wait::until("the Sentinels know every server", || self.is_whole()).await;
    }

    async fn contents(&self) -> Vec<String> {
        self.primary().await.contents().await
    }
}
