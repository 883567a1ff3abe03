//! docs/transactions.md

use std::time::Duration;

use fencepost::{Client, ErrorKind, Outcome, transaction};
use sqlx::AssertSqlSafe;
use testkit::deployment::Deployment;
use testkit::sql::Server;

use crate::released::support::{self, Shell};

type AppError = anyhow::Error;

const POSTGRES: &str = "
INSERT INTO fencepost_fences AS f (name, format, issuer, token)
VALUES (convert_to(:name, 'UTF8'), 1, :issuer, :token)
ON CONFLICT (name) DO UPDATE SET token = excluded.token
WHERE f.format = 1 AND f.issuer = excluded.issuer AND f.token <= excluded.token
RETURNING token";

const MYSQL: &str = "
INSERT INTO fencepost_fences (name, format, issuer, token) VALUES (:name, 1, :issuer, :token)
ON DUPLICATE KEY UPDATE token = IF(format = 1 AND issuer = :issuer, GREATEST(token, :token), token);
SELECT token FROM fencepost_fences
WHERE name = :name AND format = 1 AND issuer = :issuer AND token = :token FOR UPDATE";

const SQLITE: &str = "
INSERT INTO fencepost_fences AS f (name, format, issuer, token)
VALUES (CAST(:name AS BLOB), 1, :issuer, :token)
ON CONFLICT (name) DO UPDATE SET token = excluded.token
WHERE f.format = 1 AND f.issuer = excluded.issuer AND f.token <= excluded.token
RETURNING token";

const MOVE: &str = "
-- From Redis to ZooKeeper
UPDATE fencepost_fences SET issuer = 'zookeeper', token = 0 WHERE issuer = 'redis';";

const PSQL: &str = r#"
# Under fencepost run
psql "$DATABASE_URL" --single-transaction -v ON_ERROR_STOP=1 \
  -v name="$FENCEPOST_NAME" -v issuer=redis -v token="$FENCEPOST_TOKEN" \
  -f fence.sql -f work.sql"#;

/// Runs the page's Rust and SQL on one database. A macro, as sqlx's types differ for each.
macro_rules! follow_the_page {
    ($database:ty, $url:expr, $recipe:expr) => {{
        type Tx<'c> = sqlx::Transaction<'c, $database>;
        type Pool = sqlx::Pool<$database>;

        async fn add(tx: &mut Tx<'_>, cents: u32) -> Result<u32, AppError> {
            let insert = format!("INSERT INTO entries VALUES ({cents})");
            sqlx::query(AssertSqlSafe(insert)).execute(&mut **tx).await?;
            Ok(cents)
        }

        async fn handle(pool: &Pool, request: &u32) -> Result<Outcome<u32>, AppError> {
            let (payment_id, request) = (String::from("payment-7"), *request);
            let mut tx = pool.begin().await?;
            let outcome = transaction::once(&mut tx, "recharge", &payment_id)
                .fingerprint(&request)
                .run(async |tx| add(tx, request).await)
                .await?; // Outcome::Ran or Outcome::Replayed
            tx.commit().await?;
            Ok(outcome)
        }

        let pool = Pool::connect($url).await?;
        let client = Client::builder("memory:").namespace("shop").connect().await?;
        sqlx::query("CREATE TABLE entries (cents int)").execute(&pool).await?;
        transaction::create_tables(&pool).await?;

        // Row lock
        let mut tx = pool.begin().await?;
        transaction::lock(&mut tx, "order/7").await?; // or .timeout(d), or try_lock
        add(&mut tx, 1).await?;
        let mut rival = pool.begin().await?;
        assert!(!transaction::try_lock(&mut rival, "order/7").await?);
        rival.rollback().await?;
        tx.commit().await?; // this releases it
        let mut tx = pool.begin().await?;
        transaction::lock(&mut tx, "order/7").timeout(Duration::from_secs(2)).await?;
        tx.commit().await?;
        assert_eq!(transaction::prune(&pool, Duration::from_secs(86400)).await?, 0);

        // Fence
        let sell = async || {
            client
                .mutex("stock/42")
                .lock()
                .run(async |held| {
                    let mut tx = pool.begin().await?;
                    held.fence(&mut tx).await?; // first in the transaction
                    add(&mut tx, 2).await?;
                    tx.commit().await?;
                    Ok::<_, AppError>(u64::from(held.token()))
                })
                .await
        };
        let token = sell().await?;

        // From other languages and scripts
        let passes = async |name: &str, issuer: &str, token: u64| {
            let sql = $recipe.replace(":name", &format!("'{name}'"));
            let sql = sql.replace(":issuer", &format!("'{issuer}'"));
            let sql = sql.replace(":token", &token.to_string());
            !sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&pool).await.unwrap().is_empty()
        };
        assert!(!passes("shop:stock/42", "memory", token - 1).await);
        assert!(!passes("shop:stock/42", "redis", token).await);
        assert!(passes("shop:stock/42", "memory", token).await);
        assert!(passes("shop:stock/42", "memory", i64::MAX as u64).await);
        let overtaken = sell().await.unwrap_err().downcast::<fencepost::Error>()?;
        assert_eq!(overtaken.kind(), ErrorKind::Lost);

        // Moving to another store
        assert!(passes("moved", "redis", 100).await);
        sqlx::raw_sql(MOVE).execute(&pool).await?;
        assert!(!passes("moved", "redis", 101).await);
        assert!(passes("moved", "zookeeper", 1).await);

        // Run once, and Retrying
        for is_duplicate in [false, true] {
            let request = 500;
            let outcome = loop {
                match handle(&pool, &request).await {
                    Err(error) if transaction::should_retry(error.as_ref()) => continue,
                    outcome => break outcome,
                }
            }?;
            assert_eq!((outcome.is_replayed(), outcome.into_inner()), (is_duplicate, 500));
        }

        let entries = sqlx::query_scalar::<_, i32>("SELECT cents FROM entries ORDER BY cents");
        assert_eq!(entries.fetch_all(&pool).await?, [1, 2, 500]);
    }};
}

#[tokio::test]
async fn on_sqlite() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let url = format!("sqlite://{}/shop.db?mode=rwc", directory.path().display());
    follow_the_page!(sqlx::Sqlite, &url, SQLITE);
    Ok(())
}

#[tokio::test]
#[ignore = "needs mariadb-server: run scripts/test"]
async fn on_mysql() -> anyhow::Result<()> {
    let server = support::mysql().await;
    follow_the_page!(sqlx::MySql, &server.url(), MYSQL);
    Ok(())
}

#[tokio::test]
#[ignore = "needs postgresql and redis-server: run scripts/test"]
async fn on_postgres() -> anyhow::Result<()> {
    let (server, redis) = tokio::join!(support::postgres(), support::redis());
    follow_the_page!(sqlx::Postgres, &server.url(), POSTGRES);

    let (shell, database) = (Shell::on(&redis.url()), server.database());
    let fence = POSTGRES.replace(":name", ":'name'").replace(":issuer", ":'issuer'");
    shell.write("fence.sql", &format!("{fence} \\gset\n"));
    shell.write("work.sql", "INSERT INTO entries VALUES (9);");
    shell.write("job.sh", PSQL);
    let line = format!("DATABASE_URL={} fencepost run job -- sh job.sh", database.url());
    shell.run(&line).exits(0);
    database.execute("UPDATE fencepost_fences SET token = token * 2 WHERE name = 'job'").await;
    shell.run(&line).exits(3);
    assert_eq!(database.number("SELECT count(*) FROM entries WHERE cents = 9").await, 1);
    Ok(())
}
