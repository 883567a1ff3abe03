//! A real holder is frozen past its lease, another sells the last item, and the first resumes.

use std::time::Duration;

use anyhow::Result;
use fencepost::{Client, ErrorKind, Held};
use sqlx::Pool;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::Db;
use super::bench::{Bench, connect, execute, kind, number};

/// Sells an item if there is one. `after_reading` runs between the read and the write.
async fn sell(
    pool: &Pool<Db>,
    item: &str,
    fence: Option<&Held>,
    after_reading: impl Future<Output = ()>,
) -> Result<()> {
    let mut tx = pool.begin().await?;
    if let Some(held) = fence {
        held.fence(&mut tx).await?;
    }
    let left = number(&mut *tx, &format!("SELECT balance FROM accounts WHERE id = {item}")).await?;
    after_reading.await;
    if left > 0 {
        let sale = format!(
            "UPDATE accounts SET balance = {left} - 1 WHERE id = {item}; \
             INSERT INTO notes VALUES ({item})"
        );
        execute(&mut *tx, &sale).await?;
    }
    Ok(tx.commit().await?)
}

/// Takes the lock and sells, stopping for a line of input at the point where it is to be frozen.
pub(super) async fn holder(url: &str, store: &str, item: &str, way: &str) {
    let pool = connect(url, 1).await;
    // The test is about the database's check, so MariaDB's own optional one is kept out of it.
    if super::KIND == crate::transaction::site::Kind::MySql {
        execute(&pool, "/*M!110602 SET innodb_snapshot_isolation = OFF */").await.unwrap();
    }
    let client = Client::builder(store).lease(Duration::from_secs(4)).connect().await.unwrap();
    let guard = client.mutex(item).lock().await.unwrap();
    let freeze = async {
        println!("ready");
        BufReader::new(tokio::io::stdin()).lines().next_line().await.unwrap();
    };
    match way {
        "unfenced" => sell(&pool, item, None, freeze).await.unwrap(),
        "after its fence" => sell(&pool, item, Some(&guard), freeze).await.unwrap(),
        _ => {
            freeze.await;
            assert_eq!(kind(sell(&pool, item, Some(&guard), async {}).await), ErrorKind::Lost);
        }
    }
    println!("finished");
}

/// How often the only item was sold.
async fn sales(bench: &Bench, store: &str, item: &str, way: &str) -> i64 {
    bench.execute(&format!("INSERT INTO accounts VALUES ({item}, 1)")).await;
    let holder = bench.cast("holder", &[store, item, way]).await;
    holder.pause();
    let client = Client::connect(store).await.unwrap();
    let guard = client.mutex(item).lock().await.unwrap();
    let selling = sell(&bench.pool, item, (way != "unfenced").then_some(&guard), async {});
    let resuming = async {
        holder.resume();
        assert_eq!(holder.ask("go on").await, "finished");
    };
    if way == "after its fence" {
        // The frozen transaction has the fence's row, so its successor waits for it.
        let (sold, ()) = tokio::join!(selling, async {
            bench.until_blocked(1).await;
            resuming.await;
        });
        sold.unwrap();
    } else {
        selling.await.unwrap();
        resuming.await;
    }
    drop(guard);
    client.close().await.unwrap();
    bench.count(&format!("notes WHERE note = {item}")).await
}

async fn only_the_fence_keeps_the_stock_exact(bench: &Bench, store: &str) {
    let sales = tokio::join!(
        sales(bench, store, "1", "unfenced"),
        sales(bench, store, "2", "before its fence"),
        sales(bench, store, "3", "after its fence"),
    );
    assert_eq!(sales, (2, 1, 1));
}

pub(crate) async fn a_frozen_holder_with_the_lock_in_the_database(bench: &Bench) {
    only_the_fence_keeps_the_stock_exact(bench, &bench.site.url()).await;
}

#[cfg(feature = "redis")]
pub(crate) async fn a_frozen_holder_with_the_lock_on_redis(bench: &Bench) {
    let redis = testkit::stores::Store::named("redis").start().await;
    only_the_fence_keeps_the_stock_exact(bench, &redis.url()).await;
}

#[cfg(feature = "zookeeper")]
pub(crate) async fn a_frozen_holder_with_the_lock_on_zookeeper(bench: &Bench) {
    let zookeeper = testkit::stores::Store::named("zookeeper").start().await;
    only_the_fence_keeps_the_stock_exact(bench, &zookeeper.url()).await;
}
