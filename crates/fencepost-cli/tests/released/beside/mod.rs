//! The released command and this one on the same store, as during an upgrade or a rollback.

mod breaking;
mod local;
mod locks;
mod newer;
mod once;
mod site;

use std::thread;

use testkit::deployment::Deployment;
use testkit::redis::{self, Cluster, Layout, Sentinel};
use testkit::sql::{self, MySql, PgBouncer, Postgres, Settings};
use testkit::zookeeper;

use self::site::{Check, Site, Version};

/// In the year 2096, as a token.
const AHEAD_OF_THE_CLOCK: u64 = 4_000_000_000_000_000;

const CHECKS: [Check; 8] = [
    locks::a_mutex_excludes,
    locks::readers_share_and_exclude_writers,
    locks::names_mean_the_same,
    locks::waiters_are_woken_in_order,
    locks::a_semaphore_is_shared,
    once::a_success_is_replayed,
    once::a_failure_runs_again,
    once::an_interruption_is_seen,
];

/// Runs every check both ways, on a store that the released command has used first.
fn upgrade(url: &str) {
    upgrade_with_breaks_on(url, url);
}

fn upgrade_with_breaks_on(url: &str, url_for_breaks: &str) {
    locks::tokens_rise(&Site::new(url), Version::Old, 0);
    thread::scope(|scope| {
        scope.spawn(|| breaking::no_successor_starts_beside_a_broken_holder(url_for_breaks));
        scope.spawn(|| newer::check(url));
        for (one, other) in [(Version::Old, Version::New), (Version::New, Version::Old)] {
            scope.spawn(move || CHECKS.iter().for_each(|check| check(&Site::new(url), one, other)));
        }
    });
}

/// On an empty store, whose tables or nodes this version therefore makes.
fn roll_back(url: &str) {
    locks::a_mutex_excludes(&Site::new(url), Version::New, Version::Old);
    once::a_success_is_replayed(&Site::new(url), Version::New, Version::Old);
}

/// Tokens that follow the clock would rise even if each version had a counter of its own.
async fn counter_is_shared(url: &str, raise: impl AsyncFnOnce(&str)) {
    let site = Site::new(url);
    // A name's counter is made by its first grant.
    site.hold(Version::Old, "run NAME").release();
    raise(site.name()).await;
    locks::tokens_rise(&site, Version::New, AHEAD_OF_THE_CLOCK);
}

fn raise_counters() -> String {
    format!("UPDATE fencepost_counters SET highest = {AHEAD_OF_THE_CLOCK}")
}

#[tokio::test]
#[ignore = "needs the released command: run scripts/test"]
async fn on_local() {
    let store = testkit::local::Local::empty();
    upgrade(&store.url());
    let raise = async |_: &str| assert!(local::execute(&store, &raise_counters()).await > 0);
    counter_is_shared(&store.url(), raise).await;
    local::a_release_wakes(&store, Version::Old, Version::New).await;
    local::a_release_wakes(&store, Version::New, Version::Old).await;
    roll_back(&testkit::local::Local::empty().url());
}

async fn check_redis(url: &str, primary: &redis::Server) {
    upgrade(url);
    let ahead = AHEAD_OF_THE_CLOCK.to_string();
    counter_is_shared(url, async |_| primary.run(&["SET", "fencepost:token", &ahead]).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released command: run scripts/test"]
async fn on_redis() {
    let server = redis::Server::launch(redis::Options::new()).await;
    check_redis(&server.url(), &server).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released command: run scripts/test"]
async fn on_redis_in_redissons_layout() {
    let server = redis::Server::launch(redis::Options::new()).await;
    let url = Layout::Redisson.url(&server.url());
    upgrade(&url);
    let raise = async |name: &str| {
        let counter = format!("redisson_lock_token:{{{name}}}");
        server.run(&["SET", &counter, &AHEAD_OF_THE_CLOCK.to_string()]).await;
    };
    counter_is_shared(&url, raise).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released command: run scripts/test"]
async fn on_redis_sentinel() {
    let sentinel = Sentinel::launch(redis::Options::new(), 1).await;
    check_redis(&sentinel.url(), sentinel.primary().await).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the released command: run scripts/test"]
async fn on_redis_cluster() {
    let cluster = Cluster::launch(redis::Options::new(), 0).await;
    upgrade(&cluster.url());
}

#[tokio::test]
#[ignore = "needs zookeeper and the released command: run scripts/test"]
async fn on_zookeeper() {
    // A break waits for the longest session that the server allows, and the rest need a long one.
    let brief = format!("maxSessionTimeout={}", breaking::LEASE_MS);
    let (server, for_breaks) = tokio::join!(
        zookeeper::Server::launch(zookeeper::Options::new()),
        zookeeper::Server::launch(zookeeper::Options::new().config(&brief)),
    );
    upgrade_with_breaks_on(&server.url(), &for_breaks.url());
}

async fn check_sql(server: &impl sql::Server) {
    upgrade(&server.url());
    let raise = async |_: &str| server.database().execute(&raise_counters()).await;
    counter_is_shared(&server.url(), raise).await;
    roll_back(&server.fresh_database().await.url());
}

#[tokio::test]
#[ignore = "needs postgresql and the released command: run scripts/test"]
async fn on_postgres() {
    check_sql(&Postgres::launch(Settings::quick()).await).await;
}

#[tokio::test]
#[ignore = "needs postgresql, pgbouncer and the released command: run scripts/test"]
async fn on_pgbouncer() {
    check_sql(&PgBouncer::launch(Settings::quick()).await).await;
}

#[tokio::test]
#[ignore = "needs mariadb-server and the released command: run scripts/test"]
async fn on_mysql() {
    check_sql(&MySql::launch(Settings::quick()).await).await;
}
