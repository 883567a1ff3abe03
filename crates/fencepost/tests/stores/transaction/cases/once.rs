use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Result, anyhow};
use fencepost::once::State;
use fencepost::transaction::{lock, once, prune};
use fencepost::{ErrorKind, Outcome};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use testkit::wait;

use super::KIND;
use super::bench::{Bench, Tx, credit, execute, kind, note, number, recharge, retrying};

async fn never<T>(_: &mut Tx<'_>) -> Result<T> {
    panic!("the work ran")
}

pub(crate) async fn duplicates_at_once_credit_once_at_every_level(bench: &Bench) {
    for (level, balance) in KIND.levels().into_iter().zip(1..) {
        // Spawning also proves that the futures are Send.
        let callbacks = (0..10).map(|_| {
            let (pool, level) = (bench.pool.clone(), level.clone());
            tokio::spawn(retrying(move || {
                let (pool, level) = (pool.clone(), level.clone());
                async move {
                    let mut tx = pool.begin_with(sqlx::AssertSqlSafe(level.clone())).await?;
                    let call = once(&mut tx, "recharge", &level).fingerprint(&100);
                    let outcome = call.run(async |tx| credit(tx).await).await?;
                    tx.commit().await?;
                    Ok(outcome)
                }
            }))
        });
        let outcomes = try_join_all(callbacks).await.unwrap();
        let count = |wanted| outcomes.iter().filter(|it| *it.as_ref().unwrap() == wanted).count();
        assert_eq!([Outcome::Ran(balance), Outcome::Replayed(balance)].map(count), [1, 9]);
        assert_eq!(bench.balance().await, balance);
    }
}

pub(crate) async fn a_duplicate_takes_over_from_a_rollback(bench: &Bench) {
    for (level, balance) in KIND.levels().into_iter().zip(1..) {
        let mut winner = bench.begin_at(&level).await.unwrap();
        recharge(&mut winner, &level).await.unwrap();
        let duplicate = || async {
            let mut tx = bench.begin_at(&level).await?;
            let outcome = recharge(&mut tx, &level).await?;
            tx.commit().await?;
            Ok(outcome)
        };
        let (outcomes, ()) =
            tokio::join!(try_join_all((0..3).map(|_| retrying(duplicate))), async {
                bench.until_blocked(3).await;
                winner.rollback().await.unwrap();
            });
        assert_eq!(outcomes.unwrap().iter().filter(|it| it.is_replayed()).count(), 2);
        assert_eq!(bench.balance().await, balance);
    }
}

pub(crate) async fn a_failure_or_a_panic_is_undone_and_not_recorded(bench: &Bench) {
    let mut tx = bench.begin().await;
    note(&mut tx).await.unwrap();
    for ending in ["error", "bad statement", "panic"] {
        let failing = once(&mut tx, "recharge", "payment").run(async |tx| {
            credit(tx).await?;
            match ending {
                "error" => Err(anyhow!("declined")),
                "bad statement" => execute(&mut **tx, "INSERT INTO accounts VALUES (0, 0)").await,
                _ => std::panic::resume_unwind(Box::new(())),
            }
        });
        match AssertUnwindSafe(failing).catch_unwind().await {
            Ok(outcome) => assert!(!outcome.unwrap_err().is::<fencepost::Error>(), "{ending}"),
            Err(_) => assert_eq!(ending, "panic"),
        }
        note(&mut tx).await.unwrap();
    }
    tx.commit().await.unwrap();
    assert_eq!((bench.count("notes").await, bench.count("fencepost_once").await), (4, 0));
    assert_eq!(bench.recharge("payment").await.unwrap(), Outcome::Ran(1));
}

pub(crate) async fn a_duplicate_can_refuse_to_wait(bench: &Bench) {
    let (mut winner, mut tx) = (bench.begin().await, bench.begin().await);
    recharge(&mut winner, "payment").await.unwrap();
    assert_eq!(once(&mut tx, "recharge", "payment").try_run(never::<i64>).await.unwrap(), None);
    let timed = once(&mut tx, "recharge", "payment").timeout(Duration::from_millis(50));
    assert_eq!(kind(timed.run(never::<i64>).await), ErrorKind::Busy);
    winner.commit().await.unwrap();
    let again = once(&mut tx, "recharge", "payment").try_run(never).await.unwrap();
    assert_eq!(again, Some(Outcome::Replayed(1)));

    // Only the wait for the key turns into `None`.
    let client = fencepost::Client::connect("memory:").await.unwrap();
    let _guard = client.mutex("taken").lock().await.unwrap();
    let busy_inside = once(&mut tx, "recharge", "other")
        .try_run(async |_| client.mutex("taken").lock().timeout(Duration::ZERO).await.map(drop));
    assert_eq!(kind(busy_inside.await), ErrorKind::Busy);
}

