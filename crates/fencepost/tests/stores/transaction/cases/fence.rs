use anyhow::Result;
use fencepost::transaction::once;
use fencepost::{Client, ErrorKind, Held};
use sqlx::AssertSqlSafe;

use super::KIND;
use super::bench::{
    BALANCE, Bench, Tx, connect, credit, execute, kind, note, number, retrying, rivals,
};
use crate::transaction::site::{Kind, documented};

async fn fenced_credit(bench: &Bench, level: &str, held: &Held) -> Result<()> {
    let mut tx = bench.begin_at(level).await?;
    held.fence(&mut tx).await?;
    credit(&mut tx).await?;
    Ok(tx.commit().await?)
}

pub(crate) async fn the_database_refuses_an_older_holder_at_every_level(bench: &Bench) {
    for level in KIND.levels() {
        let (before, (older, newer)) = (bench.balance().await, rivals(&level).await);
        for held in [&older, &older, &newer, &newer] {
            fenced_credit(bench, &level, held).await.unwrap();
        }
        older.check().unwrap();
        let refusal = fenced_credit(bench, &level, &older).await.unwrap_err();
        assert!(refusal.to_string().contains(&newer.token().to_string()), "{refusal}");
        let refusal = refusal.downcast::<fencepost::Error>().unwrap();
        assert_eq!((refusal.kind(), refusal.is_fenced()), (ErrorKind::Lost, true));
        assert_eq!(refusal.name(), Some(&*level));
        assert_eq!(kind(older.check()), ErrorKind::Lost);
        assert_eq!(bench.balance().await, before + 4);
    }
}

pub(crate) async fn a_caller_who_ignores_a_refusal_commits_nothing(bench: &Bench) {
    // With one connection, whatever a refusal leaves on it is met by the next transaction.
    let pool = connect(&bench.site.url(), 1).await;
    let mut credits = 0;
    for place in ["plain", "first", "savepoint", "raw savepoint", "once"] {
        for (is_known, commits) in [(false, true), (true, true), (false, false), (true, false)] {
            let case = format!("{place} {is_known} {commits}");
            let (older, newer) = rivals(&case).await;
            let stale = older.held();
            if is_known {
                older.release().await.unwrap();
            } else {
                fenced_credit(bench, "BEGIN", &newer).await.unwrap();
                credits += 1;
            }
            let mut tx = pool.begin().await.unwrap();
            if place != "first" {
                note(&mut tx).await.unwrap();
            }
            refuse_in(place, &mut tx, &stale).await;
            if commits {
                if KIND == Kind::MySql && place == "savepoint" {
                    assert!(execute(&mut *tx, "DO 0").await.is_err(), "{case}");
                }
                // MySQL cannot be made to fail a commit, so there it is the write that fails.
                let (write, commit) = (note(&mut tx).await, tx.commit().await);
                assert!(
                    if KIND == Kind::MySql { write.is_err() } else { commit.is_err() },
                    "{case}"
                );
            } else {
                // On MySQL the loss of a nested transaction is reported to the outer one too.
                let is_told = KIND == Kind::MySql && place == "savepoint";
                assert_eq!(tx.rollback().await.is_err(), is_told, "{case}");
            }
            let mut next = pool.begin().await.unwrap();
            credit(&mut next).await.unwrap();
            next.commit().await.unwrap();
            credits += 1;
            assert_eq!((bench.count("notes").await, bench.balance().await), (0, credits), "{case}");
        }
    }
}

/// Fences, and then does all that a caller can to get past the refusal.
async fn refuse_in(place: &str, tx: &mut Tx<'_>, stale: &Held) {
    match place {
        "savepoint" => {
            let mut inner = sqlx::Acquire::begin(&mut *tx).await.unwrap();
            assert_eq!(kind(stale.fence(&mut inner).await), ErrorKind::Lost);
            assert_eq!(inner.rollback().await.is_err(), KIND == Kind::MySql);
        }
        "raw savepoint" => {
            execute(&mut **tx, "SAVEPOINT mine").await.unwrap();
            assert_eq!(kind(stale.fence(tx).await), ErrorKind::Lost);
            if KIND != Kind::Postgres {
                let undone = execute(&mut **tx, "ROLLBACK TO SAVEPOINT mine").await;
                assert_eq!(undone.is_err(), KIND == Kind::MySql);
            }
        }
        "once" => {
            let work = async |tx: &mut Tx<'_>| anyhow::Ok(stale.fence(tx).await?);
            assert_eq!(kind(once(tx, "sale", "1").run(work).await), ErrorKind::Lost);
        }
        _ => assert_eq!(kind(stale.fence(tx).await), ErrorKind::Lost),
    }
}

