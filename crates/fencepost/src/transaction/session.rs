//! What the rest of this module needs of a connection, and the traits by which callers lend one.
//!
//! Everything outside `drivers/` does no I/O and needs no runtime. It hands a [`Session`] single
//! statements with no parameters, and reads text back.

use futures_util::future::BoxFuture;

use super::failure::Failure;
use crate::sql::dialect::SqlDialect;

/// An sqlx 0.9 `Transaction`, or a [`DriverTransaction`](super::DriverTransaction) of any other
/// driver. It cannot be implemented elsewhere.
pub trait SqlTransaction: HasSession {
    /// Its database.
    type Database: SqlDatabase;
}

/// An sqlx 0.9 `Pool` of one of the [`SqlDatabase`]s. It cannot be implemented elsewhere.
pub trait SqlPool: Pool {}

/// sqlx 0.9's `Postgres`, `MySql` and `Sqlite`, with this crate's features `postgres`, `mysql` and
/// `local`, and each [`SqlDriver`](super::SqlDriver). It cannot be implemented elsewhere.
pub trait SqlDatabase: Sealed + 'static {
    /// Its transactions.
    type Transaction<'c>: SqlTransaction;
}

pub trait Sealed {}

pub trait HasSession: Send {
    fn session(&mut self) -> &mut dyn Session;
}

pub trait Pool: Sync {
    /// A connection outside any transaction. It sends each list of statements as one message,
    /// which PostgreSQL runs as one transaction.
    fn connection(&self) -> Reply<'_, Box<dyn HasSession>>;
}

/// Fails with a conflict outside a transaction, on PostgreSQL and MySQL.
pub(super) const PROBE: &[&str] =
    &["SAVEPOINT fencepost_probe", "RELEASE SAVEPOINT fencepost_probe"];

/// Goes first in a message on a [`Pool`]'s connection to PostgreSQL, whose default may be higher.
pub(super) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

pub(super) type Reply<'a, T> = BoxFuture<'a, Result<T, Failure>>;

/// One of the caller's connections.
pub trait Session: Send {
    fn dialect(&self) -> SqlDialect;

    /// Runs statements in order until one fails, and gives the first column of all their rows.
    /// None depends on the reply to another, so a driver may send them as one message.
    fn run(&mut self, statements: Vec<String>) -> Reply<'_, Vec<String>>;

    /// Sets a savepoint, and gives its depth. Dropping the future leaves none to end.
    fn begin_savepoint(&mut self) -> Reply<'_, usize>;

    /// Runs `last`, and releases the savepoint at the depth in `open`. Whatever is left in `open`,
    /// also if the future is dropped, goes to [`drop_savepoint`](Self::drop_savepoint).
    fn keep_savepoint<'a>(&'a mut self, open: &'a mut Option<usize>, last: String)
    -> Reply<'a, ()>;

    /// Rolls back to a savepoint, and releases it.
    fn undo_savepoint(&mut self, depth: usize) -> Reply<'_, ()>;

    /// Sees to it, without waiting, that nothing done since the savepoint commits.
    fn drop_savepoint(&mut self, depth: usize);

    /// Statements that would set again the savepoints that the driver believes to be open.
    fn open_savepoints(&self) -> Vec<String>;

    /// Has the driver fail this transaction's commit, if it can.
    fn forbid_commit(&mut self) -> Reply<'_, ()>;
}

/// Runs one statement, and gives the first column of its last row.
pub(super) async fn query(
    session: &mut dyn Session,
    statement: impl Into<String>,
) -> Result<Option<String>, Failure> {
    Ok(session.run(vec![statement.into()]).await?.pop())
}

pub(super) fn owned(statements: &[&str]) -> Vec<String> {
    statements.iter().map(|&statement| statement.to_owned()).collect()
}