pub(crate) async fn scopes_keys_and_fingerprints_tell_requests_apart(bench: &Bench) {
    let mut tx = bench.begin().await;
    let longest = "k".repeat(4096);
    let pairs = [("ab", "c"), ("a", "bc"), ("a", "BC"), ("a", "bc "), ("'", "\0"), ("a", &longest)];
    for expected in [Outcome::Ran, Outcome::Replayed] {
        for ((scope, key), balance) in pairs.into_iter().zip(1..) {
            let call = once(&mut tx, scope, key).fingerprint(&100);
            assert_eq!(call.run(credit).await.unwrap(), expected(balance));
        }
    }
    let other_request = once(&mut tx, "ab", "c").fingerprint(&101).run(never::<i64>).await;
    assert_eq!(kind(other_request), ErrorKind::FingerprintMismatch);
    for (scope, key) in [("", "k"), ("s", ""), ("s", &format!("{longest}k"))] {
        assert_eq!(kind(once(&mut tx, scope, key).run(never::<()>).await), ErrorKind::Invalid);
    }
    let unkept = once(&mut tx, "s", "k").keep(Duration::ZERO).run(never::<()>).await;
    assert_eq!(kind(unkept), ErrorKind::Invalid);
    tx.commit().await.unwrap();
    assert_eq!(bench.balance().await, 6);
}

pub(crate) async fn a_result_that_cannot_be_given_never_causes_a_second_run(bench: &Bench) {
    let largest = format!("'$sql$ é{}", "x".repeat(998_980));
    let mut tx = bench.begin().await;
    once(&mut tx, "s", "large").run(async |_| anyhow::Ok(largest.clone())).await.unwrap();
    let too_large = once(&mut tx, "s", "too large")
        .run(async |tx| credit(tx).await.map(|_| "x".repeat(1_000_000)));
    assert_eq!(kind(too_large.await), ErrorKind::ResultNotKept);
    tx.commit().await.unwrap();

    let mut tx = bench.begin().await;
    assert!(once(&mut tx, "s", "large").run(never).await.unwrap() == Outcome::Replayed(largest));
    assert_eq!(kind(once(&mut tx, "s", "large").run(never::<u8>).await), ErrorKind::Incompatible);
    let again = once(&mut tx, "s", "too large").run(never::<String>).await;
    assert_eq!(kind(again), ErrorKind::ResultNotKept);
    assert_eq!(bench.balance().await, 1);
}

pub(crate) async fn records_expire_and_go_by_themselves(bench: &Bench) {
    let mut tx = bench.begin().await;
    let brief = once(&mut tx, "recharge", "payment").keep(Duration::from_millis(50));
    brief.run(credit).await.unwrap();
    tx.commit().await.unwrap();
    wait::until("the key runs again", || async {
        bench.recharge("payment").await.unwrap() == Outcome::Ran(2)
    })
    .await;
    assert_eq!(bench.recharge("payment").await.unwrap(), Outcome::Replayed(2));

    let mut tx = bench.begin().await;
    for key in 0..99 {
        recharge(&mut tx, &format!("old {key}")).await.unwrap();
    }
    execute(&mut *tx, "UPDATE fencepost_once SET expires_ms = 0").await.unwrap();
    tx.commit().await.unwrap();
    let (mut expired, mut runs) = (100, 0);
    while expired > 0 {
        runs += 1;
        assert!(runs < 1000, "{expired} expired records stay");
        bench.recharge(&format!("new {runs}")).await.unwrap();
        let left = bench.count("fencepost_once WHERE expires_ms = 0").await;
        assert!(expired - left <= 64);
        expired = left;
    }
    assert_eq!(bench.count("fencepost_once").await, runs);
}

