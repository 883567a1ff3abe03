//! Stamps, the database routine, and pruning fence rows.

use fencepost::transaction::{create_tables, prune_fences, should_retry};
use fencepost::{Client, ErrorKind, Stamp};
use sqlx::{AssertSqlSafe, Executor};

use super::bench::{BALANCE, Bench, Tx, credit, kind, note, number, rivals};
use super::{Db, KIND};
use crate::transaction::site::{Kind, documented};

/// Calls the routine with bound arguments.
async fn call(
    db: impl Executor<'_, Database = Db>,
    stamp: Option<&str>,
    expected: Option<&str>,
) -> sqlx::Result<()> {
    let query = sqlx::query::<Db>(match (KIND, expected) {
        (Kind::Postgres, None) => "SELECT fencepost_fence($1)",
        (Kind::Postgres, Some(_)) => "SELECT fencepost_fence($1, $2)",
        (_, None) => "CALL fencepost_fence(?)",
        (_, Some(_)) => "CALL fencepost_fence_named(?, ?)",
    });
    let query = expected.into_iter().fold(query.bind(stamp), |query, name| query.bind(name));
    db.execute(query).await.map(drop)
}

async fn routine(tx: &mut Tx<'_>, stamp: &Stamp) -> sqlx::Result<()> {
    call(&mut **tx, Some(stamp.as_str()), None).await
}

#[track_caller]
fn sqlstate(outcome: sqlx::Result<()>) -> String {
    outcome.unwrap_err().as_database_error().unwrap().code().unwrap().into()
}

async fn stamps(name: &str) -> (Stamp, Stamp) {
    let (older, newer) = rivals(name).await;
    (older.stamp().unwrap(), newer.stamp().unwrap())
}

async fn commit_fence(bench: &Bench, stamp: &Stamp) -> fencepost::Result<()> {
    let mut tx = bench.begin().await;
    stamp.fence(&mut tx).await?;
    tx.commit().await.unwrap();
    Ok(())
}

pub(crate) async fn the_routine_and_fence_refuse_each_other(bench: &Bench) {
    for level in KIND.levels() {
        let (older, newer) = stamps(&format!("it's 🔒 {level}")).await;
        commit_fence(bench, &older).await.unwrap();
        for stamp in [&older, &newer, &newer] {
            let mut tx = bench.begin_at(&level).await.unwrap();
            routine(&mut tx, stamp).await.unwrap();
            credit(&mut tx).await.unwrap();
            tx.commit().await.unwrap();
        }
        assert!(commit_fence(bench, &older).await.unwrap_err().is_fenced());

        // A caller who ignores the refusal commits nothing.
        let mut tx = bench.begin_at(&level).await.unwrap();
        note(&mut tx).await.unwrap();
        assert_eq!(sqlstate(routine(&mut tx, &older).await), "FP002");
        assert!(note(&mut tx).await.is_err());
        tx.commit().await.unwrap();
    }
    assert_eq!((bench.balance().await, bench.count("notes").await), (9, 0));
    assert_eq!(bench.count("fencepost_fences").await, 3);

    let (stamp, _) = stamps("moved").await;
    commit_fence(bench, &stamp).await.unwrap();
    for change in ["issuer = 'redis'", "issuer = 'memory', format = 2"] {
        bench.execute(&format!("UPDATE fencepost_fences SET token = 1, {change}")).await;
        assert_eq!(sqlstate(routine(&mut bench.begin().await, &stamp).await), "FP003");
    }
}

pub(crate) async fn the_routine_waits_its_turn_and_reads_nothing_stale(bench: &Bench) {
    let (older, newer) = stamps("stock").await;
    let (mut holder, mut tx) = (bench.begin().await, bench.begin().await);
    routine(&mut holder, &older).await.unwrap();
    credit(&mut holder).await.unwrap();
    let (fenced, ()) = tokio::join!(routine(&mut tx, &newer), async {
        bench.until_blocked(1).await;
        holder.commit().await.unwrap();
    });
    fenced.unwrap();
    assert_eq!(number(&mut *tx, BALANCE).await.unwrap(), 1);
    tx.commit().await.unwrap();

    let mut late = bench.begin_at(&KIND.levels()[1]).await.unwrap();
    number(&mut *late, BALANCE).await.unwrap();
    commit_fence(bench, &newer).await.unwrap();
    assert!(should_retry(&routine(&mut late, &newer).await.unwrap_err()));
}

