//! The manual's driver for tokio-postgres, and what the routine does only on PostgreSQL.

use std::time::Duration;

use fencepost::transaction::{self, DriverTransaction, SqlDriver, SqlError};
use fencepost::{Client, ErrorKind, Guard, Held, Outcome, SqlDialect};
use futures_util::future::try_join_all;
use testkit::proxy::Proxy;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::site::{Kind, Site, documented};

struct TokioPostgres;

impl SqlDriver for TokioPostgres {
    type Transaction<'c> = tokio_postgres::Transaction<'c>;
    const DIALECT: SqlDialect = SqlDialect::Postgres;
    const JOINS_STATEMENTS: bool = true;

    async fn run(tx: &mut Self::Transaction<'_>, sql: &str) -> Result<Vec<String>, SqlError> {
        let replies = tx.simple_query(sql).await.map_err(|error| match error.as_db_error() {
            Some(db) => SqlError::database(db.code().code(), db.message()).caused_by(error),
            None => SqlError::connection(&error).caused_by(error),
        })?;
        let values = replies.iter().filter_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => row.get(0).map(String::from),
            _ => None,
        });
        Ok(values.collect())
    }
}

async fn sell(db: &mut tokio_postgres::Client, held: &Held) -> anyhow::Result<()> {
    let mut tx = DriverTransaction::<TokioPostgres>::new(db.transaction().await?).await?;
    held.fence(&mut tx).await?;
    tx.execute("UPDATE stock SET items = items - 1 WHERE id = 42", &[]).await?;
    Ok(tx.into_inner()?.commit().await?)
}

async fn recharge(db: &mut tokio_postgres::Client, payment: &str) -> anyhow::Result<Outcome<u64>> {
    let mut tx = DriverTransaction::<TokioPostgres>::new(db.transaction().await?).await?;
    let credit = "UPDATE accounts SET cents = cents + 500 WHERE id = 1";
    let outcome = transaction::once(&mut tx, "recharge", payment)
        .run(async |tx| anyhow::Ok(tx.execute(credit, &[]).await?))
        .await?;
    tx.into_inner()?.commit().await?;
    Ok(outcome)
}

async fn shop() -> Site {
    let site = Site::new(Kind::Postgres).await;
    let tables = "CREATE TABLE stock AS SELECT 42 AS id, 10 AS items; \
        CREATE TABLE accounts AS SELECT 1 AS id, 0 AS cents";
    site.database().execute(&(fencepost::schema(SqlDialect::Postgres).repeat(2) + tables)).await;
    site
}

