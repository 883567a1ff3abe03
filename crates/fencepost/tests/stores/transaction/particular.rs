//! What only PostgreSQL or SQLite, or one of their set-ups, does.

use std::process::Command;
use std::time::Duration;

use fencepost::transaction::{create_tables, lock, once, should_retry};
use fencepost::{Client, ErrorKind, Outcome};
use futures_util::future::try_join_all;
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, Executor, PgConnection, PgPool, SqlitePool};
use testkit::proxy::Proxy;
use testkit::sql::{PgBouncer, Server, Settings};
use testkit::wait;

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
    let mut impatient = pool.begin().await.unwrap();
    let busy = lock(&mut impatient, "order").timeout(Duration::ZERO).await.unwrap_err();
    assert_eq!([should_retry(&while_held), should_retry(&busy)], [true, false]);
    holder.commit().await.unwrap();
    let afterwards = lock(&mut stale, "order").await.unwrap_err();
    assert_eq!([while_held.kind(), afterwards.kind()], [ErrorKind::RetryTransaction; 2]);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_lock_and_a_fence_take_one_round_trip_each() {
    let (site, _) = postgres().await;
    let proxy = Proxy::start(site.database().address());
    // A pool would check its connections in the background, which would be counted too.
    let url = site.database().through(proxy.address()).url();
    let mut connection = PgConnection::connect(&url).await.unwrap();
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let mut tx = connection.begin().await.unwrap();
    let before = proxy.round_trips();
    lock(&mut tx, "order").timeout(Duration::from_secs(60)).await.unwrap();
    guard.fence(&mut tx).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
    proxy.cut();
    let error = guard.fence(&mut tx).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(std::error::Error::source(&error).unwrap().is::<sqlx::Error>());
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

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_call_inside_the_transaction_that_makes_the_tables_says_why_it_cannot_go_on() {
    let site = Site::new(Kind::Postgres).await;
    let pool = PgPool::connect(&site.url()).await.unwrap();
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let (mut outer, mut inner) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
    lock(&mut outer, "order").await.unwrap();
    let calls = async { tokio::join!(guard.fence(&mut inner), create_tables(&pool)) };
    let (fenced, made) = tokio::time::timeout(wait::PATIENCE, calls).await.expect("they hang");
    for error in [fenced.unwrap_err(), made.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Busy);
        assert!(error.to_string().contains("is creating fencepost's tables"), "{error}");
    }
    outer.commit().await.unwrap();
    guard.fence(&mut inner).await.unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn the_documented_script_with_a_stamp_stops_once_it_is_stale() {
    let (site, _) = postgres().await;
    site.database().execute("CREATE TABLE sales (id serial)").await;
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("work.sql"), "INSERT INTO sales DEFAULT VALUES;").unwrap();
    let mutex = Client::connect("memory:").await.unwrap().mutex("stock");
    let older = mutex.lock().await.unwrap().stamp().unwrap();
    let newer = mutex.lock().await.unwrap().stamp().unwrap();
    for (stamp, passes) in [(&older, true), (&newer, true), (&older, false)] {
        let mut script = Command::new("sh");
        script.args(["-c", documented("# With the stamp")]).current_dir(&directory);
        script.env("DATABASE_URL", site.url()).env("FENCEPOST_STAMP", stamp.as_str());
        let output = script.output().unwrap();
        assert_eq!(output.status.success(), passes, "{output:?}");
    }
    assert_eq!(site.database().number("SELECT count(*) FROM sales").await, 2);
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn each_refusal_of_a_fence_is_counted_and_logged() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let site = Site::new(Kind::Sqlite).await;
    let pool = SqlitePool::connect(&site.url()).await.unwrap();
    create_tables(&pool).await.unwrap();
    let guard = Client::connect("memory:").await.unwrap().mutex("stock").lock().await.unwrap();
    let (recorder, log) = (DebuggingRecorder::new(), tempfile::NamedTempFile::new().unwrap());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(logger);

    let stamp = guard.stamp().unwrap();
    let mut tx = pool.begin().await.unwrap();
    stamp.fence(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    for change in ["token = token + 1", "issuer = 'redis'"] {
        let change = format!("UPDATE fencepost_fences SET {change}");
        pool.execute(sqlx::AssertSqlSafe(change)).await.unwrap();
        stamp.fence(&mut pool.begin().await.unwrap()).await.unwrap_err();
    }

    let mut counts = Vec::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        if key.key().name() == "fencepost_fence_refusals_total" {
            assert_eq!(value, DebugValue::Counter(1));
            counts.extend(key.key().labels().map(|label| label.value().to_owned()));
        }
    }
    counts.sort();
    assert_eq!(counts, ["other_store", "stale"]);
    let log = std::fs::read_to_string(log).unwrap();
    assert_eq!(log.matches("the database refused a fence").count(), 2, "{log}");
}
