//! The only file that names sqlx's types. Another version of sqlx would be added beside them.

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use sqlx::error::DatabaseError;
use sqlx::{AssertSqlSafe, Either, Row};
use sqlx_core::transaction::TransactionManager;

use crate::base::error::Retryable;
use crate::transaction::dialect::Dialect;
use crate::transaction::session::{Cause, Failure, Reply, Session};

/// An sqlx 0.9 `Transaction` on one of the [`SqlDatabase`]s. It cannot be implemented elsewhere.
pub trait SqlTransaction: Connected {
    /// Its database.
    type Database: SqlDatabase;
}

/// An sqlx 0.9 `Pool` of one of the [`SqlDatabase`]s. It cannot be implemented elsewhere.
pub trait SqlPool: Lender {}

/// sqlx 0.9's `Postgres`, `MySql` and `Sqlite`, with this crate's features `postgres`, `mysql` and
/// `local`. It cannot be implemented elsewhere.
pub trait SqlDatabase: Sealed + 'static {
    /// Its transactions.
    type Transaction<'c>: SqlTransaction;
}

pub trait Sealed {}

pub trait Connected: Send {
    fn session(&mut self) -> &mut dyn Session;
}

pub trait Lender: Sync {
    fn lend(&self) -> BoxFuture<'_, Result<Box<dyn Connected>, Failure>>;
}

macro_rules! support {
    ($database:ty, $connection:ty, $dialect:expr $(, $particular:item)?) => {
        const _: () = {
            // A nested `sqlx::Transaction` will not do for a savepoint: if it is dropped while it
            // begins, it rolls back the transaction around it.
            type Manager = <$database as sqlx::Database>::TransactionManager;

            impl Sealed for $database {}

            impl SqlDatabase for $database {
                type Transaction<'c> = sqlx::Transaction<'c, $database>;
            }

            impl SqlTransaction for sqlx::Transaction<'_, $database> {
                type Database = $database;
            }

            impl Connected for sqlx::Transaction<'_, $database> {
                fn session(&mut self) -> &mut dyn Session {
                    &mut **self
                }
            }

            impl Connected for sqlx::pool::PoolConnection<$database> {
                fn session(&mut self) -> &mut dyn Session {
                    &mut **self
                }
            }

            impl SqlPool for sqlx::Pool<$database> {}

            impl Lender for sqlx::Pool<$database> {
                fn lend(&self) -> BoxFuture<'_, Result<Box<dyn Connected>, Failure>> {
                    self.acquire().map_ok(|lent| Box::new(lent) as _).map_err(failure).boxed()
                }
            }

            impl Session for $connection {
                fn dialect(&self) -> Dialect {
                    $dialect
                }

                fn run(&mut self, sql: String) -> BoxFuture<'_, Result<Reply, Failure>> {
                    let mut steps = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_many(self);
                    let reading = async move {
                        let mut reply = Reply::default();
                        while let Some(step) = steps.try_next().await? {
                            match step {
                                Either::Left(done) => reply.changed += done.rows_affected(),
                                Either::Right(row) => reply.values.push(row.try_get_unchecked(0)?),
                            }
                        }
                        Ok(reply)
                    };
                    reading.map_err(failure).boxed()
                }

                fn depth(&self) -> usize {
                    Manager::get_transaction_depth(self)
                }

                fn push(&mut self) -> BoxFuture<'_, Result<(), Failure>> {
                    Manager::begin(self, None).map_err(failure).boxed()
                }

                fn pop(&mut self) -> BoxFuture<'_, Result<(), Failure>> {
                    Manager::commit(self).map_err(failure).boxed()
                }

                fn unwind(&mut self) {
                    Manager::start_rollback(self);
                }

                $($particular)?
            }
        };
    };
}

#[cfg(feature = "postgres")]
support!(sqlx::Postgres, sqlx::PgConnection, Dialect::Postgres);
#[cfg(feature = "mysql")]
support!(sqlx::MySql, sqlx::MySqlConnection, Dialect::MySql);
#[cfg(feature = "local")]
support!(
    sqlx::Sqlite,
    sqlx::SqliteConnection,
    Dialect::Sqlite,
    fn veto_commit(&mut self) -> BoxFuture<'_, Result<(), Failure>> {
        use std::sync::Arc;
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

        Box::pin(async {
            let mut handle = self.lock_handle().await.map_err(failure)?;
            // The hooks outlast the transaction, which can only end in a rollback.
            let has_ended = Arc::new(AtomicBool::new(false));
            let may_commit = has_ended.clone();
            handle.set_commit_hook(move || may_commit.load(Relaxed));
            handle.set_rollback_hook(move || has_ended.store(true, Relaxed));
            Ok(())
        })
    }
);

/// Whether `error` means that the whole transaction should be rolled back and run again.
///
/// That is so for [`RetryTransaction`](crate::ErrorKind::RetryTransaction), and for the `sqlx::Error`s
/// that your own statements and commits get in the same cases: a deadlock, a serialization
/// failure, or a busy SQLite database. The error's [sources](std::error::Error::source) count too.
/// For an `anyhow::Error`, pass `error.as_ref()`. Give up after some number of retries.
pub fn should_retry(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source()).any(|error| {
        // This is the source of an `sqlx::Error`, which `#[error(transparent)]` itself hides.
        let theirs = error.downcast_ref::<Box<dyn DatabaseError>>().map(|error| &**error);
        matches!(
            theirs.and_then(diagnose),
            Some((_, Cause::Conflict) | (Dialect::Sqlite, Cause::Timeout))
        ) || error.is::<Retryable>()
    })
}

fn failure(error: sqlx::Error) -> Failure {
    use sqlx::Error::{BeginFailed, Database, Io, PoolClosed, PoolTimedOut, Tls};
    match error {
        Database(error) => {
            let cause = diagnose(&*error).map_or(Cause::Other, |(_, cause)| cause);
            Failure::new(cause, error.message())
        }
        // The savepoint found no transaction to be part of.
        BeginFailed => Failure::new(Cause::Conflict, "the database has ended the transaction"),
        Io(_) | Tls(_) | PoolClosed | PoolTimedOut => Failure::new(Cause::Disconnected, error),
        _ => Failure::new(Cause::Other, error),
    }
}

fn diagnose(error: &(dyn DatabaseError + 'static)) -> Option<(Dialect, Cause)> {
    let meaning =
        |dialect: Dialect, code: &str| Some((dialect, dialect.cause(code, error.message())));
    #[cfg(feature = "postgres")]
    if let Some(error) = error.try_downcast_ref::<sqlx::postgres::PgDatabaseError>() {
        return meaning(Dialect::Postgres, error.code());
    }
    #[cfg(feature = "mysql")]
    if let Some(error) = error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
        return meaning(Dialect::MySql, &error.number().to_string());
    }
    #[cfg(feature = "local")]
    if let Some(error) = error.try_downcast_ref::<sqlx::sqlite::SqliteError>() {
        return meaning(Dialect::Sqlite, &error.code()?);
    }
    None
}
