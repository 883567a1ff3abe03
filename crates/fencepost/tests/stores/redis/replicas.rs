//! A primary with replicas, behind a plain `redis://` URL.

use std::time::Duration;

use fencepost::{ErrorKind, Outcome};
use testkit::deployment::Deployment;
use testkit::proxy::{Direction, Proxy};
use testkit::redis::{Layout, Options, Replicated, Server, with_option};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    what_is_acknowledged_survives_the_primary,
    no_grant_counts_before_the_replica_has_it,
    too_few_replicas_are_named_as_the_cause,
    renewals_go_on_while_grants_wait_for_a_slow_replica,
    a_holder_on_an_isolated_primary_is_told_before_the_replica_grants,
    an_asynchronous_failover_can_lose_a_lock_but_tokens_keep_rising,
    a_restart_with_data_keeps_the_lock_and_its_queue,
);

/// A primary whose one replica follows it through a proxy.
struct Pair {
    primary: Server,
    replica: Server,
    link: Proxy,
    /// The primary's.
    url: String,
}

impl Pair {
    async fn launch(layout: Layout) -> Self {
        let (primary, url) = launch(layout, Options::new()).await;
        let link = Proxy::start(primary.address());
        let follow = format!("replicaof 127.0.0.1 {}", link.address().port());
        let replica = Server::launch(Options::new().config(follow)).await;
        primary.wait_for_replicas(1).await;
        Self { primary, replica, link, url }
    }

    /// Cuts the primary off from the replica, which takes over its name. Returns the new URL.
    async fn fail_over(&self, name: &Proxy) -> String {
        self.primary.wait_for_replicas(1).await;
        self.link.hold(Direction::Both);
        name.redirect(self.replica.address());
        promote(&self.replica, Layout::Plain).await
    }

    fn unacknowledged(&self) -> String {
        with_option(&self.url, "replicas=0")
    }
}

/// Makes a replica a primary, and returns its URL.
async fn promote(replica: &Server, layout: Layout) -> String {
    replica.run(&["REPLICAOF", "NO", "ONE"]).await;
    layout.url(&replica.url())
}

async fn what_is_acknowledged_survives_the_primary(layout: Layout) {
    let pair = Pair::launch(layout).await;
    pair.link.delay(Duration::from_millis(50));
    let client = connect(&pair.url, LONG).await;
    run_once(&client, "order 7", 1).await.unwrap();
    let guard = lock(&client, "job").await;
    pair.link.cut();
    pair.primary.stop().await;

    let survivor = connect(&promote(&pair.replica, layout).await, LONG).await;
    assert_eq!(survivor.status("job").await.unwrap().holders[0].token, Some(guard.token()));
    assert!(matches!(run_once(&survivor, "order 7", 2).await.unwrap(), Outcome::Replayed(1)));
}

async fn no_grant_counts_before_the_replica_has_it(layout: Layout) {
    let pair = Pair::launch(layout).await;
    let (careless, careful) =
        (connect(&pair.unacknowledged(), LONG).await, connect(&pair.url, LONG).await);
    let guard = lock(&careless, "handed over").await;
    let waiter = Waiter::for_mutex(&careful, "handed over").await;

    pair.link.hold(Direction::Both);
    guard.release().await.unwrap();
    // Long enough for the join to be sent again, and to find its ticket holding.
    let error = careful.mutex("free").lock().timeout(SHORT).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert!(waiter.is_waiting());

    pair.link.heal();
    let _guard = waiter.granted().await;
    assert!(pair.replica.call::<bool>(&["EXISTS", "handed over"]).await);
    lock(&careless, "free").await.release().await.unwrap();
}

async fn too_few_replicas_are_named_as_the_cause(layout: Layout) {
    let servers = Replicated::launch(Options::new(), 2).await;
    let url = layout.url(&servers.url());
    use_everything(&url).await;
    servers.replicas()[1].stop().await;
    assert_error(&failure_of(&url).await, ErrorKind::Unreachable, "replica");
}

