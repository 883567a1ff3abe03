//! The steps that are the same beside every other library.

use std::fs;
use std::time::Duration;

use fencepost::{Acquire, Client, ErrorKind, Mode};
use futures_util::future::{join, join_all};
use testkit::deployment::Deployment;
use testkit::process::Talker;
use testkit::wait;
use testkit::zookeeper::Server;

use crate::steps::*;

/// One of its clients and one of ours. Our lease is long, so only a watch can wake either in time.
pub(super) struct Scene {
    pub peer: Talker,
    pub client: Client,
    pub server: Server,
}

impl Scene {
    pub(super) async fn new(server: Server, peer: Talker) -> Self {
        Self { peer, client: connect(&server.url(), LONG).await, server }
    }

    pub(super) fn acquire(&self, kind: &str, path: &str) -> Acquire {
        match kind {
            "mutex" => self.client.mutex(path).lock(),
            "write" => self.client.rwlock(path).write(),
            "read" => self.client.rwlock(path).read(),
            "permit" => self.client.semaphore(path, 2).acquire(),
            _ => panic!("no such kind: {kind}"),
        }
    }

    pub(super) async fn peer_says(&self, command: &str, expected: &str) {
        assert_eq!(self.peer.ask(command).await, expected, "{command}");
    }

    /// Has the peer call `acquire()`, and returns once it watches a node there.
    pub(super) async fn peer_waits(&self, kind: &str, path: &str) {
        let watches = async || {
            let watches = self.server.watches().await;
            watches.iter().filter(|(node, _)| node.starts_with(path)).map(|it| it.1).sum::<usize>()
        };
        let before = watches().await;
        self.peer.send(&format!("lock {kind} {path}"));
        wait::until("the peer watches", || async { watches().await > before }).await;
        assert_eq!(self.peer.lines_so_far(), [""; 0], "the peer did not wait for {path}");
    }

    pub(super) async fn peer_wakes_and_unlocks(&self, kind: &str, path: &str) {
        self.peer.expect("held").await;
        self.peer_says(&format!("unlock {kind} {path}"), "released").await;
    }

    pub(super) async fn we_exclude_and_wake_it(&self, ours: &str, theirs: &str) {
        let path = format!("/shop/our-{ours}-tried-by-{theirs}");
        let guard = self.acquire(ours, &path).await.unwrap();
        self.peer_says(&format!("try {theirs} {path}"), "busy").await;
        guard.release().await.unwrap();

        let path = format!("/shop/our-{ours}-then-{theirs}");
        let guard = self.acquire(ours, &path).await.unwrap();
        self.peer_waits(theirs, &path).await;
        guard.release().await.unwrap();
        self.peer_wakes_and_unlocks(theirs, &path).await;
    }

    pub(super) async fn it_excludes_and_wakes_us(&self, ours: &str, theirs: &str) {
        let path = format!("/shop/{theirs}-then-our-{ours}");
        self.peer_says(&format!("lock {theirs} {path}"), "held").await;
        let busy = self.acquire(ours, &path).timeout(Duration::ZERO).await.expect_err(&path);
        assert_eq!(busy.kind(), ErrorKind::Busy, "{busy}");

        let waiter = Waiter::queue(&self.client, &path, self.acquire(ours, &path)).await;
        assert!(waiter.is_waiting(), "{path}");
        self.peer_says(&format!("unlock {theirs} {path}"), "released").await;
        waiter.granted().await.release().await.unwrap();
    }

    pub(super) async fn its_leader_keeps_out_ours(&self, theirs: &str, id: &str) {
        let path = format!("/elections/{theirs}");
        self.peer_says(&format!("lock {theirs} {path}"), "held").await;
        let election = self.client.election(&path);
        let busy = election.campaign("rust").timeout(Duration::ZERO).await.expect_err(&path);
        assert_eq!(busy.kind(), ErrorKind::Busy, "{busy}");
        assert_eq!(election.leader().await.unwrap().unwrap().value, id);
        self.peer_says(&format!("unlock {theirs} {path}"), "released").await;
        let _leadership = wait::within("we lead", election.campaign("rust")).await.unwrap();
    }

    pub(super) async fn its_broken_holder_keeps_both_sides_out(&self) {
        self.peer_says("lock mutex /stuck", "held").await;
        let [holder] = &self.client.status("/stuck").await.unwrap().holders[..] else {
            panic!("not one holder")
        };
        assert!(holder.foreign && holder.mode == Mode::Exclusive, "{holder:?}");
        let token = holder.token.unwrap();
        assert!(self.client.break_lock("/stuck", token).await.unwrap().is_some());
        self.peer_says("unlock mutex /stuck", "released").await;
        self.peer_says("try mutex /stuck", "busy").await;

        let waiter = Waiter::for_mutex(&self.client, "/stuck").await;
        let evicted = self.client.break_lock("/stuck", token).now().await.unwrap();
        assert!(evicted.is_some_and(|it| it.foreign && it.broken));
        waiter.granted().await.release().await.unwrap();
    }

    pub(super) async fn one_counter_loses_no_update(&self) {
        const EACH: u32 = 100;
        let counter = tempfile::NamedTempFile::new().unwrap();
        fs::write(&counter, "0").unwrap();
        let read = || fs::read_to_string(&counter).unwrap().parse::<u32>().unwrap();
        let raise = async |_| {
            let client = connect(&self.server.url(), LONG).await;
            for _ in 0..EACH {
                let guard = lock(&client, "/counter").await;
                let seen = read();
                // Long enough that a second holder would lose an update.
                tokio::time::sleep(Duration::from_millis(1)).await;
                fs::write(&counter, (seen + 1).to_string()).unwrap();
                guard.release().await.unwrap();
            }
        };
        let in_peer = format!("count mutex /counter {} {EACH}", counter.path().display());
        join(self.peer_says(&in_peer, "counted"), join_all((0..2).map(raise))).await;
        assert_eq!(read(), 3 * EACH);
    }
}
