//! A driver that takes one statement at a time, as most of Python's do.

use std::time::Duration;

use fencepost::transaction::{DriverTransaction, SqlDriver, SqlError, lock, once, try_lock};
use fencepost::{ErrorKind, Outcome, SqlDialect};
use sqlx::mysql::MySqlDatabaseError;
use sqlx::{AssertSqlSafe, Executor, Row};

use super::bench::{Bench, DROP_TABLES, Tx, credit, execute, kind, note, rivals};
use super::cancel::finishes;
use super::{Db, KIND};
use crate::transaction::site::Kind;

struct OneByOne;

impl SqlDriver for OneByOne {
    type Transaction<'c> = Tx<'c>;
    const DIALECT: SqlDialect = match KIND {
        Kind::Postgres => SqlDialect::Postgres,
        Kind::MySql => SqlDialect::MySql,
        Kind::Sqlite => SqlDialect::Sqlite,
    };

    async fn run(tx: &mut Self::Transaction<'_>, sql: &str) -> Result<Vec<String>, SqlError> {
        let unquoted = sql.split("$run$").step_by(2).flat_map(|it| it.split("$sql$").step_by(2));
        assert!(!unquoted.collect::<String>().contains(';'), "several statements: {sql}");
        let connection: &mut <Db as sqlx::Database>::Connection = tx;
        let rows = connection.fetch_all(AssertSqlSafe(sql)).await.map_err(|error| {
            let error = error.into_database_error().unwrap();
            match error.try_downcast_ref::<MySqlDatabaseError>() {
                Some(error) => SqlError::database(error.number(), error.message()),
                None => SqlError::database(error.code().unwrap(), error.message()),
            }
        })?;
        Ok(rows.iter().map(|row| row.try_get_unchecked(0).unwrap()).collect())
    }
}

async fn begin(bench: &Bench) -> DriverTransaction<'static, OneByOne> {
    DriverTransaction::new(bench.begin().await).await.unwrap()
}

pub(crate) async fn another_driver_locks_fences_and_runs_once(bench: &Bench) {
    if KIND != Kind::MySql {
        bench.execute(DROP_TABLES).await;
    }
    let (older, newer) = rivals("stock").await;
    for expected in [Outcome::Ran(1), Outcome::Replayed(1)] {
        let mut tx = begin(bench).await;
        newer.fence(&mut tx).await.unwrap();
        lock(&mut tx, "order").timeout(Duration::from_secs(60)).await.unwrap();
        let declined = once(&mut tx, "s", "declined").run(async |tx| -> anyhow::Result<()> {
            credit(tx).await?;
            execute(&mut ***tx, "INSERT INTO accounts VALUES (0, 0)").await
        });
        assert!(declined.await.unwrap_err().is::<sqlx::Error>());
        let outcome = once(&mut tx, "s", "k").run(async |tx| credit(tx).await).await;
        assert_eq!(outcome.unwrap(), expected);
        if expected.is_replayed() {
            let mut rival = begin(bench).await;
            assert!(!try_lock(&mut rival, "order").await.unwrap());
            rival.into_inner().unwrap().rollback().await.unwrap();
        }
        tx.into_inner().unwrap().commit().await.unwrap();
    }
    assert_eq!((bench.balance().await, bench.count("fencepost_once").await), (1, 1));

    let mut tx = begin(bench).await;
    note(&mut tx).await.unwrap();
    let sale = once(&mut tx, "s", "stale").run(async |tx| older.fence(tx).await);
    assert_eq!(kind(sale.await), ErrorKind::Lost);
    assert_eq!(kind(tx.into_inner()), ErrorKind::Invalid);
    assert_eq!(bench.count("notes").await, 0);
}

pub(crate) async fn another_driver_is_refused_under_autocommit(bench: &Bench) {
    let mut ended = bench.begin().await;
    execute(&mut *ended, "ROLLBACK").await.unwrap();
    let error = DriverTransaction::<OneByOne>::new(ended).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");

    let mut tx = begin(bench).await;
    execute(&mut **tx, "ROLLBACK").await.unwrap();
    let late = once(&mut tx, "s", "k").run(async |tx| credit(tx).await).await;
    assert_eq!(kind(late), ErrorKind::RetryTransaction);
    if KIND != Kind::Sqlite {
        assert_eq!(kind(rivals("stock").await.0.fence(&mut tx).await), ErrorKind::RetryTransaction);
    }
    assert_eq!(bench.count("fencepost_once").await, 0);
}

pub(crate) async fn another_driver_commits_no_part_of_a_dropped_call(bench: &Bench) {
    for cut in 1.. {
        let mut tx = begin(bench).await;
        let finished =
            finishes(cut, once(&mut tx, "s", "k").run(async |tx| credit(tx).await)).await;
        if let Ok(tx) = tx.into_inner() {
            tx.commit().await.unwrap();
        }
        let kept = i64::from(finished);
        assert_eq!((bench.balance().await, bench.count("fencepost_once").await), (kept, kept));
        if finished {
            break;
        }
    }
}