async fn renewals_go_on_while_grants_wait_for_a_slow_replica(layout: Layout) {
    let pair = Pair::launch(layout).await;
    let client = connect(&pair.url, SHORT).await;
    let guard = lock(&client, "job").await;
    pair.link.delay(Duration::from_millis(75));
    let rush = async {
        for index in 0.. {
            tokio::spawn(client.mutex(format!("other/{index}")).lock());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        () = assert_renewed(&guard) => {}
        () = rush => unreachable!(),
    }
}

async fn a_holder_on_an_isolated_primary_is_told_before_the_replica_grants(layout: Layout) {
    let pair = Pair::launch(layout).await;
    let client = connect(&pair.url, SHORT).await;
    let guard = lock(&client, "job").await;
    pair.link.hold(Direction::Both);

    let rival = connect(&promote(&pair.replica, layout).await, LONG).await;
    let successor = lock(&rival, "job").await;
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    assert!(successor.token() > guard.token());
}

async fn an_asynchronous_failover_can_lose_a_lock_but_tokens_keep_rising(layout: Layout) {
    let pair = Pair::launch(layout).await;
    let client = connect(&pair.unacknowledged(), LONG).await;
    lock(&client, "job").await.release().await.unwrap();
    pair.primary.wait_for_replicas(1).await;
    pair.link.cut();
    for _ in 0..50 {
        lock(&client, "job").await.release().await.unwrap();
    }
    let unreplicated = lock(&client, "job").await;
    pair.primary.stop().await;

    let rival = connect(&promote(&pair.replica, layout).await, LONG).await;
    let second = rival.mutex("job").try_lock().await.unwrap().unwrap();
    // Both guards are valid. Only the token tells them apart.
    unreplicated.check().unwrap();
    assert!(second.token() > unreplicated.token());
}

async fn a_restart_with_data_keeps_the_lock_and_its_queue(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&a, "job").await;
    let (first, second) = (Waiter::for_mutex(&b, "job").await, Waiter::for_mutex(&a, "job").await);
    server.restart().await;
    assert!(is_busy(&b, "job").await);
    hand_over(hand_over(guard, first).await, second).await.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_replica_that_goes_and_comes_back_costs_no_lock_and_counts_again() {
    let pair = Pair::launch(Layout::Plain).await;
    let client = connect(&pair.url, 2 * SHORT).await;
    let guard = lock(&client, "job").await;
    pair.replica.stop().await;
    until_granting(&client, "other").await;

    pair.primary.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "6"]).await;
    pair.replica.start().await;
    pair.primary.wait_for_replicas(1).await;
    guard.check().unwrap();
    until_grants_wait(&client, &pair.primary).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_replay_waits_until_the_replica_has_the_record() {
    let pair = Pair::launch(Layout::Plain).await;
    let (careless, careful) =
        (connect(&pair.unacknowledged(), LONG).await, connect(&pair.url, SHORT).await);
    pair.link.hold(Direction::Both);
    run_once(&careless, "order 7", 1).await.unwrap();
    let replay = careful.once("test", "order 7").timeout(SHORT).begin::<u32>().await;
    assert_eq!(replay.err().unwrap().kind(), ErrorKind::Unreachable);
    pair.link.heal();
    assert_eq!(run_once(&careful, "order 7", 2).await.unwrap(), Outcome::Replayed(1));
}

/// As when a hosted primary is replaced, and its name moves while connections to it stay open.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_primary_that_lost_its_replica_is_left_when_its_name_moves() {
    let pair = Pair::launch(Layout::Plain).await;
    let name = Proxy::start(pair.primary.address());
    let client = connect(&pair.primary.url_through(&[name.address()]), LONG).await;
    let guard = lock(&client, "job").await;
    let rival = connect(&promote(&pair.replica, Layout::Plain).await, LONG).await;
    name.redirect(pair.replica.address());
    rival.force_break("job").now().await.unwrap();
    assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
}

/// The new primary has no replica to wait for, which must not excuse the old one.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn an_old_primary_grants_nothing_once_a_connection_has_reached_the_new_one() {
    let pair = Pair::launch(Layout::Plain).await;
    let name = Proxy::start(pair.primary.address());
    let client = connect(&pair.primary.url_through(&[name.address()]), LONG).await;
    lock(&client, "other").await.release().await.unwrap();
    let rival = connect(&pair.fail_over(&name).await, LONG).await;
    let _guard = lock(&rival, "job").await;
    // A script that the server lacks would make the client look at it afresh.
    rival.status("job").await.unwrap();

    // This opens a connection, while the one for locks stays with the old primary.
    assert_eq!(client.status("job").await.unwrap().holders.len(), 1);
    assert!(is_busy(&client, "job").await);
}

