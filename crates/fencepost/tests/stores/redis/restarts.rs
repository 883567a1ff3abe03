//! A server that starts may have forgotten locks that are still held.

use fencepost::once::Begun;
use fencepost::{ErrorKind, Outcome};
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Cluster, Layout, Options, Sentinel, Server, with_option};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    a_rival_is_granted_only_once_the_forgotten_holder_has_stopped,
    a_holder_with_a_long_lease_hears_of_the_restart_at_once,
);

const STARTED: &str = "has just started";

/// The holder is cut off, so only its own clock stops it.
async fn restart_under_a_holder(
    server: &Server,
    layout: Layout,
    restart: impl Future<Output = ()>,
) {
    let (link, url) = (Proxies::before(server), layout.url(&server.url()));
    let holder = connect(&layout.url(&link.url()), SHORT).await;
    let guard = lock(&holder, "job").await;
    link.cut();
    restart.await;

    let rival = connect(&url, SHORT).await;
    let error = outage(&rival, "job", STARTED).await;
    assert_error(&error, ErrorKind::Unreachable, "for another");
    let successor = lock(&rival, "job").await;
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    assert!(successor.token() > guard.token());
}

async fn a_rival_is_granted_only_once_the_forgotten_holder_has_stopped(layout: Layout) {
    let server = Server::launch(Options::new().volatile()).await;
    restart_under_a_holder(&server, layout, server.restart()).await;
}

/// Its next renewal is 20 minutes away, and it has no channel whose loss it could notice.
async fn a_holder_with_a_long_lease_hears_of_the_restart_at_once(layout: Layout) {
    for rights in ["~* +@all", LEAST_RIGHTS] {
        let (server, url) = launch(layout, Options::new().user("app", "secret", rights)).await;
        let guard = lock(&connect(&url, LONG).await, "job").await;
        server.restart_empty().await;
        assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn only_a_server_that_syncs_every_write_or_a_throwaway_grants_at_once() {
    let server = Server::launch(Options::new()).await;
    assert!(!is_busy(&connect(&server.url(), LONG).await, "job").await);
    for (setting, weak, sound) in [
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
        ("appendonly", "no", "no"),
    ] {
        server.run(&["CONFIG", "SET", setting, weak]).await;
        outage(&connect(&server.url(), LONG).await, "job", STARTED).await;
        server.run(&["CONFIG", "SET", setting, sound]).await;
    }
    let throwaway = with_option(&server.url(), "ignore_data_loss=true");
    assert!(!is_busy(&connect(&throwaway, LONG).await, "job").await);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_run_that_is_under_way_is_recorded_before_any_other_starts() {
    let server = Server::launch(Options::new().volatile()).await;
    let runner = connect(&server.url(), SHORT).await;
    let begun = wait::within("the run", runner.once("test", "order 7").begin()).await.unwrap();
    let Begun::Claimed(claim) = begun else { panic!("replayed") };
    server.restart().await;

    let rival = connect(&server.url(), LONG).await;
    let early = rival.once("test", "order 7").timeout(SHORT / 6).begin::<u32>().await;
    assert_error(&early.err().unwrap(), ErrorKind::Unreachable, STARTED);
    wait::within("the record", claim.finish(&1_u32)).await.unwrap();
    assert_eq!(run_once(&rival, "order 7", 2).await.unwrap(), Outcome::Replayed(1));
}

/// Such a user cannot ask for the uptime, and the snapshot makes the server look unchanged.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_user_without_info_learns_of_a_restart_from_a_client_that_saw_it() {
    for has_snapshot in [false, true] {
        let options = Options::new().volatile().user("app", "secret", LEAST_RIGHTS);
        let (server, url) = launch(Layout::Plain, options).await;
        let holder = connect(&url, LONG).await;
        assert!(!is_busy(&holder, "job").await);
        if has_snapshot {
            server.run(&["SAVE"]).await;
        }
        let _guard = lock(&holder, "job").await;
        server.restart().await;
        outage(&connect(&url, LONG).await, "job", STARTED).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_cluster_node_that_restarts_stops_only_its_own_names() {
    let cluster = Cluster::launch(Options::new(), 0).await;
    let (restarted, other) = (cluster.primary_of("a").await, cluster.primary_of("b").await);
    assert_ne!(restarted.address(), other.address());
    restarted.add_config("appendonly no");
    restarted.restart().await;
    cluster.start().await;
    let client = connect(&cluster.url(), LONG).await;
    outage(&client, "a", STARTED).await;
    assert!(!is_busy(&client, "b").await);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_replica_that_restarted_grants_nothing_when_it_is_promoted() {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let client = connect(&servers.url(), LONG).await;
    until_granting(&client, "job").await;
    servers.servers()[1].add_config("appendonly no");
    servers.servers()[1].restart().await;
    servers.start().await;
    servers.fail_over().await;
    outage(&connect(&servers.url(), LONG).await, "job", STARTED).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_server_that_is_slow_to_load_its_synced_writes_grants_once_it_has() {
    let server = Server::launch(Options::new()).await;
    let client = connect(&server.url(), LONG).await;
    let _guard = lock(&client, "job").await;
    server.run(&["EVAL", "for key = 1, 1100 do redis.call('SET', key, '') end", "0"]).await;
    server.add_config("key-load-delay 500");
    server.restart().await;
    assert!(is_busy(&client, "job").await);
    assert!(!is_busy(&client, "other").await);
}
