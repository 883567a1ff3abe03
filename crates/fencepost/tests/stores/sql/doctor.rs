//! What `doctor` finds on live servers.

use testkit::deployment::Deployment;
use testkit::sql::{MySql, PgBouncer, Postgres, Server, Settings};

use super::support::*;

async fn found(url: &str) -> Vec<&'static str> {
    findings(&Box::pin(connect(url, LONG)).await).await
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn postgres_has_each_weak_setting_named() {
    let server = Postgres::launch(Settings::durable()).await;
    let (database, url) = (server.database(), server.url());
    let diagnosis = connect(&url, LONG).await.diagnose().await.unwrap();
    assert!(diagnosis.server.starts_with("PostgreSQL 1"), "{diagnosis:?}");
    assert!(diagnosis.round_trip.is_some() && diagnosis.findings.is_empty(), "{diagnosis:?}");

    prepare(&url).await;
    let standby = server.standby().await;
    wait::until("the standby streams", || async { found(&url).await == ["replication"] }).await;
    assert!(found(&standby.url()).await.contains(&"read-only"));
    database.execute("ALTER DATABASE fencepost SET synchronous_commit = local").await;
    assert_eq!(found(&url).await, ["replication", "synchronous-commit"]);
    drop(standby);

    database.execute("ALTER DATABASE fencepost SET synchronous_commit = off").await;
    database.execute("ALTER TABLE fencepost_fences SET UNLOGGED").await;
    database.execute("ALTER SYSTEM SET autovacuum = off").await;
    database.execute("SELECT pg_reload_conf()").await;
    let expected = ["autovacuum", "persistence", "synchronous-commit"];
    wait::until("all are named", || async { found(&url).await == expected }).await;
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run scripts/test"]
async fn pgbouncer_is_found_to_deliver_no_wake_ups() {
    let pooler = PgBouncer::launch(Settings::quick()).await;
    assert_eq!(found(&pooler.url()).await, ["persistence", "wake-ups"]);
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn mysql_has_each_weak_setting_named() {
    let settings = Settings::durable().set("log-bin", "binlog").set("sync-binlog", "1");
    let server = MySql::launch(settings).await;
    let (database, url) = (server.database(), server.url());
    let diagnosis = connect(&url, LONG).await.diagnose().await.unwrap();
    let product = if MySql::is_oracle() { "MySQL " } else { "MariaDB " };
    assert!(diagnosis.server.starts_with(product), "{diagnosis:?}");
    assert!(diagnosis.round_trip.is_some() && diagnosis.findings.is_empty(), "{diagnosis:?}");

    prepare(&url).await;
    for (setting, weak, sound, code) in [
        ("innodb_flush_log_at_trx_commit", "2", "1", "persistence"),
        ("sync_binlog", "0", "1", "persistence"),
        ("max_allowed_packet", "1048576", "16777216", "packet-size"),
        ("binlog_format", "STATEMENT", "ROW", "binlog-format"),
        ("read_only", "ON", "OFF", "read-only"),
    ] {
        database.execute(&format!("SET GLOBAL {setting} = {weak}")).await;
        assert!(found(&url).await.contains(&code), "{setting}");
        database.execute(&format!("SET GLOBAL {setting} = {sound}")).await;
    }
    database.execute("ALTER TABLE fencepost_fences ENGINE = MyISAM").await;
    assert!(found(&url).await.contains(&"engine"));
}
