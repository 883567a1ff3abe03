//! Sharing locks with real Redisson, in each version that `interop/redisson/variants` lists.

use std::slice;
use std::time::Duration;

use fencepost::{Acquire, Client, ErrorKind, Mode};
use futures_util::future::{join, join_all};
use testkit::deployment::Deployment;
use testkit::process::Talker;
use testkit::redis::{Cluster, Layout, Options, Server, Subscriber, major_version};
use testkit::{java, wait};
use tokio::time::sleep;

use super::support::*;

/// Time for a waiter that has subscribed to make its last attempt and go to sleep.
const SETTLE: Duration = Duration::from_millis(50);

/// It has no fenced lock, and was written for Java 8.
const OLDEST: &str = "3.8.2";
const AS_JAVA_8: &str = "-Djava8.reflection=true -Djdk.reflect.useDirectMethodHandle=false \
    --add-opens=java.base/jdk.internal.reflect=ALL-UNNAMED \
    --add-opens=java.base/java.lang.reflect=ALL-UNNAMED \
    --add-opens=java.base/java.net=ALL-UNNAMED";

#[tokio::test]
#[ignore = "needs redis-server and maven: run scripts/test"]
async fn locks_are_shared_on_one_server() {
    let server = Server::launch(Options::new()).await;
    share_with_each_version("single", &server.url(), slice::from_ref(&server)).await;
}

#[tokio::test]
#[ignore = "needs redis-server and maven: run scripts/test"]
async fn locks_are_shared_on_a_cluster() {
    let cluster = Cluster::launch(Options::new(), 0).await;
    share_with_each_version("cluster", &cluster.url(), cluster.nodes()).await;
}

/// The cases share a JVM, since starting one takes longer than most of them.
async fn share_with_each_version(topology: &str, url: &str, nodes: &[Server]) {
    join_all(java::variants("redisson").into_iter().map(async |version| {
        let scene = Scene::start(version, topology, url, nodes).await;
        for ours in [Ours::Mutex, Ours::Write, Ours::Read] {
            for theirs in scene.java_kinds() {
                if (ours, theirs) != (Ours::Read, "read") {
                    scene.we_exclude_and_wake_java(ours, theirs).await;
                    scene.java_excludes_and_wakes_us(ours, theirs).await;
                }
            }
        }
        scene.readers_share_and_the_last_one_admits_a_writer().await;
        scene.a_downgrade_admits_java_readers_only().await;
        scene.force_unlock_is_a_loss().await;
        scene.status_shows_java_and_break_removes_it().await;
        scene.a_break_ends_javas_renewals_and_waits_for_its_expiry().await;
        scene.reentry_and_the_watchdog_keep_us_out().await;
        scene.a_fixed_lease_ends_on_either_side().await;
        // Without sharded channels, one node cannot tell that Java listens on another.
        if topology != "cluster" || scene.version != OLDEST && major_version() >= 7 {
            scene.java_gets_a_turn_on_a_name_that_we_keep_busy().await;
        }
        scene.the_plain_layout_excludes_java_by_an_error(url).await;
        scene.one_counter_loses_no_update().await;
        if scene.java_kinds().contains(&"fenced") {
            scene.tokens_rise_in_one_series().await;
        }
    }))
    .await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ours {
    Mutex,
    Write,
    Read,
}

/// One Java client and one of ours. Our lease is long, so only a message can wake Java in time.
struct Scene<'a> {
    version: String,
    java: Talker,
    client: Client,
    url: String,
    nodes: &'a [Server],
}

impl<'a> Scene<'a> {
    async fn start(version: String, topology: &str, url: &str, nodes: &'a [Server]) -> Self {
        let mut command = java::command("redisson", &version, "fencepost.RedissonPeer");
        command.args([topology, &nodes[0].url(), &SHORT.as_millis().to_string()]);
        if version == OLDEST {
            command.env("JDK_JAVA_OPTIONS", AS_JAVA_8);
        }
        let java = Talker::spawn(command);
        java.expect("ready").await;
        let url = Layout::Redisson.url(url);
        Self { version, java, client: connect(&url, LONG).await, url, nodes }
    }

