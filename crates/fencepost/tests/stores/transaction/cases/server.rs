//! Cases in which several transactions write at once.

use std::time::Duration;

use fencepost::transaction::{create_tables, lock, once, prune, should_retry, try_lock};
use fencepost::{ErrorKind, Held};
use futures_util::future::try_join_all;
use tokio::sync::Barrier;

use super::KIND;
use super::bench::{
    BALANCE, Bench, Tx, connect, credit, execute, kind, note, number, recharge, rivals,
};
use crate::transaction::site::Kind;

pub(crate) async fn new_names_do_not_disturb_each_other(bench: &Bench) {
    for level in KIND.levels() {
        // Nobody commits until all have their rows, so a wait would hang and a conflict fail.
        let all_in = Barrier::new(16);
        let taking = async |index| {
            let name = format!("{level} {index}");
            let mut tx = bench.begin_at(&level).await?;
            lock(&mut tx, &name).await?;
            rivals(&name).await.0.fence(&mut tx).await?;
            all_in.wait().await;
            anyhow::Ok(tx.commit().await?)
        };
        try_join_all((0..16).map(&taking)).await.unwrap();
    }
    assert_eq!(bench.row_locks().await, 48);
}

pub(crate) async fn a_deadlock_means_retry_and_nothing_of_it_commits(bench: &Bench) {
    let both_hold = Barrier::new(2);
    let crossing = async |first, second| {
        let mut tx = bench.begin().await;
        lock(&mut tx, first).await.unwrap();
        note(&mut tx).await.unwrap();
        both_hold.wait().await;
        match lock(&mut tx, second).await {
            Ok(()) => tx.commit().await.map(|()| None),
            Err(error) => {
                assert!(should_retry(&error));
                // MySQL has left the transaction, and would commit this write by itself.
                assert_eq!(note(&mut tx).await.is_err(), KIND == Kind::MySql);
                tx.rollback().await.map(|()| Some(error.kind()))
            }
        }
    };
    let (one, other) = tokio::try_join!(crossing("a", "b"), crossing("b", "a")).unwrap();
    assert_eq!(one.xor(other), Some(ErrorKind::RetryTransaction));
    assert_eq!(bench.count("notes").await, 1);
}

pub(crate) async fn a_deadlock_inside_the_work_records_nothing(bench: &Bench) {
    bench.execute("INSERT INTO accounts VALUES (1, 0)").await;
    let credit = async |tx: &mut Tx<'_>, id: i64| {
        let update = format!("UPDATE accounts SET balance = balance + 1 WHERE id = {id}");
        execute(&mut **tx, &update).await
    };
    for (swallow, runs) in [(false, 1), (true, 2)] {
        let both_hold = Barrier::new(2);
        let crossing = async |first, second| {
            let mut tx = bench.begin().await;
            let call = once(&mut tx, "transfer", format!("{swallow} {first}"));
            let outcome = call.run(async |tx| {
                credit(tx, first).await?;
                both_hold.wait().await;
                credit(tx, second).await.or_else(|error| if swallow { Ok(()) } else { Err(error) })
            });
            let failure = outcome.await.err();
            assert!(swallow || failure.as_ref().is_none_or(|error| should_retry(error.as_ref())));
            // Even a caller who ignores the error commits no part of the failed run.
            tx.commit().await.unwrap();
            failure.is_some()
        };
        let (one, other) = tokio::join!(crossing(0, 1), crossing(1, 0));
        assert_ne!(one, other);
        assert_eq!(bench.count(&format!("accounts WHERE balance = {runs}")).await, 2);
        assert_eq!(bench.count("fencepost_once").await, runs);
    }
}

pub(crate) async fn a_closure_cannot_hide_that_the_transaction_is_gone(bench: &Bench) {
    bench.execute("INSERT INTO accounts VALUES (1, 0)").await;
    let both_hold = Barrier::new(2);
    let crossing = async |first: i64, second: i64| {
        let mut tx = bench.begin().await;
        note(&mut tx).await.unwrap();
        let touch = |id| format!("UPDATE accounts SET balance = balance + 1 WHERE id = {id}");
        let call = once(&mut tx, "transfer", first.to_string()).run(async |tx| {
            execute(&mut **tx, &touch(first)).await?;
            both_hold.wait().await;
            execute(&mut **tx, &touch(second)).await.map_err(|_| anyhow::anyhow!("declined"))
        });
        let is_gone = call.await.is_err_and(|error| should_retry(error.as_ref()));
        tx.commit().await.unwrap();
        i64::from(!is_gone)
    };
    let (one, other) = tokio::join!(crossing(0, 1), crossing(1, 0));
    // PostgreSQL undoes only the closure's writes.
    assert_eq!(one + other, if KIND == Kind::MySql { 1 } else { 2 });
    assert_eq!(bench.count("notes").await, one + other);
}

