//! A server that is also a cache.

use std::time::Duration;

use fencepost::{ErrorKind, Outcome};
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Cluster, Layout, Options, Server, with_option};
use testkit::wait;

use super::support::*;

in_both_layouts!(nothing_is_granted_until_the_holder_of_an_evicted_lock_has_stopped);

fn cache(policy: &str) -> Options {
    Options::new().config("maxmemory 64mb").config(format!("maxmemory-policy {policy}"))
}

/// Has the server evict all that its policy allows, and then gives it room again.
async fn evict_all(server: &Server) {
    server.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    wait::until("the keys are evicted", || async {
        server.info("db0").await.is_none_or(|keys| keys.contains("expires=0"))
    })
    .await;
    server.run(&["CONFIG", "SET", "maxmemory", "64mb"]).await;
    assert_ne!(server.info("evicted_keys").await.unwrap(), "0");
}

async fn nothing_is_granted_until_the_holder_of_an_evicted_lock_has_stopped(layout: Layout) {
    let (server, url) = launch(layout, cache("volatile-lru")).await;
    let link = Proxies::before(&server);
    let (holder, rival) =
        (connect(&layout.url(&link.url()), SHORT).await, connect(&url, SHORT).await);
    let guard = lock(&holder, "job").await;
    assert!(is_busy(&rival, "job").await);
    link.cut();
    evict_all(&server).await;

    outage(&rival, "job", "evicted").await;
    let _successor = lock(&rival, "job").await;
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_holder_hears_of_an_eviction_and_warns_newcomers() {
    let server = Server::launch(cache("volatile-lru")).await;
    let guard = lock(&connect(&server.url(), LONG).await, "job").await;
    evict_all(&server).await;
    outage(&connect(&server.url(), LONG).await, "job", "evicted").await;
    assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_full_cache_grants_nothing_and_one_with_room_works() {
    let server =
        Server::launch(cache("volatile-lru").config("maxmemory 8mb").config("appendonly yes"))
            .await;
    let entry = "x".repeat(50_000);
    for key in 0..200 {
        server.run(&["SET", &key.to_string(), &entry, "EX", "600"]).await;
    }
    let client = connect(&server.url(), SHORT).await;
    let error = outage(&client, "job", "maxmemory").await;
    assert_error(&error, ErrorKind::Unreachable, "noeviction");
    let run = client.once("test", "order 7").timeout(SHORT / 6).begin::<u32>().await;
    assert_error(&run.err().unwrap(), ErrorKind::Unreachable, "maxmemory");
    let throwaway = with_option(&server.url(), "ignore_data_loss=true");
    until_granting(&connect(&throwaway, LONG).await, "other").await;

    server.run(&["CONFIG", "SET", "maxmemory", "64mb"]).await;
    until_granting(&client, "job").await;
    use_everything(&server.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_well_filled_cache_works_once_it_has_stopped_evicting() {
    let server = Server::launch(cache("volatile-lru")).await;
    server.run(&["SET", "entry", "x", "EX", "600"]).await;
    evict_all(&server).await;
    server.run(&["SETRANGE", "ballast", "30000000", "x"]).await;
    let used: u64 = server.info("used_memory").await.unwrap().parse().unwrap();
    server.run(&["CONFIG", "SET", "maxmemory", &(used * 100 / 85).to_string()]).await;
    let client = connect(&server.url(), SHORT).await;
    outage(&client, "job", "evicted").await;
    until_granting(&client, "job").await;
    assert!(!is_busy(&connect(&server.url(), SHORT).await, "other").await);
}

async fn records_outlive_their_eviction(url: &str, servers: &[Server]) {
    let client = connect(url, SHORT).await;
    let long = |key: usize| {
        client.once("long", key.to_string()).run(async |_| anyhow::Ok("x".repeat(5000)))
    };
    for key in 0..12 {
        run_once(&client, &key.to_string(), 1).await.unwrap();
    }
    long(0).await.unwrap();
    for server in servers {
        evict_all(server).await;
    }
    for key in 0..12 {
        assert_eq!(run_once(&client, &key.to_string(), 2).await.unwrap(), Outcome::Replayed(1));
    }
    let error = long(0).await.unwrap_err().downcast::<fencepost::Error>().unwrap();
    assert_error(&error, ErrorKind::ResultNotKept, "evicted");

    assert!(client.once("long", "0").forget().await.unwrap());
    assert!(!long(0).await.unwrap().is_replayed());
    assert_eq!(run_once(&client, "new", 3).await.unwrap(), Outcome::Ran(3));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn work_whose_record_was_evicted_does_not_run_again() {
    let server = Server::launch(cache("volatile-lru")).await;
    records_outlive_their_eviction(&server.url(), std::slice::from_ref(&server)).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn nor_does_it_on_a_cluster() {
    let cluster = Cluster::launch(cache("volatile-ttl"), 0).await;
    records_outlive_their_eviction(&cluster.url(), cluster.nodes()).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn nor_does_it_for_a_user_who_cannot_see_the_policy() {
    let server = Server::launch(cache("volatile-lfu").user("app", "secret", LEAST_RIGHTS)).await;
    records_outlive_their_eviction(&server.url(), std::slice::from_ref(&server)).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_copy_ends_with_its_record_and_is_swept() {
    let server = Server::launch(cache("volatile-lru")).await;
    let client = connect(&server.url(), LONG).await;
    let brief = client.once("test", "brief").keep(Duration::from_millis(50));
    brief.clone().run(async |_| anyhow::Ok(())).await.unwrap();
    wait::until("it expires", || async { brief.record().await.unwrap().is_none() }).await;
    run_once(&client, "order 7", 1).await.unwrap();
    assert_eq!(server.call::<u32>(&["ZCARD", "fencepost:copies:expiry"]).await, 1);
    assert_eq!(server.call::<u32>(&["HLEN", "fencepost:copies"]).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn no_run_starts_once_the_copies_may_have_been_evicted_too() {
    let server = Server::launch(cache("allkeys-lru")).await;
    let client = connect(&server.url(), SHORT).await;
    run_once(&client, "order 7", 1).await.unwrap();
    evict_all(&server).await;
    assert_error(
        &run_once(&client, "order 7", 2).await.unwrap_err(),
        ErrorKind::Refused,
        "allkeys",
    );
    until_granting(&client, "job").await;
}