    fn java_kinds(&self) -> Vec<&'static str> {
        let kinds = ["plain", "fenced", "fair", "write", "read"].into_iter();
        kinds.filter(|kind| (*kind, self.version.as_str()) != ("fenced", OLDEST)).collect()
    }

    /// A name that no other case or version uses.
    fn name(&self, case: &str) -> String {
        format!("{}/{case}", self.version)
    }

    fn acquire(&self, ours: Ours, name: &str) -> Acquire {
        match ours {
            Ours::Mutex => self.client.mutex(name).lock(),
            Ours::Write => self.client.rwlock(name).write(),
            Ours::Read => self.client.rwlock(name).read(),
        }
    }

    async fn java_says(&self, command: &str, expected: &str) {
        assert_eq!(self.java.ask(command).await, expected, "{command}");
    }

    /// Has Java call `lock()`, and returns once it sleeps there.
    async fn java_waits(&self, kind: &str, name: &str) {
        self.java.send(&format!("lock {kind} {name}"));
        self.until_someone_listens(name).await;
        assert_eq!(self.java.line_within(SETTLE).await, None, "Java did not wait for {name}");
    }

    async fn java_wakes_and_unlocks(&self, kind: &str, name: &str) {
        assert_eq!(self.java.line_within(wait::PATIENCE).await.as_deref(), Some("ok"), "{name}");
        self.java_says(&format!("unlock {kind} {name}"), "ok").await;
    }

    async fn until_someone_listens(&self, name: &str) {
        wait::until(&format!("someone subscribes for {name}"), || async {
            let contents = join_all(self.nodes.iter().map(Server::contents)).await.concat();
            contents.iter().any(|line| line.starts_with("channel") && line.contains(name))
        })
        .await;
    }

    async fn we_exclude_and_wake_java(&self, ours: Ours, theirs: &str) {
        let name = self.name(&format!("our-{ours:?}-then-{theirs}"));
        let guard = self.acquire(ours, &name).await.unwrap();
        self.java_says(&format!("try {theirs} {name}"), "false").await;
        self.java_waits(theirs, &name).await;
        guard.release().await.unwrap();
        self.java_wakes_and_unlocks(theirs, &name).await;
    }

    /// Java's release must be announced where we listen. That we act on such a message without
    /// waiting for a timer is tested in `foreign`.
    async fn java_excludes_and_wakes_us(&self, ours: Ours, theirs: &str) {
        let name = self.name(&format!("{theirs}-then-our-{ours:?}"));
        self.java_says(&format!("lock-for {theirs} {name} 600000"), "ok").await;
        let waiter = Waiter::queue(&self.client, &name, self.acquire(ours, &name)).await;
        for channel in ["redisson_lock__channel", "redisson_rwlock"] {
            self.until_someone_listens(&format!("{channel}:{{{name}}}")).await;
        }
        let mut beside_us = Subscriber::beside_clients(self.nodes, &format!("*{{{name}}}")).await;
        let busy = self.acquire(ours, &name).timeout(Duration::ZERO).await.expect_err(&name);
        assert_eq!(busy.kind(), ErrorKind::Busy, "{busy}");
        assert!(waiter.is_waiting(), "{name}");

        self.java_says(&format!("unlock {theirs} {name}"), "ok").await;
        // A fair lock tells only the head of its own queue.
        if theirs != "fair" {
            beside_us.message().await;
        }
        waiter.granted().await.release().await.unwrap();
    }

    async fn readers_share_and_the_last_one_admits_a_writer(&self) {
        let name = self.name("java-leaves-first");
        let reader = self.acquire(Ours::Read, &name).await.unwrap();
        self.java_says(&format!("try read {name}"), "true").await;
        self.java_says(&format!("unlock read {name}"), "ok").await;
        self.java_waits("write", &name).await;
        reader.release().await.unwrap();
        self.java_wakes_and_unlocks("write", &name).await;

        let name = self.name("we-leave-first");
        self.java_says(&format!("lock read {name}"), "ok").await;
        let reader = self.acquire(Ours::Read, &name).timeout(Duration::ZERO).await.unwrap();
        let writer = Waiter::queue(&self.client, &name, self.acquire(Ours::Write, &name)).await;
        reader.release().await.unwrap();
        let holders = self.client.status(&name).await.unwrap().holders;
        assert!(
            matches!(&holders[..], [it] if it.foreign && it.mode == Mode::Shared),
            "{holders:?}"
        );
        assert!(writer.is_waiting());
        self.java_says(&format!("unlock read {name}"), "ok").await;
        writer.granted().await.release().await.unwrap();
    }

    async fn a_downgrade_admits_java_readers_only(&self) {
        let name = self.name("downgrade");
        let writer = self.acquire(Ours::Write, &name).await.unwrap();
        self.java_waits("read", &name).await;
        let reader = writer.downgrade().await.unwrap();
        self.java_wakes_and_unlocks("read", &name).await;
        self.java_says(&format!("try write {name}"), "false").await;
        reader.release().await.unwrap();
    }

    async fn force_unlock_is_a_loss(&self) {
        let client = connect(&self.url, SHORT).await;
        let [plain, write, read] = ["plain", "write", "read"].map(|it| self.name(it));
        let guards = [
            ("plain", &plain, client.mutex(&plain).lock().await.unwrap()),
            ("write", &write, client.rwlock(&write).write().await.unwrap()),
            ("read", &read, client.rwlock(&read).read().await.unwrap()),
        ];
        for (kind, name, _) in &guards {
            self.java_says(&format!("is-locked {kind} {name}"), "true").await;
            self.java_says(&format!("force {kind} {name}"), "true").await;
            self.java_says(&format!("try {kind} {name}"), "true").await;
        }
        for (kind, name, guard) in guards {
            assert_eq!(wait::within(name, guard.lost()).await.kind(), ErrorKind::Lost);
            assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
            // This throws unless Java still holds.
            self.java_says(&format!("unlock {kind} {name}"), "ok").await;
        }
    }

    async fn status_shows_java_and_break_removes_it(&self) {
        for kind in self.java_kinds() {
            let name = self.name(&format!("break-{kind}"));
            self.java_says(&format!("lock-for {kind} {name} 600000"), "ok").await;
            let waiter = Waiter::for_mutex(&self.client, &name).await;
            let broken = self.client.force_break(&name).now().await.unwrap();
            let mode = if kind == "read" { Mode::Shared } else { Mode::Exclusive };
            assert!(matches!(&broken[..], [it] if it.foreign && it.mode == mode), "{broken:?}");
            let guard = waiter.granted().await;
            self.java_says(&format!("is-mine {kind} {name}"), "false").await;
            guard.release().await.unwrap();
        }
    }

    /// Unbroken, Java's watchdog would keep these locks for good.
    async fn a_break_ends_javas_renewals_and_waits_for_its_expiry(&self) {
        let mut waiters = Vec::new();
        for kind in self.java_kinds() {
            let name = self.name(&format!("revoke-{kind}"));
            self.java_says(&format!("lock {kind} {name}"), "ok").await;
            waiters.push(Waiter::for_mutex(&self.client, &name).await);
            assert_eq!(self.client.force_break(&name).await.unwrap().len(), 1);
            let holders = self.client.status(&name).await.unwrap().holders;
            assert!(matches!(&holders[..], [it] if it.foreign && it.broken), "{holders:?}");
            self.java_says(&format!("is-mine {kind} {name}"), "false").await;
        }
        for waiter in waiters {
            waiter.granted().await.release().await.unwrap();
        }
    }

    async fn reentry_and_the_watchdog_keep_us_out(&self) {
        let name = self.name("reentry");
        for verb in ["lock", "lock", "unlock"] {
            self.java_says(&format!("{verb} plain {name}"), "ok").await;
        }
        let waiter = Waiter::for_mutex(&self.client, &name).await;

        // Meanwhile our own renewals must keep Java out of other locks.
        let (client, read) = (connect(&self.url, SHORT).await, self.name("renewed"));
        let reader = client.rwlock(&read).read().await.unwrap();
        assert_renewed(&reader).await;
        self.java_says(&format!("try read {read}"), "true").await;
        self.java_says(&format!("unlock read {read}"), "ok").await;
        self.java_says(&format!("try write {read}"), "false").await;
        reader.release().await.unwrap();

        assert!(waiter.is_waiting(), "{name}");
        self.java_says(&format!("unlock plain {name}"), "ok").await;
        waiter.granted().await.release().await.unwrap();
    }

    async fn a_fixed_lease_ends_on_either_side(&self) {
        let name = self.name("fixed");
        self.java_says(&format!("lock-for plain {name} 300"), "ok").await;
        let capped = self.client.mutex(&name).lock().expire_after(SHORT / 3);
        let guard = wait::within("Java's lease ends", capped).await.unwrap();
        self.java_says(&format!("try-for plain {name} 50000 8000"), "true").await;
        assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    }

    async fn java_gets_a_turn_on_a_name_that_we_keep_busy(&self) {
        let name = self.name("busy");
        let mut guard = lock(&self.client, &name).await;
        self.java_waits("plain", &name).await;
        let relay = async {
            loop {
                guard = hand_over(guard, Waiter::for_mutex(&self.client, &name).await).await;
            }
        };
        tokio::select! {
            _ = relay => {}
            () = self.java_wakes_and_unlocks("plain", &name) => {}
        }
    }

    async fn the_plain_layout_excludes_java_by_an_error(&self, url: &str) {
        let (client, name) = (connect(url, LONG).await, self.name("string"));
        let guard = lock(&client, &name).await;
        let answer = self.java.ask(&format!("lock plain {name}")).await;
        assert!(answer.contains("WRONGTYPE"), "{answer}");
        guard.release().await.unwrap();
    }

    async fn one_counter_loses_no_update(&self) {
        const EACH: u32 = 60;
        let name = self.name("counter");
        let key = format!("{name}:count");
        let set = async |node: &Server| node.try_call::<String>(&["SET", &key, "0"]).await.is_ok();
        let accepted = join_all(self.nodes.iter().map(set)).await;
        let node = &self.nodes[accepted.iter().position(|accepted| *accepted).unwrap()];

        let raise = async |_| {
            for _ in 0..EACH {
                let guard = lock(&self.client, &name).await;
                let count: u32 = node.call(&["GET", &key]).await;
                node.run(&["SET", &key, &(count + 1).to_string()]).await;
                guard.release().await.unwrap();
                // So that the three take turns in many orders.
                sleep(Duration::from_millis(fastrand::u64(..10))).await;
            }
        };
        let in_java = format!("count plain {name} {EACH}");
        join(self.java_says(&in_java, "ok"), join_all((0..2).map(raise))).await;
        assert_eq!(node.call::<u32>(&["GET", &key]).await, 3 * EACH);
    }

    async fn tokens_rise_in_one_series(&self) {
        let name = self.name("tokens");
        let mut tokens: Vec<i64> = Vec::new();
        for _ in 0..3 {
            for _ in 0..2 {
                let token = self.java.ask(&format!("lock-token fenced {name}")).await;
                tokens.push(token.parse().expect(&token));
            }
            let waiter = Waiter::for_mutex(&self.client, &name).await;
            for _ in 0..2 {
                self.java_says(&format!("unlock fenced {name}"), "ok").await;
            }
            let guard = waiter.granted().await;
            tokens.push(guard.token().into());
            let guard = hand_over(guard, Waiter::for_mutex(&self.client, &name).await).await;
            tokens.push(guard.token().into());
            guard.release().await.unwrap();
        }
        assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
    }
}