/// With a snapshot, it seems to have had a replica since its start.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn an_old_primary_that_restarts_under_a_stale_name_grants_nothing() {
    for persistence in ["appendonly yes", "appendonly no"] {
        let pair = Pair::launch(Layout::Plain).await;
        let name = Proxy::start(pair.primary.address());
        // So that its start alone holds no grant back.
        let url =
            with_option(&pair.primary.url_through(&[name.address()]), "ignore_data_loss=true");
        let client = connect(&url, SHORT).await;
        lock(&client, "other").await.release().await.unwrap();
        pair.primary.run(&["SAVE"]).await;
        pair.primary.stop().await;
        let rival = connect(&promote(&pair.replica, Layout::Plain).await, LONG).await;
        let guard = lock(&rival, "job").await;

        pair.primary.add_config(persistence);
        pair.primary.start().await;
        wait::until("it reaches the old primary", || async { client.ping().await.is_ok() }).await;
        let attempt = client.mutex("job").try_lock().await;
        assert_eq!(attempt.unwrap_err().kind(), ErrorKind::Unreachable, "{persistence}");

        name.redirect(pair.replica.address());
        guard.release().await.unwrap();
        until_granting(&client, "job").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_grant_that_an_old_primary_announces_is_not_believed() {
    let pair = Pair::launch(Layout::Plain).await;
    let name = Proxy::start(pair.primary.address());
    let client = connect(&pair.primary.url_through(&[name.address()]), LONG).await;
    let careless = connect(&pair.unacknowledged(), LONG).await;
    let guard = lock(&careless, "job").await;
    let waiter = Waiter::for_mutex(&client, "job").await;
    // Its acknowledgement covers the two tickets too.
    lock(&client, "other").await.release().await.unwrap();
    let rival = connect(&pair.fail_over(&name).await, LONG).await;
    rival.status("job").await.unwrap();
    client.status("job").await.unwrap();
    lock(&client, "another").await.release().await.unwrap();

    // Only the old primary hears of this release.
    guard.release().await.unwrap();
    rival.force_break("job").now().await.unwrap();
    let granted = waiter.granted().await;
    assert_eq!(rival.status("job").await.unwrap().holders[0].token, Some(granted.token()));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_primary_that_hides_info_is_waited_for_and_one_that_hides_wait_works() {
    let pair = Pair::launch(Layout::Plain).await;
    pair.primary.run(&["ACL", "SETUSER", "default", "-wait"]).await;
    use_everything(&pair.url).await;

    pair.primary.run(&["ACL", "SETUSER", "default", "+wait", "-info"]).await;
    let client = connect(&pair.url, 2 * SHORT).await;
    let guard = lock(&client, "job").await;
    until_grants_wait(&client, &pair.primary).await;
    pair.replica.stop().await;
    until_granting(&client, "other").await;
    guard.release().await.unwrap();
}

/// Its connections stay open, and each script's first write is refused.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_primary_that_was_demoted_is_left_when_its_name_moves() {
    let pair = Pair::launch(Layout::Plain).await;
    let name = Proxy::start(pair.primary.address());
    let url = with_option(&pair.primary.url_through(&[name.address()]), "replicas=0");
    let clients = [connect(&url, LONG).await, connect(&url, LONG).await];
    let guard = lock(&clients[0], "job").await;
    until_granting(&clients[1], "other").await;
    pair.primary.wait_for_replicas(1).await;

    promote(&pair.replica, Layout::Plain).await;
    pair.primary.run(&["REPLICAOF", "127.0.0.1", &pair.replica.address().port().to_string()]).await;
    name.redirect(pair.replica.address());
    let_go(guard).await;
    let _guard = lock(&clients[1], "job").await;
    assert!(pair.replica.call::<bool>(&["EXISTS", "job"]).await);
}
