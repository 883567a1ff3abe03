//! What only PostgreSQL or SQLite, or one of their set-ups, does.

use std::process::Command;
use std::time::Duration;

use fencepost::transaction::{create_tables, lock, once};
use fencepost::{Client, ErrorKind, Outcome};
use futures_util::future::try_join_all;
use sqlx::postgres::PgConnectOptions;
use sqlx::{Executor, PgPool, SqlitePool};
use testkit::proxy::Proxy;
use testkit::sql::{PgBouncer, Server, Settings};

use super::site::{Kind, Site, documented};

async fn postgres() -> (Site, PgPool) {
    let site = Site::new(Kind::Postgres).await;
    let pool = PgPool::connect(&site.url()).await.unwrap();
    create_tables(&pool).await.unwrap();
    (site, pool)
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_refuses_the_lock_to_a_stale_snapshot() {
    let (_site, pool) = postgres().await;
    for level in ["BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN ISOLATION LEVEL SERIALIZABLE"] {
        let mut stale = pool.begin_with(level).await.unwrap();
        stale.execute("SELECT 1").await.unwrap();
        let mut holder = pool.begin().await.unwrap();
        lock(&mut holder, "order").await.unwrap();
        holder.commit().await.unwrap();
        let error = lock(&mut stale, "order").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::RetryTransaction);
    }
}

#[tokio::test]
async fn sqlite_tells_a_transaction_that_has_read_to_start_again() {
    let site = Site::new(Kind::Sqlite).await;
    let pool = SqlitePool::connect(&site.url()).await.unwrap();
    pool.execute("PRAGMA journal_mode = WAL").await.unwrap();
    create_tables(&pool).await.unwrap();
    let (mut stale, mut holder) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    stale.execute("SELECT count(*) FROM fencepost_fences").await.unwrap();
    lock(&mut holder, "order").await.unwrap();
    let while_held = lock(&mut stale, "order").await.unwrap_err();
    holder.commit().await.unwrap();
    let afterwards = lock(&mut stale, "order").await.unwrap_err();
    assert_eq!([while_held.kind(), afterwards.kind()], [ErrorKind::RetryTransaction; 2]);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_lock_and_a_fence_take_one_round_trip_each() {
    let (site, _) = postgres().await;
    let proxy = Proxy::start(site.database().address());
    let pool = PgPool::connect(&site.database().through(proxy.address()).url()).await.unwrap();
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    let before = proxy.round_trips();
    lock(&mut tx, "order").timeout(Duration::from_secs(60)).await.unwrap();
    guard.fence(&mut tx).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
    proxy.cut();
    assert_eq!(guard.fence(&mut tx).await.unwrap_err().kind(), ErrorKind::Unreachable);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn the_documented_script_stops_on_a_stale_token() {
    let (site, _) = postgres().await;
    site.database().execute("CREATE TABLE sales (id serial)").await;
    let directory = tempfile::tempdir().unwrap();
    let quoted =
        documented("-- PostgreSQL").replace(":name", ":'name'").replace(":issuer", ":'issuer'");
    std::fs::write(directory.path().join("fence.sql"), quoted + r"\gset").unwrap();
    std::fs::write(directory.path().join("work.sql"), "INSERT INTO sales DEFAULT VALUES;").unwrap();
    for (token, passes) in [("33", true), ("34", true), ("33", false)] {
        let mut script = Command::new("sh");
        script.args(["-c", documented("# Under fencepost run")]).current_dir(&directory);
        script.env("DATABASE_URL", site.url()).env("FENCEPOST_LOCK", "it's stock");
        script.env("FENCEPOST_ISSUER", "redis");
        let output = script.env("FENCEPOST_TOKEN", token).output().unwrap();
        assert_eq!(output.status.success(), passes, "{output:?}");
    }
    assert_eq!(site.database().number("SELECT count(*) FROM sales").await, 2);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run scripts/test"]
async fn all_of_it_works_through_pgbouncer() {
    let server = PgBouncer::launch(Settings::quick()).await;
    let options = server.database().url().parse::<PgConnectOptions>().unwrap();
    let pool = PgPool::connect_with(options.extra_float_digits(None)).await.unwrap();
    create_tables(&pool).await.unwrap();
    let client = Client::connect("memory:").await.unwrap();
    let callback = async |index: i32| {
        let guard = client.mutex(format!("stock {index}")).lock().await?;
        let mut tx = pool.begin().await?;
        guard.fence(&mut tx).await?;
        lock(&mut tx, "order").timeout(Duration::from_secs(60)).await?;
        let outcome = once(&mut tx, "recharge", "payment").run(async |_| anyhow::Ok(index)).await?;
        tx.commit().await?;
        anyhow::Ok(outcome)
    };
    let outcomes = try_join_all((0..30).map(&callback)).await.unwrap();
    let replay = Outcome::Replayed(outcomes[0].into_inner());
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == replay).count(), 29);
}
