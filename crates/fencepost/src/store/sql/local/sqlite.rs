//! One SQLite connection.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use libsqlite3_sys::{SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, sqlite3_db_config};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Either, Executor, SqlSafeStr, SqliteConnection};

use super::files::DATABASE;
use crate::sql::fault::Fault;
use crate::store::sql::connection::{Connection, Row};
use crate::store::sql::dialect::LOCK_WAIT;

/// SQLite's pauses grow the longer it waits for the write lock, which starves the patient. So it
/// waits only this long, and is asked again.
const BUSY_TIMEOUT: Duration = Duration::from_millis(8);
/// Some kinds of busy are reported without any wait.
pub(super) const BUSY_PAUSE: Duration = Duration::from_millis(1);
/// More than a transaction yields, so that it commits even while the runtime stalls.
const BUFFERED_ROWS: usize = 4096;

pub(super) struct Sqlite(SqliteConnection);

impl Sqlite {
    pub(super) async fn open(directory: &Path) -> sqlx::Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(directory.join(DATABASE))
            .create_if_missing(true)
            .busy_timeout(BUSY_TIMEOUT)
            .row_buffer_size(BUFFERED_ROWS)
            // Without it, a commit on macOS stops short of the disk. Elsewhere it does nothing.
            .pragma("fullfsync", "ON")
            .disable_statement_logging();
        let mut connection = Self(super::limits::without_size_signal(options.connect()).await?);
        // By the time it is dropped, the log of that name may be another one than it has open.
        connection.keep_log_on_close(true).await;
        Ok(connection)
    }

    /// Waits while the database is busy, for [`LOCK_WAIT`] at most.
    pub(super) async fn run(&mut self, script: &str) -> sqlx::Result<Vec<Row>> {
        let (script, give_up_at) = (Arc::from(script), Instant::now() + LOCK_WAIT);
        loop {
            match self.attempt(&script, give_up_at).await? {
                Some(rows) => return Ok(rows),
                None => tokio::time::sleep(BUSY_PAUSE).await,
            }
        }
    }

    /// The first column of a query's rows.
    pub(super) async fn numbers(&mut self, query: &str) -> sqlx::Result<Vec<i64>> {
        Ok(self.run(query).await?.iter().filter_map(|row| row.int(0).ok()).collect())
    }

    /// Returns `None` if the database was busy before anything had changed, and there is time left.
    pub(super) async fn attempt(
        &mut self,
        script: &Arc<str>,
        give_up_at: Instant,
    ) -> sqlx::Result<Option<Vec<Row>>> {
        let script = AssertSqlSafe(script.clone()).into_sql_str();
        let mut results = self.0.fetch_many(sqlx::raw_sql(script));
        let (mut rows, mut has_written) = (Vec::new(), false);
        loop {
            match results.try_next().await {
                Ok(Some(Either::Left(done))) => has_written |= done.rows_affected() > 0,
                Ok(Some(Either::Right(row))) => rows.push(Box::new(row) as Row),
                Ok(None) => return Ok(Some(rows)),
                Err(error)
                    if !has_written
                        && Instant::now() < give_up_at
                        && Fault::of(&error) == Fault::LockTimeout =>
                {
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Copies the log into the database file, and answers whether all of it is there. Another
    /// checkpoint holds it up, and so does a reader for as long as it stays in an old snapshot.
    pub(super) async fn checkpoint(&mut self, patience: Duration) -> bool {
        let started = Instant::now();
        loop {
            match self.numbers("PRAGMA main.wal_checkpoint(FULL)").await.as_deref() {
                Ok([0]) => return true,
                Ok(_) if started.elapsed() < patience => tokio::time::sleep(BUSY_PAUSE).await,
                _ => return false,
            }
        }
    }

    /// Without this, the last connection to close moves the log into the database and deletes it.
    #[allow(unsafe_code, reason = "neither sqlx nor a pragma has this setting")]
    pub(super) async fn keep_log_on_close(&mut self, keep: bool) {
        let Ok(mut handle) = self.0.lock_handle().await else { return };
        let (raw, on) = (handle.as_raw_handle().as_ptr(), c_int::from(keep));
        // SAFETY: `handle` keeps the connection open and sqlx's thread away from it. The option
        // takes an `int` and an `int *` that may be null.
        unsafe {
            sqlite3_db_config(raw, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, on, null_mut::<c_int>())
        };
    }

    pub(super) async fn close(self) {
        Box::new(self.0).end().await;
    }
}
