//! One connection and its rows, with sqlx's types for each database put out of sight.

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, ColumnIndex, Connection, Database, Decode, Executor};

use super::failure::to_error;
use crate::base::error::Result;

#[async_trait]
pub(super) trait Link: Send {
    /// Sends `script` as one message, and returns the rows of all its statements.
    async fn run(&mut self, script: String) -> sqlx::Result<Vec<Row>>;

    /// Says goodbye, which spares the server's log a complaint.
    async fn end(self: Box<Self>);
}

#[async_trait]
impl<C> Link for C
where
    C: Connection + 'static,
    for<'c> &'c mut C: Executor<'c, Database = C::Database>,
    <C::Database as Database>::Row: Cells,
{
    async fn run(&mut self, script: String) -> sqlx::Result<Vec<Row>> {
        let rows = self.fetch_all(sqlx::raw_sql(AssertSqlSafe(script))).await?;
        Ok(rows.into_iter().map(|row| Box::new(row) as Row).collect())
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
        self.try_get_unchecked(column).map_err(|error| to_error(&error))
    }

    fn bytes(&self, column: usize) -> Result<Vec<u8>> {
        self.try_get_unchecked(column).map_err(|error| to_error(&error))
    }

    fn text(&self, column: usize) -> Result<String> {
        self.try_get_unchecked(column).map_err(|error| to_error(&error))
    }
}
