//! The places where the stock can be kept.

// `table.rs` is written once, and compiled for each database.
#![allow(clippy::duplicate_mod)]

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use async_trait::async_trait;
use fencepost::{Batch, Mutex};

use crate::file::FileShop;

/// What keeps two buyers from selling the same item.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Protection {
    None,
    Lock,
    Batch,
    RowLock,
}

/// Takes a request for one item, and answers whether the buyer got it.
pub(crate) type Sales = Batch<(), bool>;

/// A [`Protection`], ready for use.
pub(crate) enum Gate {
    Open,
    Lock(Mutex),
    Batch(Sales),
    RowLock,
}

#[async_trait]
pub(crate) trait Shop: Send + Sync {
    /// Sells one item, or says that there is none left.
    async fn sell(&self, gate: &Gate) -> Result<bool>;

    /// Sells to all of this process's waiting buyers under one grant of `stock`.
    fn in_batches(self: Arc<Self>, stock: &Mutex) -> Sales;

    async fn restock(&self, items: i64) -> Result<()>;

    async fn left(&self) -> Result<i64>;
}

/// An answer for each buyer. The items go to those who came first.
pub(crate) fn answers(buyers: usize, sold: usize) -> Vec<bool> {
    (0..buyers).map(|place| place < sold).collect()
}

pub(crate) async fn open(database: Option<&str>, scratch: &Path) -> Result<Arc<dyn Shop>> {
    let Some(url) = database.map(str::trim) else {
        return Ok(Arc::new(FileShop(scratch.join("stock"))));
    };
    match url.split(':').next().unwrap_or_default().to_lowercase().as_str() {
        "sqlite" => sqlite::table::open(url).await,
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => postgres::table::open(url).await,
        #[cfg(feature = "mysql")]
        "mysql" | "mariadb" => mysql::table::open(url).await,
        _ => bail!("--database takes sqlite:, or with --all-features postgres:// and mysql://"),
    }
}

#[path = "."]
mod sqlite {
    type Db = sqlx::Sqlite;
    pub(super) mod table;
}

#[cfg(feature = "postgres")]
#[path = "."]
mod postgres {
    type Db = sqlx::Postgres;
    pub(super) mod table;
}

#[cfg(feature = "mysql")]
#[path = "."]
mod mysql {
    type Db = sqlx::MySql;
    pub(super) mod table;
}