async fn enter(call: &str, tx: &mut Tx<'_>, name: &str, held: &Held) -> anyhow::Result<()> {
    match call {
        "lock" => lock(tx, name).await?,
        "timed lock" => lock(tx, name).timeout(Duration::from_secs(60)).await?,
        "once" => once(tx, "sale", name).run(async |_| anyhow::Ok(())).await?.into_inner(),
        _ => held.fence(tx).await?,
    }
    Ok(())
}

pub(crate) async fn a_snapshot_from_before_the_last_holder_means_retry(bench: &Bench) {
    let [committed, repeatable, _] = &KIND.levels()[..] else { panic!() };
    let mut missed = Vec::new();
    for call in ["lock", "timed lock", "fence", "fence by a successor", "once"] {
        for level in [committed, repeatable] {
            let name = format!("{call} {level}");
            let (older, newer) = rivals(&name).await;
            // The second time, the row is in the snapshot already, and with the same token.
            for &is_last in if call == "once" { &[true][..] } else { &[false, true] } {
                let mut late = bench.begin_at(level).await.unwrap();
                number(&mut *late, BALANCE).await.unwrap();
                let mut holder = bench.begin().await;
                enter(call, &mut holder, &name, &older).await.unwrap();
                let balance = credit(&mut holder).await.unwrap();
                holder.commit().await.unwrap();

                let held = if is_last && call.ends_with("successor") { &newer } else { &older };
                match enter(call, &mut late, &name, held).await {
                    Ok(()) if number(&mut *late, BALANCE).await.unwrap() == balance => {}
                    Ok(()) => missed.push(format!("{name} {is_last}")),
                    refusal => {
                        assert_eq!(
                            (kind(refusal), level),
                            (ErrorKind::RetryTransaction, repeatable)
                        );
                    }
                }
                late.rollback().await.unwrap();
            }
        }
    }
    assert!(missed.is_empty(), "these read a stale balance: {missed:#?}");
}

/// At each database's default level.
pub(crate) async fn waiting_before_the_first_read_needs_no_retry(bench: &Bench) {
    for call in ["lock", "timed lock", "fence", "once"] {
        let (older, newer) = rivals(call).await;
        let (mut holder, mut tx) = (bench.begin().await, bench.begin().await);
        enter(call, &mut holder, call, &older).await.unwrap();
        let balance = credit(&mut holder).await.unwrap();
        enter("once", &mut tx, "another", &newer).await.unwrap();
        // On Oracle's MySQL, a lock after other statements takes the snapshot.
        if !(KIND == Kind::MySql && testkit::sql::MySql::is_oracle()) {
            lock(&mut tx, "another").await.unwrap();
        }
        let (entered, ()) = tokio::join!(enter(call, &mut tx, call, &newer), async {
            bench.until_blocked(1).await;
            holder.commit().await.unwrap();
        });
        entered.unwrap();
        assert_eq!(number(&mut *tx, BALANCE).await.unwrap(), balance, "{call}");
        tx.rollback().await.unwrap();
    }
}

/// At each database's default level.
pub(crate) async fn calls_in_a_row_need_no_retry(bench: &Bench) {
    for call in ["lock", "timed lock", "fence", "once"] {
        let (guard, _) = rivals(call).await;
        let mut holder = bench.begin().await;
        lock(&mut holder, "busy").await.unwrap();
        let mut tx = bench.begin().await;
        let rest = async |tx: &mut Tx<'_>| {
            lock(tx, "free").await?;
            // As a framework sets one, or Python's check that a transaction is open.
            sqlx::raw_sql("SAVEPOINT callers").execute(&mut **tx).await?;
            lock(tx, "busy").await?;
            bench.execute("UPDATE accounts SET balance = balance + 1").await;
            number(&mut **tx, BALANCE).await
        };
        let reading = async {
            if call == "once" {
                return Ok(once(&mut tx, "sale", "1").run(rest).await?.into_inner());
            }
            enter(call, &mut tx, call, &guard).await?;
            rest(&mut tx).await
        };
        let (balance, ()) = tokio::join!(reading, async {
            bench.until_blocked(1).await;
            holder.commit().await.unwrap();
        });
        assert_eq!(balance.expect(call), bench.balance().await, "{call}");
        tx.commit().await.unwrap();
    }
}