pub(crate) async fn a_record_is_kept_for_good_by_default(bench: &Bench) {
    bench.recharge("payment").await.unwrap();
    // Every version removes a record by this column alone.
    let millennium = 1000 * 366 * 24 * 3_600_000_i64;
    bench
        .execute(&format!("UPDATE fencepost_once SET expires_ms = expires_ms - {millennium}"))
        .await;
    assert_eq!(prune(&bench.pool, Duration::ZERO).await.unwrap(), 0);
    assert_eq!(bench.recharge("payment").await.unwrap(), Outcome::Replayed(1));
}

/// The runs inside it sweep, and find its claim as expired as the record that shows they have.
pub(crate) async fn work_that_outlasts_its_keep_is_still_recorded(bench: &Bench) {
    let (mut tx, keep) = (bench.begin().await, Duration::from_millis(1));
    let slow = once(&mut tx, "recharge", "slow").keep(keep).run(async |tx| {
        once(tx, "recharge", "bait").keep(keep).run(credit).await?;
        tokio::time::sleep(10 * keep).await;
        let mut runs = 0;
        while number(&mut **tx, "SELECT count(*) FROM fencepost_once").await? == runs + 2 {
            runs += 1;
            recharge(tx, &format!("inner {runs}")).await?;
        }
        anyhow::Ok(runs)
    });
    let runs = slow.await.unwrap().into_inner();
    tx.commit().await.unwrap();
    assert_eq!(bench.count("fencepost_once WHERE body IS NOT NULL").await, runs + 1);
}

pub(crate) async fn once_nests_and_repeats_in_one_transaction(bench: &Bench) {
    let mut outer = bench.begin().await;
    let mut tx = sqlx::Acquire::begin(&mut outer).await.unwrap();
    let order = once(&mut tx, "recharge", "order").run(async |tx| {
        lock(tx, "order").await?;
        assert_eq!(kind(recharge(tx, "order").await), ErrorKind::OutcomeUnknown);
        assert_eq!(recharge(tx, "item").await?, Outcome::Ran(1));
        credit(tx).await
    });
    assert_eq!(order.await.unwrap(), Outcome::Ran(2));
    assert_eq!(recharge(&mut tx, "item").await.unwrap(), Outcome::Replayed(1));
    tx.commit().await.unwrap();

    let mut tx = sqlx::Acquire::begin(&mut outer).await.unwrap();
    recharge(&mut tx, "withdrawn").await.unwrap();
    tx.rollback().await.unwrap();
    assert_eq!(bench.balance().await, 0);
    outer.commit().await.unwrap();
    assert_eq!((bench.balance().await, bench.count("fencepost_once").await), (2, 2));
}

pub(crate) async fn a_record_can_be_read_and_forgotten(bench: &Bench) {
    let record = async |tx: &mut Tx<'_>| {
        let record = once(tx, "recharge", "payment").record().await.unwrap();
        record.map(|record| (record.state(), record.result::<i64>().unwrap()))
    };
    let mut tx = bench.begin().await;
    assert_eq!(record(&mut tx).await, None);
    assert!(!once(&mut tx, "recharge", "payment").forget().await.unwrap());
    let run = once(&mut tx, "recharge", "payment").run(async |tx| {
        assert_eq!(record(tx).await, Some((State::Interrupted, None)));
        credit(tx).await
    });
    run.await.unwrap();
    let mut rival = bench.begin().await;
    let early = once(&mut rival, "recharge", "payment").timeout(Duration::ZERO).forget().await;
    assert_eq!(kind(early), ErrorKind::Busy);
    rival.rollback().await.unwrap();
    tx.commit().await.unwrap();

    for commits in [false, true] {
        let mut tx = bench.begin().await;
        assert_eq!(record(&mut tx).await, Some((State::Finished, Some(1))));
        assert!(once(&mut tx, "recharge", "payment").forget().await.unwrap());
        assert_eq!(record(&mut tx).await, None);
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    }
    assert_eq!(bench.recharge("payment").await.unwrap(), Outcome::Ran(2));

    for change in ["UPDATE fencepost_once SET expires_ms = 0", "DROP TABLE fencepost_once"] {
        bench.execute(change).await;
        let mut tx = bench.begin().await;
        assert_eq!(record(&mut tx).await, None);
        note(&mut tx).await.unwrap();
        tx.commit().await.unwrap();
    }
}
