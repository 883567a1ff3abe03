//! One connection and its rows, with sqlx's types for each database put out of sight.

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, ColumnIndex, Database, Decode, Executor};

use super::failure::to_error;
use crate::base::error::Result;

#[async_trait]
pub(super) trait Connection: Send {
    /// Sends `script` as one message, and returns the rows of all its statements.
    async fn run(&mut self, script: String) -> sqlx::Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.run_into(script, &mut rows).await.map(|()| rows)
    }

    /// The same, and leaves in `rows` those that came before a failure.
    async fn run_into(&mut self, script: String, rows: &mut Vec<Row>) -> sqlx::Result<()>;

    /// False once it is known that a new connection would see another database.
    fn is_usable(&self) -> bool {
        true
    }

    /// Says goodbye, which spares the server's log a complaint.
    async fn end(self: Box<Self>);
}

#[async_trait]
impl<C> Connection for C
where
    C: sqlx::Connection + 'static,
    for<'c> &'c mut C: Executor<'c, Database = C::Database>,
    <C::Database as Database>::Row: Cells,
{
    async fn run_into(&mut self, script: String, rows: &mut Vec<Row>) -> sqlx::Result<()> {
        let mut replies = self.fetch(sqlx::raw_sql(AssertSqlSafe(script)));
        while let Some(row) = replies.try_next().await? {
            rows.push(Box::new(row));
        }
        Ok(())
    }

    async fn end(self: Box<Self>) {
        // A connection that fails to close is closed all the same.
        let _ = (*self).close().await;
    }
}

pub(super) type Row = Box<dyn Cells>;

pub(super) trait Cells: Send + Sync {
    fn int(&self, column: usize) -> Result<i64>;
    fn bytes(&self, column: usize) -> Result<Vec<u8>>;
    fn text(&self, column: usize) -> Result<String>;
}

/// Unchecked, since the databases give literals and sums integer types of their own choosing.
impl<R> Cells for R
where
    R: sqlx::Row,
    usize: ColumnIndex<R>,
    for<'r> i64: Decode<'r, R::Database>,
    for<'r> Vec<u8>: Decode<'r, R::Database>,
    for<'r> String: Decode<'r, R::Database>,
{
    fn int(&self, column: usize) -> Result<i64> {
        self.try_get_unchecked(column).map_err(to_error)
    }

    fn bytes(&self, column: usize) -> Result<Vec<u8>> {
        self.try_get_unchecked(column).map_err(to_error)
    }

    fn text(&self, column: usize) -> Result<String> {
        self.try_get_unchecked(column).map_err(to_error)
    }
}