async fn connect(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Two guards of one name that both believe to hold it, the older first.
async fn rivals() -> (Guard, Guard) {
    let guard = async || {
        let client = Client::builder("memory:").namespace("shop").connect().await.unwrap();
        client.mutex("stock/42").lock().await.unwrap()
    };
    let older = guard().await;
    loop {
        let newer = guard().await;
        if newer.token() > older.token() {
            return (older, newer);
        }
    }
}

#[test]
fn the_manual_shows_this_code() {
    for heading in ["// The driver", "// Its use"] {
        assert!(include_str!("tokio_postgres.rs").contains(documented(heading)), "{heading}");
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn it_fences_and_runs_once() {
    let (site, (older, newer)) = (shop().await, rivals().await);
    // Spawning also proves that the futures are Send.
    let callbacks = (0..10).map(|_| site.url()).map(|url| {
        tokio::spawn(async move { recharge(&mut connect(&url).await, "payment-7").await.unwrap() })
    });
    let outcomes = try_join_all(callbacks).await.unwrap();
    assert_eq!(outcomes.iter().filter(|it| **it == Outcome::Replayed(1)).count(), 9);
    assert_eq!(site.database().number("SELECT cents FROM accounts").await, 500);

    let proxy = Proxy::start(site.database().address());
    let mut db = connect(&site.database().through(proxy.address()).url()).await;
    sell(&mut db, &newer).await.unwrap();
    let refusal = sell(&mut db, &older).await.unwrap_err().downcast::<fencepost::Error>().unwrap();
    assert_eq!((refusal.is_fenced(), refusal.name()), (true, Some("stock/42")));
    assert_eq!(site.database().number("SELECT items FROM stock").await, 9);

    let tx = db.transaction().await.unwrap();
    let mut tx = DriverTransaction::<TokioPostgres>::new(tx).await.unwrap();
    let before = proxy.round_trips();
    transaction::lock(&mut tx, "order").await.unwrap();
    newer.fence(&mut tx).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
    proxy.cut();
    let error = newer.fence(&mut tx).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(std::error::Error::source(&error).unwrap().is::<tokio_postgres::Error>());
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn under_autocommit_the_routine_works_only_in_a_write() {
    let (site, (older, newer)) = (shop().await, rivals().await);
    let (older, newer) = (older.stamp().unwrap(), newer.stamp().unwrap());
    let db = connect(&site.url()).await;
    let code = |error: tokio_postgres::Error| error.code().unwrap().code().to_owned();
    for alone in [
        "SELECT fencepost_fence($1)",
        "SELECT fencepost_fence(CAST($1 AS text))",
        "SELECT fencepost_fence($1), 'a name may hold (;) and --'",
        "-- name: Fence\n/* a */ select * FROM public.fencepost_fence($1::text, 'stock/42') AS f;",
    ] {
        assert_eq!(code(db.execute(alone, &[&newer.as_str()]).await.unwrap_err()), "FP005");
        let text = (&newer.as_str() as _, tokio_postgres::types::Type::TEXT);
        assert_eq!(code(db.query_typed(alone, &[text]).await.unwrap_err()), "FP005");
        let literal = alone.replace("$1", &format!("'{newer}'"));
        assert_eq!(code(db.batch_execute(&literal).await.unwrap_err()), "FP005");
    }
    assert_eq!(site.database().number("SELECT count(*) FROM fencepost_fences").await, 0);

    // One message is one transaction.
    let sale = "UPDATE stock SET items = items - 1";
    db.batch_execute(&format!("SELECT fencepost_fence('{older}'); {sale}")).await.unwrap();
    let write = documented("-- In the write");
    assert_eq!(db.execute(write, &[&newer.as_str()]).await.unwrap(), 1);
    assert_eq!(code(db.execute(write, &[&older.as_str()]).await.unwrap_err()), "FP002");

    for step in ["BEGIN; SET CONSTRAINTS ALL IMMEDIATE", "SELECT fencepost_fence('?')", sale] {
        db.batch_execute(&step.replace('?', newer.as_str())).await.unwrap();
    }
    db.batch_execute("COMMIT").await.unwrap();
    assert_eq!(site.database().number("SELECT items FROM stock").await, 7);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn the_routine_keeps_to_the_tables_that_it_was_made_for() {
    let (site, (older, newer)) = (shop().await, rivals().await);
    let mut db = connect(&site.url()).await;
    sell(&mut db, &newer).await.unwrap();
    let hiding = "CREATE TEMP TABLE fencepost_fences (LIKE fencepost_fences INCLUDING ALL)";
    db.batch_execute(&format!("{hiding}; SET search_path = ''")).await.unwrap();
    let fence = async |guard: &Guard| {
        let call = format!("SELECT public.fencepost_fence('{}'); SELECT", guard.stamp().unwrap());
        db.batch_execute(&call).await.map_err(|error| error.code().unwrap().code().to_owned())
    };
    assert_eq!((fence(&newer).await, fence(&older).await), (Ok(()), Err("FP002".into())));

    let second = fencepost::schema(SqlDialect::Postgres);
    site.database().execute(&format!("CREATE SCHEMA b; SET search_path = b; {second}")).await;
    assert_eq!(fence(&newer).await, Err("FP001".into()));
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_holder_that_freezes_in_its_transaction_is_cut_off() {
    let (site, (older, newer)) = (shop().await, rivals().await);
    let (mut db, mut successor) = (connect(&site.url()).await, connect(&site.url()).await);
    type Tx<'c> = DriverTransaction<'c, TokioPostgres>;
    let limit = async |db: &tokio_postgres::Client| -> String {
        db.query_one("SHOW idle_in_transaction_session_timeout", &[]).await.unwrap().get(0)
    };
    let mut tx = Tx::new(db.transaction().await.unwrap()).await.unwrap();
    older.fence(&mut tx).idle_timeout(Duration::MAX).await.unwrap();
    assert_eq!(limit(tx.client()).await, "24d");
    tx.into_inner().unwrap().commit().await.unwrap();
    assert_eq!(limit(&db).await, "0");

    let mut frozen = Tx::new(db.transaction().await.unwrap()).await.unwrap();
    older.fence(&mut frozen).idle_timeout(Duration::from_millis(100)).await.unwrap();
    testkit::wait::within("the successor sells", sell(&mut successor, &newer)).await.unwrap();
    assert!(frozen.execute("UPDATE stock SET items = 0", &[]).await.is_err());
    assert_eq!(site.database().number("SELECT items FROM stock").await, 9);
}
