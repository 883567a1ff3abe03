//! Stands in for the database of a directory that nobody has used, so that a read makes no file.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, SqliteConnection};

use super::files::Files;
use crate::store::sql::connection::{Connection, Row};

/// An empty database in memory.
pub(super) struct Unused {
    memory: Box<SqliteConnection>,
    directory: PathBuf,
    /// Set once the client is about to write.
    writes: Arc<AtomicBool>,
}

impl Unused {
    pub(super) async fn open(directory: PathBuf, writes: Arc<AtomicBool>) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new().disable_statement_logging();
        Ok(Self { memory: Box::new(options.connect().await?), directory, writes })
    }
}

#[async_trait]
impl Connection for Unused {
    async fn run_into(&mut self, script: String, rows: &mut Vec<Row>) -> sqlx::Result<()> {
        self.memory.run_into(script, rows).await
    }

    fn is_usable(&self) -> bool {
        !self.writes.load(SeqCst) && Files::of(&self.directory).is_ok_and(Files::are_absent)
    }

    async fn end(self: Box<Self>) {
        self.memory.end().await;
    }
}
