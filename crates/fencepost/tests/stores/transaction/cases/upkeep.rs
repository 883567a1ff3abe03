//! What others do to the tables themselves must neither hang nor fail a caller.

use std::time::Duration;

use fencepost::ErrorKind;
use fencepost::transaction::{lock, once, prune, try_lock};
use sqlx::Connection;
use testkit::wait;

use super::KIND;
use super::bench::{BALANCE, Bench, Tx, execute, kind, note, number};
use crate::transaction::site::Kind;

/// One run in 16 sweeps, so these miss it once in 30,000 times.
async fn runs_that_sweep(tx: &mut Tx<'_>, scope: &str) {
    for key in 0..160 {
        once(tx, scope, key.to_string()).run(async |_| anyhow::Ok(())).await.unwrap();
    }
}

pub(crate) async fn a_locked_table_is_waited_for_no_longer_than_a_row(bench: &Bench) {
    let (locking, setting) = match KIND {
        Kind::Postgres => ("BEGIN; LOCK fencepost_row_locks, fencepost_once IN SHARE MODE", "0"),
        _ => ("LOCK TABLES fencepost_row_locks READ, fencepost_once READ", "@@lock_wait_timeout"),
    };
    let mut dump = bench.pool.acquire().await.unwrap().detach();
    execute(&mut dump, locking).await.unwrap();
    let (mut tx, setting) = (bench.begin().await, format!("SELECT {setting}"));
    let usual = number(&mut *tx, &setting).await.unwrap();
    let attempts = async {
        assert!(!try_lock(&mut tx, "order").await.unwrap());
        let timed = lock(&mut tx, "order").timeout(Duration::from_millis(50));
        assert_eq!(kind(timed.await), ErrorKind::Busy);
        let run = once(&mut tx, "s", "k").try_run(async |_| anyhow::Ok(()));
        assert_eq!(run.await.unwrap(), None);
    };
    tokio::time::timeout(wait::PATIENCE, attempts).await.expect("it waits for the table");
    dump.close().await.unwrap();
    assert_eq!(number(&mut *tx, &setting).await.unwrap(), usual);
    note(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(bench.count("notes").await, 1);
}

pub(crate) async fn a_sweep_that_meets_another_fails_nobody(bench: &Bench) {
    bench.recharge("expired").await.unwrap();
    bench.recharge("changed").await.unwrap();
    bench.execute("UPDATE fencepost_once SET expires_ms = 0").await;
    let mut tx = bench.begin_at(&KIND.levels()[1]).await.unwrap();
    if KIND == Kind::MySql {
        // The default since MariaDB 11.6.
        execute(&mut *tx, "/*M!101108 SET innodb_snapshot_isolation = ON */").await.unwrap();
    }
    number(&mut *tx, BALANCE).await.unwrap();
    bench.recharge("changed").await.unwrap();
    prune(&bench.pool, Duration::ZERO).await.unwrap();
    bench.execute("UPDATE fencepost_once SET expires_ms = 1").await;
    runs_that_sweep(&mut tx, "late").await;
    tx.commit().await.unwrap();
    assert_eq!(bench.count("fencepost_once WHERE expires_ms > 1").await, 160);

    if KIND == Kind::Postgres {
        let level = &KIND.levels()[2];
        let (one, other) = tokio::join!(bench.begin_at(level), bench.begin_at(level));
        let (mut one, mut other) = (one.unwrap(), other.unwrap());
        bench.execute("TRUNCATE fencepost_once").await;
        tokio::join!(runs_that_sweep(&mut one, "one"), runs_that_sweep(&mut other, "other"));
        one.commit().await.unwrap();
        other.commit().await.unwrap();
    }
}