/// At each database's default level.
pub(crate) async fn a_read_after_the_callers_own_row_lock_is_fresh(bench: &Bench) {
    let mut stale = Vec::new();
    for call in ["lock", "timed lock", "fence", "once", "once"] {
        let mut tx = bench.begin().await;
        enter(call, &mut tx, call, &rivals(call).await.0).await.unwrap();
        bench.execute("UPDATE accounts SET balance = balance + 1").await;
        let locked = number(&mut *tx, &format!("{BALANCE} FOR UPDATE")).await.unwrap();
        if number(&mut *tx, BALANCE).await.unwrap() != locked {
            stale.push(call);
        }
        tx.commit().await.unwrap();
    }
    assert!(stale.is_empty(), "{stale:?}");
}

/// MariaDB has such a waiter start over, which must leave it with the lock and without a snapshot.
pub(crate) async fn a_waiter_at_a_names_first_use_holds_it_and_reads_nothing_stale(bench: &Bench) {
    for call in ["lock", "timed lock", "fence"] {
        let (guard, _) = rivals(call).await;
        let [mut holder, mut tx, mut third] =
            [bench.begin().await, bench.begin().await, bench.begin().await];
        enter(call, &mut holder, call, &guard).await.unwrap();
        let balance = credit(&mut holder).await.unwrap();
        let (entered, ()) = tokio::join!(enter(call, &mut tx, call, &guard), async {
            bench.until_blocked(1).await;
            holder.commit().await.unwrap();
        });
        entered.unwrap();
        bench.execute("UPDATE accounts SET balance = balance + 1").await;
        let (entered, ()) = tokio::join!(enter(call, &mut third, call, &guard), async {
            bench.until_blocked(1).await;
            assert_eq!(credit(&mut tx).await.unwrap(), balance + 2, "{call}");
            tx.commit().await.unwrap();
        });
        entered.unwrap();
        assert_eq!(number(&mut *third, BALANCE).await.unwrap(), balance + 2, "{call}");
        third.rollback().await.unwrap();
    }
}

pub(crate) async fn a_fence_inside_once_can_ask_for_a_retry(bench: &Bench) {
    let (guard, _) = rivals("stock").await;
    let mut late = bench.begin_at(&KIND.levels()[1]).await.unwrap();
    number(&mut *late, BALANCE).await.unwrap();
    let mut earlier = bench.begin().await;
    guard.fence(&mut earlier).await.unwrap();
    earlier.commit().await.unwrap();
    let sale = once(&mut late, "sale", "1").run(async |tx| guard.fence(tx).await);
    assert_eq!(kind(sale.await), ErrorKind::RetryTransaction);
    guard.check().unwrap();
}

pub(crate) async fn pruning_passes_over_a_held_lock(bench: &Bench) {
    let mut tx = bench.begin().await;
    for name in ["a", "b", "c"] {
        lock(&mut tx, name).await.unwrap();
    }
    tx.commit().await.unwrap();
    let mut holder = bench.begin().await;
    lock(&mut holder, "b").await.unwrap();
    assert_eq!(prune(&bench.pool, Duration::ZERO).await.unwrap(), 2);
    assert!(!try_lock(&mut bench.begin().await, "b").await.unwrap());
}

pub(crate) async fn a_user_who_cannot_create_tables_can_use_them(bench: &Bench) {
    let database = bench.site.database();
    let (user, rights) = (format!("app_{}", database.name()), "SELECT, INSERT, UPDATE, DELETE");
    let (password, tables) = match KIND {
        Kind::Postgres => ("PASSWORD", "ALL TABLES IN SCHEMA public".into()),
        _ => ("IDENTIFIED BY", format!("{}.*", database.name())),
    };
    if KIND == Kind::Postgres {
        // Before PostgreSQL 15, everybody may.
        bench.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
    }
    bench.execute(&format!("CREATE USER {user} {password} 'x'")).await;
    bench.execute(&format!("GRANT {rights} ON {tables} TO {user}")).await;
    let pool = connect(&database.url_as(&user, "x"), 1).await;
    create_tables(&pool).await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    lock(&mut tx, "order").timeout(Duration::from_secs(60)).await.unwrap();
    rivals("stock").await.0.fence(&mut tx).await.unwrap();
    recharge(&mut tx, "payment").await.unwrap();
    tx.commit().await.unwrap();
    let rows = bench.count("fencepost_row_locks").await;
    assert_eq!(prune(&pool, Duration::ZERO).await.unwrap() as i64, rows.max(1));

    bench.execute("DROP TABLE fencepost_row_locks").await;
    assert_eq!(kind(create_tables(&pool).await), ErrorKind::Refused);
    let mut tx = pool.begin().await.unwrap();
    let error = lock(&mut tx, "order").await.unwrap_err();
    assert!(error.to_string().contains("fencepost schema"), "{error}");
    note(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(bench.count("notes").await, 1);
}
