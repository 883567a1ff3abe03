use std::time::{Duration, Instant};

use fencepost::ErrorKind;
use fencepost::transaction::{create_tables, lock, prune, try_lock};
use futures_util::future::try_join_all;

use super::KIND;
use super::bench::{
    BALANCE, Bench, DROP_TABLES, execute, kind, note, number, recharge, retrying, rivals,
};
use crate::transaction::site::Kind;

pub(crate) async fn the_lock_keeps_a_count_exact_at_every_level(bench: &Bench) {
    for level in KIND.levels() {
        let before = bench.balance().await;
        let add_one = || async {
            let mut tx = bench.begin_at(&level).await?;
            lock(&mut tx, &level).await?;
            let balance = number(&mut *tx, BALANCE).await?;
            execute(&mut *tx, &format!("UPDATE accounts SET balance = {balance} + 1")).await?;
            Ok(tx.commit().await?)
        };
        try_join_all((0..16).map(|_| retrying(add_one))).await.unwrap();
        assert_eq!(bench.balance().await, before + 16, "{level}");
    }
}

pub(crate) async fn a_busy_lock_leaves_the_transaction_and_its_settings_alone(bench: &Bench) {
    let setting = match KIND {
        Kind::Postgres => {
            "SELECT sum(setting::int) FROM pg_settings \
             WHERE name IN ('lock_timeout', 'statement_timeout')"
        }
        Kind::MySql => "SELECT @@innodb_lock_wait_timeout",
        Kind::Sqlite => "PRAGMA busy_timeout",
    };
    // The first time, the row that is waited for has not been committed yet.
    for round in 1..=2 {
        let (mut holder, mut tx) = (bench.begin().await, bench.begin().await);
        if KIND == Kind::Postgres {
            execute(&mut *tx, "SET LOCAL lock_timeout = '70s'").await.unwrap();
        }
        let usual = number(&mut *tx, setting).await.unwrap();
        assert!(try_lock(&mut holder, "order").await.unwrap());
        assert!(try_lock(&mut holder, "order").await.unwrap(), "it can be taken twice");

        assert!(!try_lock(&mut tx, "order").await.unwrap());
        let (started, timeout) = (Instant::now(), Duration::from_millis(300));
        assert_eq!(kind(lock(&mut tx, "order").timeout(timeout).await), ErrorKind::Busy);
        assert!((timeout..timeout * 60).contains(&started.elapsed()), "{:?}", started.elapsed());
        assert_eq!(number(&mut *tx, setting).await.unwrap(), usual);

        holder.commit().await.unwrap();
        lock(&mut tx, "order").timeout(Duration::MAX).await.unwrap();
        assert_eq!(number(&mut *tx, setting).await.unwrap(), usual);
        note(&mut tx).await.unwrap();
        assert_eq!(bench.count("notes").await, round - 1, "nothing is committed early");
        tx.commit().await.unwrap();
        assert_eq!(bench.count("notes").await, round);
    }
}

pub(crate) async fn a_waiter_gets_the_lock_when_its_holder_rolls_back(bench: &Bench) {
    let (mut holder, mut tx) = (bench.begin().await, bench.begin().await);
    lock(&mut holder, "order").await.unwrap();
    let waiter = tokio::spawn(async move {
        lock(&mut tx, "order").timeout(Duration::from_secs(60)).await.map(|()| tx)
    });
    bench.until_blocked(1).await;
    assert!(!waiter.is_finished());
    holder.rollback().await.unwrap();
    let _tx = waiter.await.unwrap().unwrap();
    assert!(!try_lock(&mut bench.begin().await, "order").await.unwrap());
}

pub(crate) async fn lock_names_are_bytes_within_limits(bench: &Bench) {
    let (long, longer) = ("é".repeat(256), "x".repeat(513));
    let names =
        ["job", "JOB", "job ", "jób", "🔒", "🔑", "a\0b", "'; --", "$sql$", "\\", "?", &long];
    let mut tx = bench.begin().await;
    for name in ["", "fencepost:x", &longer] {
        assert_eq!(kind(lock(&mut tx, name).await), ErrorKind::Invalid);
    }
    for name in names {
        lock(&mut tx, name).await.unwrap();
    }
    tx.commit().await.unwrap();
    assert_eq!(bench.count("fencepost_row_locks").await, names.len() as i64);
}

pub(crate) async fn pruning_takes_only_idle_rows(bench: &Bench) {
    let mut tx = bench.begin().await;
    for name in 0..600 {
        lock(&mut tx, name.to_string()).await.unwrap();
    }
    rivals("stock").await.0.fence(&mut tx).await.unwrap();
    if KIND == Kind::MySql {
        let of_fences = "DELETE FROM fencepost_row_locks WHERE name LIKE 'fencepost:%'";
        execute(&mut *tx, of_fences).await.unwrap();
    }
    recharge(&mut tx, "first").await.unwrap();
    execute(&mut *tx, "UPDATE fencepost_row_locks SET used_ms = used_ms - 7200000").await.unwrap();
    lock(&mut tx, "7").await.unwrap();
    recharge(&mut tx, "second").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(prune(&bench.pool, Duration::MAX).await.unwrap(), 0);

    assert_eq!(prune(&bench.pool, Duration::from_secs(3600)).await.unwrap(), 599);
    assert_eq!(bench.count("fencepost_once").await, 2);
    bench.execute("UPDATE fencepost_once SET expires_ms = 0").await;
    assert_eq!(prune(&bench.pool, Duration::ZERO).await.unwrap(), 3);
    assert_eq!(bench.count("fencepost_fences").await, 1);
}

pub(crate) async fn first_use_neither_commits_nor_spoils(bench: &Bench) {
    bench.execute(DROP_TABLES).await;
    let (guard, _) = rivals("stock").await;
    for (call, commit) in [("lock", false), ("fence", false), ("once", false), ("lock", true)] {
        let mut tx = bench.begin().await;
        note(&mut tx).await.unwrap();
        let outcome = match call {
            "lock" => lock(&mut tx, "order").await.map_err(Into::into),
            "fence" => guard.fence(&mut tx).await.map_err(Into::into),
            _ => recharge(&mut tx, "payment").await.map(drop),
        };
        if KIND == Kind::MySql {
            assert!(outcome.unwrap_err().to_string().contains("create_tables"));
        } else {
            outcome.unwrap();
        }
        note(&mut tx).await.unwrap();
        if commit { tx.commit().await } else { tx.rollback().await }.unwrap();
        assert_eq!(bench.count("notes").await, if commit { 2 } else { 0 }, "{call}");
    }
}

pub(crate) async fn many_can_create_the_tables_at_once(bench: &Bench) {
    bench.execute(DROP_TABLES).await;
    try_join_all((0..8).map(|_| create_tables(&bench.pool))).await.unwrap();
    if KIND != Kind::MySql {
        bench.execute(DROP_TABLES).await;
    }
    try_join_all((0..8).map(|_| retrying(|| bench.recharge("payment")))).await.unwrap();
    assert_eq!(bench.balance().await, 1);
}
