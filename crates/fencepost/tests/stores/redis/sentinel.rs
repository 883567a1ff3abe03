//! Following the primary that the Sentinels name.

use fencepost::{Client, ErrorKind};
use testkit::deployment::Deployment;
use testkit::redis::{Layout, Options, Sentinel, Server, with_option};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    a_held_lock_and_its_queue_survive_a_crash_of_the_primary,
    a_primary_that_has_become_a_replica_is_left,
    nothing_is_granted_on_a_primary_that_has_not_heard_of_its_demotion,
);

async fn a_held_lock_and_its_queue_survive_a_crash_of_the_primary(layout: Layout) {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let url = layout.url(&servers.url());
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&a, "job").await;
    let waiter = Waiter::for_mutex(&b, "job").await;

    // No replica is left, and locks must work all the same.
    let primary = servers.crash_primary().await;
    assert!(is_busy(&b, "job").await);
    let guard = hand_over(guard, waiter).await;
    assert!(primary.call::<bool>(&["EXISTS", "job"]).await);
    hand_over(guard, Waiter::for_mutex(&a, "job").await).await.release().await.unwrap();
}

async fn a_primary_that_has_become_a_replica_is_left(layout: Layout) {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let client = connect(&with_option(&layout.url(&servers.url()), "replicas=0"), LONG).await;
    let first = lock(&client, "job").await;
    let token = first.token();
    first.release().await.unwrap();
    servers.primary().await.wait_for_replicas(1).await;

    let primary = servers.fail_over().await;
    servers.start().await;
    let second = lock(&client, "job").await;
    assert!(second.token() > token);
    assert!(primary.call::<bool>(&["EXISTS", "job"]).await);
}

