//! Names in many slots, and slots that move.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use fencepost::{Client, ErrorKind, Held};
use futures_util::future::{join_all, try_join_all};
use testkit::deployment::Deployment;
use testkit::redis::{Cluster, Layout, Migration, Options, Server};
use testkit::tls::Certificates;
use testkit::wait;

use super::support::*;

in_both_layouts!(
    names_with_any_braces_are_separate_locks,
    names_in_different_slots_are_locked_together,
    a_batch_is_one_script_for_each_slot,
    a_held_lock_and_its_queue_survive_resharding,
    no_rival_is_granted_at_any_step_of_a_migration,
    a_busy_name_has_one_holder_at_a_time_while_its_slot_moves,
    a_held_lock_and_its_queue_survive_both_kinds_of_failover,
    a_silent_shard_does_not_disturb_the_others,
    a_failover_in_the_middle_of_a_migration_admits_no_second_holder,
);

async fn launch_cluster(layout: Layout, replicas: usize) -> (Cluster, String) {
    let cluster = Cluster::launch(Options::new(), replicas).await;
    let url = layout.url(&cluster.url());
    (cluster, url)
}

/// Moves all the keys of a name's slot, and crashes its source. Also gives the promoted replica.
async fn crash_in_migration<'a>(cluster: &'a Cluster, name: &str) -> (Migration<'a>, &'a Server) {
    let migration = cluster.begin_migration(name).await;
    while migration.move_key().await {}
    cluster.primary_of(name).await.wait_for_replicas(1).await;
    (migration, cluster.crash_primary(name).await)
}

async fn set_node_timeout(cluster: &Cluster, milliseconds: &str) {
    for node in cluster.nodes().iter().filter(|node| node.is_running()) {
        node.run(&["CONFIG", "SET", "cluster-node-timeout", milliseconds]).await;
    }
}

async fn names_with_any_braces_are_separate_locks(layout: Layout) {
    let (_cluster, url) = launch_cluster(layout, 0).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let mut names = vec!["a", "{a}", "{a}a", "{a}{a}", "x{a}y", "{{a}}", "}{a}", "{é}\0\n", "é *"];
    let odd = ["{", "}", "{}", "}{", "a{b", "a}b", "a{}b", "{}{a}"];
    match layout {
        Layout::Plain => names.extend(odd),
        Layout::Redisson => {
            for name in odd {
                let error = a.mutex(name).try_lock().await.unwrap_err();
                assert_error(&error, ErrorKind::Invalid, "brace");
            }
        }
    }
    let mut held = Vec::new();
    for name in &names {
        let guard = a.mutex(name).try_lock().await.unwrap().expect(name);
        held.push((guard, Waiter::for_mutex(&b, name).await));
    }
    let listed: Vec<_> = a.list("").await.unwrap().into_iter().map(|it| it.name).collect();
    names.sort_unstable();
    assert_eq!(listed, names);
    for (guard, waiter) in held {
        hand_over(guard, waiter).await.release().await.unwrap();
    }
}

/// Scenario 19.
async fn names_in_different_slots_are_locked_together(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let names: Vec<_> = (0..12).map(|index| format!("account/{index}")).collect();
    let all = a.lock_all(&names).await.unwrap();
    let mut shards = HashSet::new();
    for name in &names {
        let primary = cluster.primary_of(name).await;
        assert!(primary.call::<bool>(&["EXISTS", name]).await);
        assert!(is_busy(&b, name).await);
        shards.insert(primary.address());
    }
    assert_eq!(shards.len(), 3);
    all.release().await.unwrap();
    assert!(b.list("").await.unwrap().is_empty());
}