pub(crate) async fn the_routine_refuses_a_bad_stamp_and_autocommit(bench: &Bench) {
    let client = Client::builder("memory:").namespace("shop").connect().await.unwrap();
    let stamp = client.mutex("stöck").lock().await.unwrap().stamp().unwrap();
    let text = stamp.as_str();
    let edited = text.replace(".memory.1", ".memory.2");
    let (cut, longer) = (&text[..text.len() - 1], format!("{text} "));
    let newer = text.replace("fence1", "fence2");
    for (stamp, expected, code) in [
        (None, None, "FP004"),
        (Some(""), None, "FP004"),
        (Some("'é🔒"), None, "FP004"),
        (Some(cut), None, "FP004"),
        (Some(&*longer), None, "FP004"),
        (Some(&*edited), None, "FP004"),
        (Some(&*newer), None, "FP003"),
        (Some(text), Some("stock"), "FP004"),
        (Some(text), Some("STÖCK"), "FP004"),
        (Some(text), Some(""), "FP004"),
    ] {
        let mut tx = bench.begin().await;
        assert_eq!(sqlstate(call(&mut *tx, stamp, expected).await), code, "{stamp:?} {expected:?}");
        tx.commit().await.unwrap();
    }
    assert_eq!(sqlstate(call(&bench.pool, Some(text), None).await), "FP005");
    assert_eq!(bench.count("fencepost_fences").await, 0);

    let mut tx = bench.begin().await;
    for name in ["stöck", "shop:stöck"] {
        call(&mut *tx, Some(text), Some(name)).await.unwrap();
    }
    stamp.fence(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(bench.count("fencepost_fences").await, 1);
}

pub(crate) async fn the_routine_is_added_to_tables_that_lack_it(bench: &Bench) {
    let kind = if KIND == Kind::Postgres { "FUNCTION" } else { "PROCEDURE" };
    bench.execute(&format!("DROP {kind} fencepost_fence")).await;
    let (stamp, _) = stamps("stock").await;
    commit_fence(bench, &stamp).await.unwrap();
    create_tables(&bench.pool).await.unwrap();
    routine(&mut bench.begin().await, &stamp).await.unwrap();
}

pub(crate) async fn no_stale_holder_gets_past_a_pruned_fence(bench: &Bench) {
    let mut pairs = Vec::new();
    for name in ["a", "b", "c", "d"] {
        // Tokens of different names are in order only by the clock.
        let highest = pairs.last().map(|(_, newer): &(Stamp, Stamp)| newer.token());
        let mut pair = stamps(name).await;
        while Some(pair.0.token()) <= highest {
            pair = stamps(name).await;
        }
        commit_fence(bench, &pair.1).await.unwrap();
        pairs.push(pair);
    }
    let [(stale, _), (_, b), (_, c), (_, d)] = &pairs[..] else { panic!() };
    let by_hand = |name: &str, issuer: &str, token: &str| {
        let statement = documented(KIND.statement()).replace(":name", name);
        bench
            .pool
            .execute(AssertSqlSafe(statement.replace(":issuer", issuer).replace(":token", token)))
    };
    by_hand("'z'", "'zookeeper'", "5").await.unwrap();
    for (before, removed) in [(b, 1), (c, 1), (c, 0), (b, 0)] {
        assert_eq!(prune_fences(&bench.pool, before).await.unwrap(), removed);
        let refusal = commit_fence(bench, stale).await.unwrap_err();
        assert!(refusal.is_fenced() && refusal.to_string().contains("pruned"), "{refusal}");
    }
    assert_eq!(kind(commit_fence(bench, &pairs[1].0).await), ErrorKind::Lost);
    if KIND != Kind::Sqlite {
        assert_eq!(sqlstate(routine(&mut bench.begin().await, stale).await), "FP002");
    }
    // So is a client that knows nothing of pruning.
    let refusal = by_hand("'a'", "'memory'", &stale.token().to_string()).await.unwrap_err();
    assert!(refusal.to_string().contains("fencepost_floor_memory"), "{refusal}");

    for live in [c, d] {
        commit_fence(bench, live).await.unwrap();
    }
    assert_eq!(bench.count("fencepost_fences").await, 3);
    commit_fence(bench, &stamps("a").await.1).await.unwrap();
}