/// As in a partition, the old primary goes on taking writes from the clients that reach it.
async fn nothing_is_granted_on_a_primary_that_has_not_heard_of_its_demotion(layout: Layout) {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let url = layout.url(&servers.url());
    let stale = connect(&url, LONG).await;
    lock(&stale, "job").await.release().await.unwrap();
    let old = servers.primary().await;
    old.wait_for_replicas(1).await;
    old.run(&["ACL", "SETUSER", "testkit", "-slaveof", "-replicaof"]).await;

    let new = servers.fail_over().await;
    let direct = connect(&layout.url(&new.url()), LONG).await;
    let guard = lock(&direct, "job").await;
    assert!(is_busy(&stale, "job").await);
    assert!(is_busy(&connect(&url, LONG).await, "job").await);
    assert!(old.is_primary().await);

    old.run(&["ACL", "SETUSER", "testkit", "+@all"]).await;
    servers.start().await;
    hand_over(guard, Waiter::for_mutex(&stale, "job").await).await.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn by_default_a_grant_waits_for_the_replica_until_that_is_gone() {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let client = connect(&servers.url(), LONG).await;
    let [primary, replica] = servers.servers() else { unreachable!() };
    let before = calls(primary, "wait").await;
    lock(&client, "job").await.release().await.unwrap();
    assert!(calls(primary, "wait").await > before);
    replica.stop().await;
    lock(&client, "job").await.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_grant_also_waits_for_a_replica_that_is_not_announced() {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let ([primary, replica], sentinel) = (servers.servers(), &servers.sentinels()[0]) else {
        unreachable!()
    };
    replica.run(&["CONFIG", "SET", "replica-announced", "no"]).await;
    let listed = || sentinel.call::<Vec<Vec<String>>>(&["SENTINEL", "REPLICAS", Sentinel::NAME]);
    wait::until("it is hidden", || async { listed().await.is_empty() }).await;
    let client = connect(&servers.url_through(&[sentinel.address()]), LONG).await;
    let before = calls(primary, "wait").await;
    lock(&client, "job").await.release().await.unwrap();
    assert!(calls(primary, "wait").await > before);
}

/// The sentinel declares the three others down one by one, in any order.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn nothing_is_granted_on_a_primary_that_is_cut_off_with_one_sentinel() {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let [near, far @ ..] = servers.sentinels() else { unreachable!() };
    let client = connect(&servers.url_through(&[near.address()]), SHORT).await;
    servers.servers()[1..].iter().chain(far).for_each(Server::pause);
    let error = client.mutex("job").lock().timeout(2 * SHORT + SHORT / 2).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    let replicas: Vec<Vec<String>> = near.call(&["SENTINEL", "REPLICAS", Sentinel::NAME]).await;
    assert!(replicas[0].iter().any(|field| field == "s-down-time"), "{replicas:?}");
}

/// The majority could promote the other replica, which would lack the grant.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn nor_on_one_that_is_cut_off_with_one_of_two_replicas() {
    let servers = Sentinel::launch(Options::new(), 2).await;
    let [near, far @ ..] = servers.sentinels() else { unreachable!() };
    let url = servers.url_through(&[near.address()]);
    let client = connect(&url, LONG).await;
    servers.servers()[2..].iter().chain(far).for_each(Server::pause);
    let error = client.mutex("job").lock().timeout(2 * SHORT + SHORT / 2).await.unwrap_err();
    assert_error(&error, ErrorKind::Unreachable, "1 of the 2 replicas");
    outage(&connect(&url, LONG).await, "other", "1 of the 2 replicas").await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_primary_that_goes_silent_is_left() {
    let servers = Sentinel::launch(Options::new(), 2).await;
    let (a, b) = (connect(&servers.url(), LONG).await, connect(&servers.url(), LONG).await);
    let guard = lock(&a, "job").await;
    let waiter = Waiter::for_mutex(&b, "job").await;
    let old = servers.primary().await;
    old.wait_for_replicas(2).await;
    old.pause();
    servers.successor_of(old).await;
    let_go(hand_over(guard, waiter).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_dead_and_a_silent_sentinel_are_passed_over_and_holders_outlive_all_three() {
    let servers = Sentinel::launch(Options::new(), 1).await;
    let [dead, silent, last] = servers.sentinels() else { unreachable!() };
    dead.stop().await;
    silent.pause();
    let client = connect(&servers.url(), SHORT).await;
    let guard = lock(&client, "job").await;
    last.stop().await;
    assert_renewed(&guard).await;
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn the_url_names_the_primary_the_database_and_both_logins() {
    let servers = Sentinel::launch(Options::new().user("app", "hunter2", "~* &* +@all"), 1).await;
    let unknown = Client::connect(servers.url().replace("/main", "/mian")).await.unwrap_err();
    assert_error(&unknown, ErrorKind::Invalid, "mian");
    let wrong_scheme = failure_of(&servers.sentinels()[0].url()).await;
    assert_error(&wrong_scheme, ErrorKind::Invalid, "redis+sentinel");

    for sentinel in servers.sentinels() {
        sentinel.run(&["ACL", "SETUSER", "watch", "on", ">hunter3", "+@all"]).await;
        sentinel.run(&["ACL", "SETUSER", "default", "off"]).await;
    }
    assert_eq!(Client::connect(servers.url()).await.unwrap_err().kind(), ErrorKind::Refused);
    let url = format!("{}/2?sentinel_user=watch&sentinel_password=hunter3", servers.url());
    let wrong = Client::connect(url.replace("hunter3", "hunter4")).await.unwrap_err();
    assert_error(&wrong, ErrorKind::Refused, "sentinel");
    assert!(!wrong.to_string().contains("hunter"), "{wrong}");

    let client = connect(&url, LONG).await;
    let _guard = lock(&client, "job").await;
    let primary = servers.primary().await;
    assert!(primary.info("db2").await.is_some());
    assert_eq!(primary.info("db0").await, None);
}

/// The sentinels list the old primary as a replica long before it has a copy.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn an_old_primary_that_comes_back_costs_no_lock() {
    let user = Options::new().user("app", "secret", "~* &* +@all");
    let servers = Sentinel::launch(user.config("user blind on >secret ~* &* +@all -info"), 1).await;
    let (old, new) = (servers.primary().await, servers.crash_primary().await);
    let client = connect(&servers.url(), SHORT).await;
    let blind = connect(&servers.url().replace("app:", "blind:"), SHORT).await;
    let guards = [lock(&client, "job").await, lock(&blind, "other").await];

    new.run(&["CONFIG", "SET", "repl-diskless-sync-delay", "4"]).await;
    old.restart_empty().await;
    servers.start().await;
    guards.iter().for_each(|guard| guard.check().unwrap());
    until_grants_wait(&client, new).await;
    until_grants_wait(&blind, new).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn replicas_that_go_silent_cost_no_lock_at_the_default_settings() {
    let servers = Sentinel::launch(Options::new(), 2).await;
    for sentinel in servers.sentinels() {
        sentinel
            .run(&["SENTINEL", "SET", Sentinel::NAME, "down-after-milliseconds", "30000"])
            .await;
    }
    let client = Client::connect(servers.url()).await.unwrap();
    let guard = lock(&client, "job").await;
    servers.servers()[1].pause();
    until_granting(&client, "other").await;
    wait::until("a newcomer is not held up", || async {
        Client::connect(servers.url()).await.unwrap().mutex("new").try_lock().await.is_ok()
    })
    .await;
    servers.servers()[2].pause();
    until_granting(&client, "other").await;
    guard.check().unwrap();
}