pub(crate) async fn an_older_holder_that_waits_for_a_newer_one_is_refused(bench: &Bench) {
    for level in KIND.levels() {
        let (older, newer) = rivals(&level).await;
        fenced_credit(bench, &level, &older).await.unwrap();
        let mut tx = bench.begin_at(&level).await.unwrap();
        newer.fence(&mut tx).await.unwrap();
        let stale = retrying(|| async {
            let mut tx = bench.begin_at(&level).await?;
            // This takes a snapshot, in which the older token is still the highest.
            number(&mut *tx, BALANCE).await?;
            Ok(older.fence(&mut tx).await?)
        });
        let (stale, ()) = tokio::join!(stale, async {
            bench.until_blocked(1).await;
            tx.commit().await.unwrap();
        });
        assert_eq!(kind(stale), ErrorKind::Lost, "{level}");
    }
}

pub(crate) async fn a_rolled_back_fence_refuses_nobody(bench: &Bench) {
    let (older, newer) = rivals("stock").await;
    let mut tx = bench.begin().await;
    newer.fence(&mut tx).await.unwrap();
    tx.rollback().await.unwrap();
    fenced_credit(bench, "BEGIN", &older).await.unwrap();
    assert_eq!(bench.balance().await, 1);
}

pub(crate) async fn only_a_live_exclusive_guard_fences(bench: &Bench) {
    let client = Client::connect("memory:").await.unwrap();
    let mut tx = bench.begin().await;
    let permit = client.semaphore("exports", 2).acquire().await.unwrap();
    assert_eq!(kind(permit.fence(&mut tx).await), ErrorKind::Invalid);
    let writer = client.rwlock("config").write().await.unwrap();
    let view = writer.held();
    view.fence(&mut tx).await.unwrap();
    let reader = writer.downgrade().await.unwrap();
    assert_eq!(kind(reader.fence(&mut tx).await), ErrorKind::Invalid);
    assert_eq!(kind(view.fence(&mut tx).await), ErrorKind::Lost);
}

pub(crate) async fn another_store_gets_an_error_with_a_step_that_works(bench: &Bench) {
    let directory = tempfile::tempdir().unwrap();
    let local = Client::connect(format!("local:{}", directory.path().display())).await.unwrap();
    let new_store = local.mutex("stock").lock().await.unwrap();
    let (old_store, _) = rivals("stock").await;
    fenced_credit(bench, "BEGIN", &old_store).await.unwrap();

    let error = new_store.fence(&mut bench.begin().await).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    let step = documented("-- From Redis").replace("zookeeper", "local").replace("redis", "memory");
    assert!(error.to_string().ends_with(step.trim_end_matches([';', '\n'])), "{error}");
    bench.execute(&step).await;
    fenced_credit(bench, "BEGIN", &new_store).await.unwrap();
    assert_eq!(kind(fenced_credit(bench, "BEGIN", &old_store).await), ErrorKind::Incompatible);
}

pub(crate) async fn the_documented_sql_and_fence_refuse_each_other(bench: &Bench) {
    let statement = documented(KIND.statement());
    let passes = async |issuer: &str, token: i64| {
        let sql = statement.replace(":name", "'stöck'").replace(":issuer", &format!("'{issuer}'"));
        let sql = AssertSqlSafe(sql.replace(":token", &token.to_string()));
        !sqlx::raw_sql(sql).fetch_all(&bench.pool).await.unwrap().is_empty()
    };
    let (guard, _) = rivals("stöck").await;
    let token = i64::from(guard.token());
    assert!(passes("memory", token - 1).await);
    fenced_credit(bench, "BEGIN", &guard).await.unwrap();
    assert!(!passes("memory", token - 1).await);
    assert!(!passes("redis", token + 1).await);
    assert!(passes("memory", token).await);
    assert!(passes("memory", token + 1).await);
    assert_eq!(kind(fenced_credit(bench, "BEGIN", &guard).await), ErrorKind::Lost);
}

pub(crate) async fn several_locks_fence_together(bench: &Bench) {
    let client = Client::connect("memory:").await.unwrap();
    let all = client.lock_all(["b", "a", "c"]).await.unwrap();
    let mut tx = bench.begin().await;
    all.fence(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(bench.count("fencepost_fences").await, 3);

    let mut later = rivals("b").await.1;
    while Some(later.token()) <= all.token("b") {
        later = rivals("b").await.1;
    }
    fenced_credit(bench, "BEGIN", &later).await.unwrap();
    let refusal = all.fence(&mut bench.begin().await).await.unwrap_err();
    assert_eq!((refusal.is_fenced(), refusal.name()), (true, Some("b")));
    assert_eq!(kind(all.check()), ErrorKind::Lost);
}