async fn a_batch_is_one_script_for_each_slot(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let client = connect(&url, LONG).await;
    let lock_many = async |round: u32| {
        let locks = (0..120).map(|it| client.mutex(format!("{{{}}}{round}/{it}", it % 6)).lock());
        try_join_all(locks).await.unwrap()
    };
    let _loads_the_scripts = lock_many(0).await;
    join_all(cluster.nodes().iter().map(|node| node.run(&["CONFIG", "RESETSTAT"]))).await;

    let _guards = lock_many(1).await;
    let mut scripts = 0;
    for node in cluster.nodes() {
        assert_eq!(node.info("errorstat_CROSSSLOT").await, None);
        assert_eq!(node.info("errorstat_MOVED").await, None);
        scripts += calls(node, "evalsha").await;
    }
    assert!((6..=30).contains(&scripts), "{scripts} scripts for 120 locks in 6 slots");
}

async fn a_held_lock_and_its_queue_survive_resharding(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let (a, b) = (connect(&url, SHORT).await, connect(&url, SHORT).await);
    let (alone, followed) = (lock(&a, "{job}alone").await, lock(&a, "job").await);
    let waiter = Waiter::for_mutex(&b, "job").await;

    // Large slots take longer than a lease to move.
    let migration = cluster.begin_migration("job").await;
    assert_renewed(&followed).await;
    migration.finish().await;
    assert_renewed(&followed).await;
    alone.release().await.unwrap();
    hand_over(followed, waiter).await.release().await.unwrap();
}

async fn no_rival_is_granted_at_any_step_of_a_migration(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&a, "job").await;
    let waiter = Waiter::for_mutex(&b, "job").await;
    let migration = cluster.begin_migration("job").await;
    loop {
        let error = b.mutex("job").lock().timeout(SHORT / 10).await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unreachable), "{error:?}");
        if !migration.move_key().await {
            break;
        }
    }
    migration.finish().await;
    guard.check().unwrap();
    hand_over(guard, waiter).await.release().await.unwrap();
}

async fn a_busy_name_has_one_holder_at_a_time_while_its_slot_moves(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let clients = [connect(&url, LONG).await, connect(&url, LONG).await];
    let (grants, done) = (RefCell::new(Vec::<Held>::new()), Cell::new(false));
    let contend = async |client| {
        while !done.get() {
            let guard = lock(client, "job").await;
            if let Some(last) = grants.borrow().last() {
                assert!(
                    last.check().is_err() && last.token() < guard.token(),
                    "{last:?} {guard:?}"
                );
            }
            grants.borrow_mut().push(guard.held());
            tokio::time::sleep(Duration::from_millis(2)).await;
            let_go(guard).await;
        }
    };
    let reshard = async {
        for _ in 0..5 {
            cluster.reshard("job").await;
            let before = grants.borrow().len();
            wait::until("grants go on", || async { grants.borrow().len() > before + 5 }).await;
        }
        done.set(true);
    };
    tokio::join!(reshard, join_all(clients.iter().cycle().take(4).map(contend)));
}

async fn a_held_lock_and_its_queue_survive_both_kinds_of_failover(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 1).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&a, "job").await;
    let waiter = Waiter::for_mutex(&b, "job").await;
    cluster.fail_over("job").await;
    assert!(is_busy(&b, "job").await);
    let guard = hand_over(guard, waiter).await;

    cluster.start().await;
    let waiter = Waiter::for_mutex(&a, "job").await;
    cluster.crash_primary("job").await;
    assert!(is_busy(&a, "job").await);
    let_go(hand_over(guard, waiter).await).await;
}

