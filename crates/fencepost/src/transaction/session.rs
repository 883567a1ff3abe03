//! What this module needs of a database connection, with none of sqlx's types in sight.

use std::fmt::Display;

use futures_util::future::BoxFuture;

use super::dialect::Dialect;
use crate::base::error::{Error, ErrorKind};

/// One of the caller's connections.
pub trait Session: Send {
    fn dialect(&self) -> Dialect;

    /// Sends one or more statements as one message. Nothing is prepared, so that it works through
    /// poolers and leaves the caller's statement cache alone.
    fn run(&mut self, sql: String) -> BoxFuture<'_, Result<Reply, Failure>>;

    /// How many transactions and savepoints the driver believes to be open.
    fn depth(&self) -> usize;

    /// Opens a savepoint that the driver counts. Dropping the future leaves the count as it was.
    fn push(&mut self) -> BoxFuture<'_, Result<(), Failure>>;

    /// Releases that savepoint.
    fn pop(&mut self) -> BoxFuture<'_, Result<(), Failure>>;

    /// Queues a rollback to that savepoint ahead of whatever is sent next, and stops counting it.
    fn unwind(&mut self);

    /// Has the driver turn this transaction's commit into an error. Only SQLite's can.
    fn veto_commit(&mut self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { Err(Failure::new(Cause::Other, "its driver has no commit hook")) })
    }
}

/// What a message returned.
#[derive(Debug, Default)]
pub struct Reply {
    /// The first column of each row.
    pub values: Vec<String>,
    /// How many rows its statements changed.
    pub changed: u64,
}

/// An error of the database or its driver.
#[derive(Debug)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The transaction lost a deadlock or a serialization check.
    Conflict,
    /// The wait for a row ran out.
    Timeout,
    /// The transaction was given up because of its fence.
    Unfenced,
    MissingTable,
    OtherSchema,
    NotInnoDb,
    UnknownSetting,
    Denied,
    Disconnected,
    Other,
}

impl Reply {
    /// The value of the last statement that had one.
    pub(super) fn last(&self) -> &str {
        self.values.last().map_or("", String::as_str)
    }
}

impl Failure {
    pub(super) fn new(cause: Cause, message: impl Display) -> Self {
        Self { cause, message: message.to_string() }
    }

    /// The caller's error, for a statement about `subject`.
    pub(super) fn about(self, subject: impl Display) -> Error {
        let Self { cause, message } = self;
        let (kind, meaning) = match cause {
            Cause::Timeout => (ErrorKind::Busy, "another transaction has it"),
            Cause::Conflict => {
                (ErrorKind::RetryTransaction, "roll the transaction back and run it again")
            }
            Cause::MissingTable => (
                ErrorKind::Invalid,
                "fencepost's tables are missing: call fencepost::transaction::create_tables \
                 first, or run the SQL that `fencepost schema` prints",
            ),
            Cause::Unfenced => (ErrorKind::Lost, "a fence in this transaction was refused"),
            Cause::OtherSchema => (
                ErrorKind::Refused,
                "this session would not use the same fencepost tables as others. Put their schema \
                 on its search_path and drop any stray set or, for a set of its own, name the \
                 schema in the URL with options=-c%20search_path%3DNAME",
            ),
            Cause::NotInnoDb => (ErrorKind::Refused, "only an InnoDB table can exclude others"),
            Cause::Denied => (ErrorKind::Refused, "the database refused"),
            Cause::Disconnected => (ErrorKind::Unreachable, "the database is unreachable"),
            Cause::UnknownSetting | Cause::Other => (ErrorKind::Store, "the database failed"),
        };
        Error::new(kind, format!("{subject}: {meaning} ({message})"))
    }
}
