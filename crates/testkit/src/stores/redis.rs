//! One Redis server.

use std::net::SocketAddr;

use async_trait::async_trait;
use testkit::deployment::Deployment;
use testkit::network::Network;
use testkit::redis::{Layout, Options, Server};

use super::{Scene, StoreFault, Target};
use crate::history::{Excuse, Peer};

const MEMORY_BYTES: usize = 64 << 20;

pub(super) async fn plain(_: &Network) -> impl Target + use<> {
    Single::launch(Layout::Plain, false, vec![Peer::Released, Peer::RedisPy]).await
}

pub(super) async fn beside_redisson(_: &Network) -> impl Target + use<> {
    Single::launch(Layout::Redisson, false, vec![Peer::Released, Peer::Redisson]).await
}

pub(super) async fn cache(_: &Network) -> impl Target + use<> {
    Single::launch(Layout::Plain, true, Vec::new()).await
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
