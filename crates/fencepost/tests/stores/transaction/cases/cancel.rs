use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use fencepost::transaction::{create_tables, lock, prune};

use super::KIND;
use super::bench::{Bench, connect, note, number, recharge, rivals};
use crate::transaction::site::Kind;

/// Drops `future` at its `cut / 2`th wait: at once if `cut` is even, and otherwise when what it
/// waits for has happened. Says whether it finished before that.
pub(super) async fn finishes<T>(
    cut: usize,
    future: impl Future<Output = anyhow::Result<T>>,
) -> bool {
    let (mut future, mut waits) = (pin!(future), 0);
    std::future::poll_fn(|context| {
        if 2 * waits + 1 == cut {
            return Poll::Ready(false);
        }
        match future.as_mut().poll(context) {
            Poll::Ready(outcome) => Poll::Ready(outcome.map(|_| true).unwrap()),
            Poll::Pending => {
                waits += 1;
                if 2 * waits == cut { Poll::Ready(false) } else { Poll::Pending }
            }
        }
    })
    .await
}

pub(crate) async fn every_call_can_be_dropped_at_every_await(bench: &Bench) {
    // With one connection, whatever a call leaves on it is met by the next.
    let pool = connect(&bench.site.url(), 1).await;
    let guard = rivals("stock").await.0;
    bench.recharge("replayed").await.unwrap();
    let (mut notes, mut cuts) = (0, 0);
    for call in ["lock", "timed lock", "fence", "once", "replay"] {
        for commit in [true, false] {
            for cut in 1.. {
                let mut tx = pool.begin().await.unwrap();
                note(&mut tx).await.unwrap();
                let calling = async {
                    match call {
                        "lock" => lock(&mut tx, "a").await?,
                        "timed lock" => lock(&mut tx, "a").timeout(Duration::from_secs(9)).await?,
                        "fence" => guard.fence(&mut tx).await?,
                        "once" => _ = recharge(&mut tx, &format!("{commit} {cut}")).await?,
                        _ => _ = recharge(&mut tx, "replayed").await?,
                    }
                    Ok(())
                };
                let finished = finishes(cut, calling).await;
                if commit {
                    note(&mut tx).await.unwrap();
                    tx.commit().await.unwrap();
                    notes += 2;
                } else {
                    drop(tx);
                }
                let place = format!("{call} dropped at wait {cut}");
                let own = number(&pool, "SELECT count(*) FROM notes").await.unwrap();
                assert_eq!((own, bench.count("notes").await), (notes, notes), "{place}");
                let complete = bench.count("fencepost_once WHERE body IS NOT NULL").await;
                assert_eq!(bench.count("fencepost_once").await, complete, "{place}");
                assert_eq!(bench.balance().await, complete, "{place}");
                if finished {
                    break;
                }
                cuts += 1;
            }
        }
    }
    assert!(cuts > 0);
    if KIND == Kind::Sqlite {
        assert_eq!(number(&pool, "PRAGMA busy_timeout").await.unwrap(), 60_000);
    }

    for cut in 1.. {
        let upkeep = async {
            create_tables(&pool).await?;
            Ok(prune(&pool, Duration::ZERO).await?)
        };
        let finished = finishes(cut, upkeep).await;
        let mut tx = pool.begin().await.unwrap();
        lock(&mut tx, "a").await.unwrap();
        note(&mut tx).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(bench.count("notes").await, notes + cut as i64);
        if finished {
            break;
        }
    }
}

pub(crate) async fn a_dropped_wait_leaves_the_pool_sound(bench: &Bench) {
    let pool = connect(&bench.site.url(), 1).await;
    let mut holder = bench.begin().await;
    recharge(&mut holder, "payment").await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    tokio::select! {
        outcome = recharge(&mut tx, "payment") => panic!("it did not wait: {outcome:?}"),
        () = bench.until_blocked(1) => {}
    }
    // The abandoned claim now goes through, and must not commit.
    holder.rollback().await.unwrap();
    note(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(number(&pool, "SELECT count(*) FROM fencepost_once").await.unwrap(), 0);
    assert_eq!((bench.count("notes").await, bench.balance().await), (1, 0));
}
