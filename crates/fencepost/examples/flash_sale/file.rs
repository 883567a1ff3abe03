//! A stock in a file, under a lock.
//!
//! A file cannot refuse a holder that was paused past its lease. A database can: see `table.rs`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use fencepost::Mutex;

use crate::shop::{Gate, Sales, Shop, answers};

pub(crate) struct FileShop(pub PathBuf);

#[async_trait]
impl Shop for FileShop {
    async fn sell(&self, gate: &Gate) -> Result<bool> {
        Ok(match gate {
            Gate::Open => self.take(1).await? == 1,
            // `run` waits its turn, and releases the lock when the closure has finished.
            Gate::Lock(stock) => stock.lock().run(async |_held| self.take(1).await).await? == 1,
            Gate::Batch(sales) => sales.submit(()).await?,
            Gate::RowLock => bail!("a row lock needs a database"),
        })
    }

    fn in_batches(self: Arc<Self>, stock: &Mutex) -> Sales {
        stock.batch(async move |_held, buyers: Vec<()>| {
            self.take(buyers.len()).await.map(|sold| answers(buyers.len(), sold))
        })
    }

    async fn restock(&self, items: i64) -> Result<()> {
        let mut file = File::options().write(true).create(true).truncate(false).open(&self.0)?;
        Ok(file.write_all(&items.to_le_bytes())?)
    }

    async fn left(&self) -> Result<i64> {
        let mut bytes = [0; 8];
        File::open(&self.0)?.read_exact(&mut bytes)?;
        Ok(i64::from_le_bytes(bytes))
    }
}

impl FileShop {
    /// Read, subtract, write back: wrong unless buyers take turns. Returns how many it took.
    async fn take(&self, wanted: usize) -> Result<usize> {
        let left = self.left().await?;
        let taken = left.min(wanted.try_into()?);
        if taken > 0 {
            // Other buyers run here, as they would while a real shop waits for I/O.
            tokio::task::yield_now().await;
            self.restock(left - taken).await?;
        }
        Ok(taken.try_into()?)
    }
}
