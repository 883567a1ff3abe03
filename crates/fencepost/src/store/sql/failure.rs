//! What a database's error means for the caller.

use crate::base::error::{Error, ErrorKind};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::{Fault, code_of, is_connection_limit};

/// The SQLSTATE of a subquery with several rows, which is how our own checks of a server fail.
const FAILED_CHECK: &str = "21000";

/// The error of a statement that is safe to send again.
pub(super) fn to_error(error: sqlx::Error) -> Error {
    use Fault::*;
    let reply = error.as_database_error();
    let words = match &error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        _ => error.to_string(),
    };
    let ours = match Fault::of(&error) {
        _ if reply.is_some_and(|reply| reply.code().as_deref() == Some(FAILED_CHECK)) => {
            Error::unreachable("the server is read-only, or its set-up has just changed")
        }
        _ if reply.is_some_and(is_connection_limit) => {
            Error::unreachable(format_args!("the server is at its connection limit: {words}"))
        }
        LockTimeout => {
            let dialect = reply.and_then(code_of).map(|(dialect, _)| dialect);
            Error::unreachable(table_lock(dialect)).noting(words)
        }
        Conflict | MissingTable | ReadOnly | StatementTimeout | Unavailable => {
            Error::unreachable(words)
        }
        Refused => Error::new(ErrorKind::Refused, format!("database access refused: {words}")),
        Invalid => Error::invalid(format!("the database cannot be used: {words}")),
        _ => Error::new(ErrorKind::Store, format!("the database failed: {words}")),
    };
    if reply.is_some() { ours.answered() } else { ours }.caused_by(error)
}

/// Our own transactions are too short for another to time out on.
fn table_lock(dialect: Option<SqlDialect>) -> &'static str {
    match dialect {
        Some(SqlDialect::MySql) => {
            "another session keeps a table lock or a row lock on fencepost's tables, as mysqldump \
             does by default: dump with --single-transaction, or keep the locks in a database of \
             their own"
        }
        Some(SqlDialect::Sqlite) => {
            "another process keeps the write lock on fencepost.db: resume or end it"
        }
        _ => {
            "another session keeps a table lock or a row lock on fencepost's tables, as LOCK TABLE \
             and VACUUM FULL do: leave them out of that, or keep the locks in a database of their \
             own"
        }
    }
}

/// Adds the remedy to a refusal to read or make the tables.
pub(super) fn without_tables(error: Error) -> Error {
    if error.kind() != ErrorKind::Refused {
        return error;
    }
    error.noting(
        "fencepost's tables are missing or closed to this user: `fencepost schema` prints them, \
         and each needs SELECT, INSERT, UPDATE and DELETE",
    )
}
