//! What a statement's error means for the caller, and whether to run the transaction again.

use std::error::Error as StdError;
use std::fmt;

use crate::base::error::{Error, ErrorKind, Retryable, Source};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;

/// An error of the database or its driver.
#[derive(Debug)]
pub struct Failure {
    pub(super) fault: Fault,
    /// The database's code, if it gave one.
    pub(super) code: String,
    pub(super) message: String,
    pub(super) source: Option<Source>,
    /// What to tell the caller in place of the fault's usual meaning.
    meaning: Option<(ErrorKind, &'static str)>,
}

impl Failure {
    pub(super) fn new(fault: Fault, message: impl fmt::Display) -> Self {
        let (code, message) = (String::new(), message.to_string());
        Self { fault, code, message, source: None, meaning: None }
    }

    pub(super) fn of_code(dialect: SqlDialect, code: &str, message: &str) -> Self {
        let fault = match code {
            // Our savepoint found no transaction. In a caller's own statement this is a mistake.
            "25P01" => Fault::Conflict,
            _ => Fault::of_code(dialect, code, message),
        };
        Self { code: code.to_owned(), ..Self::new(fault, message) }
    }

    pub(super) fn transaction_ended() -> Self {
        Self::new(Fault::Conflict, "the database has ended the transaction")
    }

    pub(super) fn taken_as(self, fault: Fault) -> Self {
        Self { fault, ..self }
    }

    pub(super) fn meaning(self, kind: ErrorKind, meaning: &'static str) -> Self {
        Self { meaning: Some((kind, meaning)), ..self }
    }

    pub(super) fn is_timeout(&self) -> bool {
        matches!(self.fault, Fault::LockTimeout | Fault::StatementTimeout)
    }

    /// The caller's error, for a statement about `subject`.
    pub(super) fn about(self, subject: impl fmt::Display) -> Error {
        let (kind, meaning) = self.meaning.unwrap_or(match self.fault {
            _ if self.is_timeout() => (ErrorKind::Busy, "another transaction has it"),
            Fault::Conflict => {
                (ErrorKind::RetryTransaction, "roll the transaction back and run it again")
            }
            Fault::MissingTable => (
                ErrorKind::Invalid,
                "fencepost's tables are missing: call create_tables first, or run the SQL that \
                 `fencepost schema` prints for this kind of database",
            ),
            Fault::OtherSchema => (
                ErrorKind::Refused,
                "this session would not use the same fencepost tables as others. Put their schema \
                 on its search_path and drop any stray set or, for a set of its own, name the \
                 schema in the URL with options=-c%20search_path%3DNAME",
            ),
            Fault::Refused => (ErrorKind::Refused, "the database refused"),
            Fault::Invalid => (ErrorKind::Invalid, "the database cannot be used"),
            Fault::Other | Fault::ReadOnly | Fault::UnknownSetting => {
                (ErrorKind::Store, "the database failed")
            }
            _ => (ErrorKind::Unreachable, "the database is unreachable"),
        });
        let error = Error::new(kind, format!("{subject}: {meaning} ({})", self.message));
        let retry = kind == ErrorKind::RetryTransaction;
        match self.source {
            Some(source) if should_retry(&*source) == retry => error.caused_by(source),
            Some(source) => error.caused_by(Verdict { retry, source }),
            None => error,
        }
    }
}

/// Stands before a source from which [`should_retry`] would draw the wrong conclusion. It has to
/// be among the sources, since a transparent wrapper hides our error itself.
#[derive(Debug)]
struct Verdict {
    retry: bool,
    source: Source,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.retry { Retryable.fmt(f) } else { f.write_str("the wait has run out") }
    }
}

impl StdError for Verdict {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.source)
    }
}

/// Whether `error` means that the whole transaction should be rolled back and run again.
///
/// That is so for [`RetryTransaction`](ErrorKind::RetryTransaction), and for the `sqlx::Error`s
/// that your own statements and commits get in the same cases: a deadlock, a serialization
/// failure, or a busy SQLite database. The error's [sources](StdError::source) count too.
/// For an `anyhow::Error`, pass `error.as_ref()`. Give up after some number of retries.
pub fn should_retry(error: &(dyn StdError + 'static)) -> bool {
    let mut chain = std::iter::successors(Some(error), |&error| error.source());
    let verdict = chain.find_map(|error| match error.downcast_ref::<Verdict>() {
        Some(verdict) => Some(verdict.retry),
        #[cfg(feature = "_sql")]
        None if is_conflict_in_sqlx(error) => Some(true),
        None => error.is::<Retryable>().then_some(true),
    });
    verdict.unwrap_or(false)
}

/// Looks for the source of an `sqlx::Error`, which `#[error(transparent)]` itself hides.
#[cfg(feature = "_sql")]
fn is_conflict_in_sqlx(error: &(dyn StdError + 'static)) -> bool {
    let Some(error) = error.downcast_ref::<Box<dyn sqlx::error::DatabaseError>>() else {
        return false;
    };
    crate::sql::fault::code_of(&**error).is_some_and(|(dialect, code)| {
        let fault = Fault::of_code(dialect, &code, error.message());
        fault == Fault::Conflict || (dialect, fault) == (SqlDialect::Sqlite, Fault::LockTimeout)
    })
}
