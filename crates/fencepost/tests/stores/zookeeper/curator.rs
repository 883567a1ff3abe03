//! Sharing locks with real Curator, in each version that `interop/curator/variants` lists, on the
//! server that comes with that version.

use std::time::Duration;

use fencepost::{Client, Mode};
use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::process::Talker;
use testkit::zookeeper::{Options, Server};
use testkit::{java, wait};

use super::scene::Scene;
use crate::steps::*;

/// Each of our kinds, with each of Curator's that may share its path and must wait for it.
const CONFLICTS: [(&str, &str); 4] =
    [("mutex", "mutex"), ("write", "write"), ("write", "read"), ("read", "write")];

/// The cases share a server and a JVM, since starting them takes longer than most cases.
#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn locks_are_shared_with_each_version() {
    join_all(java::variants("curator").iter().map(async |variant| {
        let server = Server::launch(Options::new().variant(variant)).await;
        let java = peer(variant, &server, None).await;
        let scene = Scene::new(server, java).await;
        for (ours, theirs) in CONFLICTS {
            scene.we_exclude_and_wake_it(ours, theirs).await;
            scene.it_excludes_and_wakes_us(ours, theirs).await;
        }
        for theirs in ["latch", "selector"] {
            for ours in ["mutex", "write", "read", "permit"] {
                scene.it_excludes_and_wakes_us(ours, theirs).await;
            }
            scene.its_leader_keeps_out_ours(theirs, "java").await;
        }
        scene.our_mutex_keeps_out_a_selector().await;
        scene.readers_share().await;
        scene.our_downgrade_admits_java_readers_only().await;
        if variant == "newest" {
            scene.a_java_downgrade_admits_our_readers_only().await;
        }
        scene.tokens_rise_in_one_series().await;
        scene.a_revocation_grants_nothing().await;
        scene.its_broken_holder_keeps_both_sides_out().await;
        scene.a_namespace_is_curators(variant).await;
        scene.one_counter_loses_no_update().await;
        use_everything(&scene.server.url()).await;
    }))
    .await;
}

async fn peer(variant: &str, server: &Server, namespace: Option<&str>) -> Talker {
    let mut command = java::command("curator", variant, "fencepost.interop.CuratorPeer");
    command.arg(server.address().to_string()).args(namespace);
    let java = Talker::spawn(command);
    java.expect("ready").await;
    java
}

impl Scene {
    async fn our_mutex_keeps_out_a_selector(&self) {
        let guard = lock(&self.client, "/selected").await;
        self.peer_waits("selector", "/selected").await;
        guard.release().await.unwrap();
        self.peer_wakes_and_unlocks("selector", "/selected").await;
    }

    async fn readers_share(&self) {
        let first = self.acquire("read", "/readers").await.unwrap();
        self.peer_says("try read /readers", "held").await;
        let second = self.acquire("read", "/readers").timeout(Duration::ZERO).await.unwrap();
        self.peer_says("unlock read /readers", "released").await;
        first.release().await.unwrap();
        second.release().await.unwrap();
    }

    async fn our_downgrade_admits_java_readers_only(&self) {
        let writer = self.acquire("write", "/down/reader").await.unwrap();
        self.peer_waits("read", "/down/reader").await;
        let reader = writer.downgrade().await.unwrap();
        self.peer_wakes_and_unlocks("read", "/down/reader").await;
        reader.release().await.unwrap();

        let writer = self.acquire("write", "/down/writer").await.unwrap();
        self.peer_waits("write", "/down/writer").await;
        let reader = writer.downgrade().await.unwrap();
        wait::until("Java watches the read node", || async {
            let watches = self.server.watches().await;
            watches.iter().any(|(it, _)| it.starts_with("/down/writer") && it.contains("__READ__"))
        })
        .await;
        assert_eq!(self.peer.lines_so_far(), [""; 0], "Java's writer got in beside our reader");
        reader.release().await.unwrap();
        self.peer_wakes_and_unlocks("write", "/down/writer").await;
    }

    /// Before 5.5, Curator's downgrade lets in a writer that waits, its own included.
    async fn a_java_downgrade_admits_our_readers_only(&self) {
        let path = "/down/java";
        self.peer_says(&format!("lock write {path}"), "held").await;
        let reader = Waiter::queue(&self.client, path, self.acquire("read", path)).await;
        let writer = Waiter::queue(&self.client, path, self.acquire("write", path)).await;
        self.peer_says(&format!("lock read {path}"), "held").await;
        self.peer_says(&format!("unlock write {path}"), "released").await;
        reader.granted().await.release().await.unwrap();

        let status = self.client.status(path).await.unwrap();
        assert!(matches!(&status.holders[..], [it] if it.foreign && it.mode == Mode::Shared));
        assert!(writer.is_waiting());
        self.peer_says(&format!("unlock read {path}"), "released").await;
        writer.granted().await.release().await.unwrap();
    }

    async fn tokens_rise_in_one_series(&self) {
        let mut tokens: Vec<i64> = Vec::new();
        for _ in 0..3 {
            self.peer_says("lock mutex /tokens", "held").await;
            tokens.push(self.peer.ask("token mutex /tokens").await.parse().unwrap());
            let waiter = Waiter::for_mutex(&self.client, "/tokens").await;
            self.peer_says("unlock mutex /tokens", "released").await;
            let guard = waiter.granted().await;
            self.peer_says("token mutex /tokens", &guard.token().to_string()).await;
            tokens.push(guard.token().into());
            guard.release().await.unwrap();
        }
        assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
    }

    /// It writes to every node, which fires the watches of those who wait.
    async fn a_revocation_grants_nothing(&self) {
        let guard = lock(&self.client, "/revoked").await;
        let waiter = Waiter::for_mutex(&self.client, "/revoked").await;
        self.peer_says("revoke mutex /revoked", "revoked").await;
        assert!(is_busy(&self.client, "/revoked").await);
        guard.check().unwrap();
        hand_over(guard, waiter).await.release().await.unwrap();
    }

    async fn a_namespace_is_curators(&self, variant: &str) {
        let java = peer(variant, &self.server, Some("billing")).await;
        let builder = Client::builder(self.server.url()).namespace("billing");
        let _guard = lock(&builder.connect().await.unwrap(), "/invoices").await;
        assert_eq!(java.ask("try mutex /invoices").await, "busy");
        self.peer_says("try mutex /invoices", "held").await;
    }
}
