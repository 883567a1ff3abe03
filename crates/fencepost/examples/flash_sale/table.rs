//! A stock in a database, under a fenced lock or a row lock. `Db` is any of sqlx's databases.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use fencepost::{Held, Mutex, transaction};
use sqlx::pool::PoolOptions;
use sqlx::{Pool, QueryBuilder};

use super::Db;
use crate::shop::{Gate, Sales, Shop, answers};

type Connection = <Db as sqlx::Database>::Connection;

struct TableShop(Pool<Db>);

pub(crate) async fn open(url: &str) -> Result<Arc<dyn Shop>> {
    Ok(Arc::new(TableShop(PoolOptions::new().max_connections(4).connect(url).await?)))
}

impl TableShop {
    async fn try_to_sell(&self, gate: &Gate) -> Result<bool> {
        Ok(match gate {
            Gate::Open => take(&mut *self.0.acquire().await?, 1).await? == 1,
            Gate::Lock(stock) => stock.lock().run(|held| self.take_fenced(held, 1)).await? == 1,
            Gate::Batch(sales) => sales.submit(()).await?,
            Gate::RowLock => self.sell_under_row_lock().await?,
        })
    }

    /// The lock is outside the transaction, so it is released only after the commit.
    async fn take_fenced(&self, held: Held, wanted: usize) -> Result<usize> {
        let mut tx = self.0.begin().await?;
        // If this process was paused and a later holder has sold, the database says so.
        held.fence(&mut tx).await?;
        let taken = take(&mut tx, wanted).await?;
        tx.commit().await?;
        Ok(taken)
    }

    /// The lock is part of the transaction, and ends with it.
    async fn sell_under_row_lock(&self) -> Result<bool> {
        let mut tx = self.0.begin().await?;
        transaction::lock(&mut tx, "flash-sale/stock").await?;
        let sold = take(&mut tx, 1).await? == 1;
        tx.commit().await?;
        Ok(sold)
    }
}

#[async_trait]
impl Shop for TableShop {
    async fn sell(&self, gate: &Gate) -> Result<bool> {
        loop {
            match self.try_to_sell(gate).await {
                // Nothing was committed, so the whole transaction can run again.
                Err(error) if transaction::should_retry(error.as_ref()) || is_busy(&error) => {}
                sale => return sale,
            }
        }
    }

    fn in_batches(self: Arc<Self>, stock: &Mutex) -> Sales {
        stock.batch(async move |held, buyers: Vec<()>| {
            self.take_fenced(held, buyers.len()).await.map(|sold| answers(buyers.len(), sold))
        })
    }

    async fn restock(&self, items: i64) -> Result<()> {
        transaction::create_tables(&self.0).await?;
        let fresh = "DROP TABLE IF EXISTS flash_sale_stock;
                     CREATE TABLE flash_sale_stock (items BIGINT NOT NULL);
                     INSERT INTO flash_sale_stock VALUES (0)";
        sqlx::raw_sql(fresh).execute(&self.0).await?;
        write(&mut *self.0.acquire().await?, items).await
    }

    async fn left(&self) -> Result<i64> {
        read(&mut *self.0.acquire().await?).await
    }
}

/// Read, subtract, write back: wrong unless buyers take turns. Returns how many it took.
async fn take(connection: &mut Connection, wanted: usize) -> Result<usize> {
    let left = read(connection).await?;
    let taken = left.min(wanted.try_into()?);
    if taken > 0 {
        write(connection, left - taken).await?;
    }
    Ok(taken.try_into()?)
}

async fn read(connection: &mut Connection) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT items FROM flash_sale_stock").fetch_one(connection).await?)
}

async fn write(connection: &mut Connection, items: i64) -> Result<()> {
    // The builder writes `$1` or `?`, whichever the database wants.
    let mut update = QueryBuilder::<Db>::new("UPDATE flash_sale_stock SET items = ");
    update.push_bind(items).build().execute(connection).await?;
    Ok(())
}

/// The connection's own limit on a wait has passed. On SQLite that is only 5 seconds.
fn is_busy(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(fencepost::Error::kind) == Some(fencepost::ErrorKind::Busy)
}