async fn a_silent_shard_does_not_disturb_the_others(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 0).await;
    let names = ["a", "b", "c"];
    let shards = join_all(names.map(|name| cluster.primary_of(name))).await;
    assert_eq!(shards.iter().map(|shard| shard.address()).collect::<HashSet<_>>().len(), 3);
    let client = connect(&url, SHORT).await;
    let mut guards = join_all(names.map(|name| lock(&client, name))).await;

    shards[1].pause();
    let cut_off = guards.remove(1);
    assert_renewed(&guards[0]).await;
    assert_eq!(cut_off.check().unwrap_err().kind(), ErrorKind::Lost);
    for (guard, name) in guards.into_iter().zip(["a", "c"]) {
        hand_over(guard, Waiter::for_mutex(&client, name).await).await.release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_silent_shard_does_not_hold_up_the_others_records() {
    let (cluster, url) = launch_cluster(Layout::Plain, 0).await;
    let client = connect(&url, LONG).await;
    let run = |key: usize| client.once("job", key.to_string()).run(async |_| anyhow::Ok(()));
    try_join_all((0..24).map(run)).await.unwrap();
    let silent = &cluster.nodes()[0];
    let cut_off = silent.call::<Vec<String>>(&["KEYS", "fencepost:record:*"]).await.len();
    assert!((1..24).contains(&cut_off));

    silent.pause();
    let replays = join_all((0..24).map(run)).await;
    assert_eq!(replays.iter().filter(|replay| replay.is_err()).count(), cut_off);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn one_live_seed_is_enough_and_the_wrong_scheme_is_named() {
    let (cluster, _) = launch_cluster(Layout::Plain, 0).await;
    let seeds = [testkit::process::free_address(), cluster.nodes()[2].address()];
    use_everything(&cluster.url_through(&seeds)).await;

    let elsewhere = cluster.primary_of("a").await;
    assert_ne!(elsewhere.address(), cluster.primary_of("job").await.address());
    assert_error(&failure_of(&elsewhere.url()).await, ErrorKind::Invalid, "redis+cluster");
    let single = Server::launch(Options::new()).await;
    let error = Client::connect(cluster.url_through(&single.addresses())).await.unwrap_err();
    assert_error(&error, ErrorKind::Invalid, "cluster");
}

async fn a_failover_in_the_middle_of_a_migration_admits_no_second_holder(layout: Layout) {
    let (cluster, url) = launch_cluster(layout, 1).await;
    let (holder, rival) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = lock(&holder, "job").await;
    assert!(is_busy(&rival, "job").await);
    let (migration, promoted) = crash_in_migration(&cluster, "job").await;

    // Valkey tells its replicas of a migration, so there it just goes on.
    let goes_on = promoted.call::<String>(&["CLUSTER", "NODES"]).await.contains("->-");
    for client in [&rival, &connect(&url, LONG).await] {
        outage(client, "job", if goes_on { "being migrated" } else { "--cluster fix" }).await;
    }
    assert_eq!(cluster.primary_of("b").await.address(), promoted.address());
    until_granting(&rival, "b").await;

    if goes_on {
        migration.finish().await;
        return drop(hand_over(guard, Waiter::for_mutex(&rival, "job").await).await);
    }
    assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
    migration.finish().await;
    assert!(lock(&rival, "job").await.token() > guard.token());
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_silent_target_of_a_migration_is_not_taken_to_import_nothing() {
    let (cluster, url) = launch_cluster(Layout::Plain, 1).await;
    let (holder, rival) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let _guard = lock(&holder, "job").await;
    let (migration, promoted) = crash_in_migration(&cluster, "job").await;
    let goes_on = promoted.call::<String>(&["CLUSTER", "NODES"]).await.contains("->-");
    set_node_timeout(&cluster, "600000").await;

    let target = migration.target();
    target.pause();
    let unheard = format!("until {} says which slots it imports", target.address());
    outage(&rival, "job", &unheard).await;

    target.resume();
    until_granting(&rival, "b").await;
    outage(&rival, "job", if goes_on { "being migrated" } else { "--cluster fix" }).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_promoted_node_that_takes_no_new_connection_is_used_once_all_have_answered() {
    let (cluster, url) = launch_cluster(Layout::Plain, 1).await;
    let (promoted, other) = (cluster.fail_over("b").await, cluster.primary_of("a").await);
    cluster.start().await;
    set_node_timeout(&cluster, "600000").await;
    let (holder, client) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let _guard = lock(&holder, "b").await;
    client.status("b").await.unwrap();
    let mut admin = promoted.connection().await.unwrap();
    let no_more = redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).take();
    no_more.exec_async(&mut admin).await.unwrap();

    other.pause();
    let error = client.force_break("b").await.unwrap_err();
    assert_error(&error, ErrorKind::Unreachable, "which slots it imports");
    other.resume();
    let broken = wait::until_some("it is used", || async { client.force_break("b").await.ok() });
    assert_eq!(broken.await.len(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_promoted_node_is_used_without_a_shard_that_is_marked_as_failed() {
    let (cluster, url) = launch_cluster(Layout::Plain, 1).await;
    cluster.fail_over("b").await;
    let (primary, replica) = cluster.shard_of("a").await;
    replica.stop().await;
    primary.stop().await;
    let guard = lock(&connect(&url, LONG).await, "b").await;
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn replicas_that_die_cost_no_lock_at_the_default_settings() {
    let (cluster, url) = launch_cluster(Layout::Plain, 2).await;
    set_node_timeout(&cluster, "15000").await;
    let client = Client::connect(url).await.unwrap();
    let guard = lock(&client, "job").await;
    let primary = cluster.primary_of("job").await;
    for node in cluster.nodes() {
        if node.info("master_port").await == Some(primary.address().port().to_string()) {
            node.stop().await;
            until_granting(&client, "{job}other").await;
        }
    }
    assert_eq!(primary.info("connected_slaves").await.unwrap(), "0");
    guard.check().unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_cluster_that_needs_every_shard_is_named_as_the_cause() {
    const SETTING: &str = "cluster-require-full-coverage";
    let (cluster, url) = launch_cluster(Layout::Plain, 0).await;
    join_all(cluster.nodes().iter().map(|node| node.run(&["CONFIG", "SET", SETTING, "yes"]))).await;
    let client = connect(&url, LONG).await;
    let found = client.diagnose().await.unwrap().findings;
    assert!(matches!(&found[..], [it] if it.remedy.contains(SETTING)), "{found:?}");

    let (living, dead) = (cluster.primary_of("a").await, cluster.primary_of("b").await);
    dead.stop().await;
    let is_down = || async { living.try_call::<bool>(&["EXISTS", "a"]).await.is_err() };
    wait::until("the others notice", is_down).await;
    outage(&client, "a", SETTING).await;
    wait::until("a new client is told too", || async {
        Client::connect(&url).await.is_err_and(|error| error.to_string().contains(SETTING))
    })
    .await;
}

/// The script has started by then, and each version words its error differently.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_script_that_meets_a_key_that_has_moved_is_an_outage() {
    let (cluster, url) = launch_cluster(Layout::Plain, 0).await;
    let client = connect(&url, LONG).await;
    let guard = lock(&client, "job").await;
    let waiter = Waiter::for_mutex(&client, "job").await;
    let migration = cluster.begin_migration("job").await;
    migration.move_named(b"fencepost:order:{job}").await;
    let error = client.status("job").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    migration.finish().await;
    hand_over(guard, waiter).await.release().await.unwrap();
}

/// As hosted clusters do.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn nodes_that_announce_addresses_may_have_a_certificate_for_the_urls_name() {
    let files = Arc::new(Certificates::generate());
    let (cert, key) = files.issue("named", &["localhost"]);
    let options = Options::new().tls(&files).config(format!("tls-cert-file {cert:?}"));
    let cluster = Cluster::launch(options.config(format!("tls-key-file {key:?}")), 0).await;
    use_everything(&cluster.url().replace("127.0.0.1", "localhost")).await;
    assert_error(&failure_of(&cluster.url()).await, ErrorKind::Refused, "certificate");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_numbered_database_works_where_the_cluster_has_one() {
    let probe = Server::launch(Options::new()).await;
    let has_databases =
        !probe.call::<Vec<String>>(&["CONFIG", "GET", "cluster-databases"]).await.is_empty();
    let options = Options::new().config(if has_databases { "cluster-databases 4" } else { "" });
    let cluster = Cluster::launch(options, 0).await;
    let in_database = |number| format!("{}/{number}", cluster.url());
    assert_error(&failure_of(&in_database(9)).await, ErrorKind::Invalid, "database 9");
    if has_databases {
        let _guard = lock(&connect(&in_database(0), LONG).await, "job").await;
        use_everything(&in_database(2)).await;
        assert!(connect(&in_database(2), LONG).await.list("").await.unwrap().is_empty());
    }
}
