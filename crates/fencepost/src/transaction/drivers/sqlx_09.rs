//! Sessions on sqlx 0.9, which send each list of statements as one message.
//!
//! Savepoints go through `sqlx_core`, since only it can queue a rollback from a `Drop`. A nested
//! `sqlx::Transaction` will not do: if it is dropped while it begins, it rolls back the
//! transaction around it.

use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use sqlx::{AssertSqlSafe, Database, Row};
use sqlx_core::transaction::{
    TransactionManager, begin_ansi_transaction_sql, commit_ansi_transaction_sql,
};

use crate::sql::dialect::SqlDialect;
use crate::sql::fault::{Fault, code_of};
use crate::transaction::failure::Failure;
use crate::transaction::session::{
    HasSession, Pool, Reply, Sealed, Session, SqlDatabase, SqlPool, SqlTransaction,
};

macro_rules! support {
    ($database:ty, $connection:ty, $dialect:expr, $forbid_commit:expr) => {
        const _: () = {
            type Manager = <$database as Database>::TransactionManager;

            impl Sealed for $database {}

            impl SqlDatabase for $database {
                type Transaction<'c> = sqlx::Transaction<'c, $database>;
            }

            impl SqlTransaction for sqlx::Transaction<'_, $database> {
                type Database = $database;
            }

            impl HasSession for sqlx::Transaction<'_, $database> {
                fn session(&mut self) -> &mut dyn Session {
                    &mut **self
                }
            }

            impl HasSession for sqlx::pool::PoolConnection<$database> {
                fn session(&mut self) -> &mut dyn Session {
                    &mut **self
                }
            }

            impl SqlPool for sqlx::Pool<$database> {}

            impl Pool for sqlx::Pool<$database> {
                fn connection(&self) -> Reply<'_, Box<dyn HasSession>> {
                    self.acquire().map_ok(|lent| Box::new(lent) as _).map_err(failure).boxed()
                }
            }

            impl Session for $connection {
                fn dialect(&self) -> SqlDialect {
                    $dialect
                }

                // Nothing is prepared, so that it works through poolers and leaves the caller's
                // statement cache alone.
                fn run(&mut self, statements: Vec<String>) -> Reply<'_, Vec<String>> {
                    let rows = sqlx::raw_sql(AssertSqlSafe(statements.join("; "))).fetch(self);
                    let values = rows.and_then(|row| std::future::ready(row.try_get_unchecked(0)));
                    values.try_collect::<Vec<String>>().map_err(failure).boxed()
                }

                fn begin_savepoint(&mut self) -> Reply<'_, usize> {
                    begin::<Manager>(self).boxed()
                }

                fn keep_savepoint<'a>(
                    &'a mut self,
                    open: &'a mut Option<usize>,
                    last: String,
                ) -> Reply<'a, ()> {
                    keep::<Manager>(self, open, last).boxed()
                }

                fn undo_savepoint(&mut self, depth: usize) -> Reply<'_, ()> {
                    self.drop_savepoint(depth);
                    self.run(vec![releasing(depth)]).map_ok(drop).boxed()
                }

                fn drop_savepoint(&mut self, depth: usize) {
                    // A lesser depth means that something inside has rolled it back already.
                    if Manager::get_transaction_depth(self) >= depth {
                        Manager::start_rollback(self);
                    }
                }

                fn open_savepoints(&self) -> Vec<String> {
                    (2..=Manager::get_transaction_depth(self)).map(setting).collect()
                }

                fn forbid_commit(&mut self) -> Reply<'_, ()> {
                    $forbid_commit(self).boxed()
                }
            }
        };
    };
}

#[cfg(feature = "postgres")]
support!(sqlx::Postgres, sqlx::PgConnection, SqlDialect::Postgres, |_| std::future::ready(Ok(())));
#[cfg(feature = "mysql")]
support!(sqlx::MySql, sqlx::MySqlConnection, SqlDialect::MySql, |_| std::future::ready(Ok(())));
#[cfg(feature = "local")]
support!(sqlx::Sqlite, sqlx::SqliteConnection, SqlDialect::Sqlite, hook_commit);

type Connection<M> = <<M as TransactionManager>::Database as Database>::Connection;

/// sqlx's own statement for the savepoint at `depth`. The transaction itself is at depth 1.
fn setting(depth: usize) -> String {
    begin_ansi_transaction_sql(depth - 1).as_str().to_owned()
}

fn releasing(depth: usize) -> String {
    commit_ansi_transaction_sql(depth).as_str().to_owned()
}

async fn begin<M: TransactionManager>(connection: &mut Connection<M>) -> Result<usize, Failure> {
    M::begin(connection, None).await.map_err(failure)?;
    let depth = M::get_transaction_depth(connection);
    // On SQLite the driver begins a new transaction if the caller's has been rolled back.
    if depth < 2 {
        M::start_rollback(connection);
        return Err(Failure::transaction_ended());
    }
    Ok(depth)
}

async fn keep<M: TransactionManager>(
    connection: &mut Connection<M>,
    open: &mut Option<usize>,
    last: String,
) -> Result<(), Failure>
where
    Connection<M>: Session,
{
    let Some(depth) = *open else { return Ok(()) };
    if connection.dialect() == SqlDialect::Sqlite {
        connection.run(vec![last]).await?;
        // If its release is dropped, the driver ignores the next rollback. That must be ours,
        // whatever the depth is by then, and not the caller's.
        *open = Some(0);
        M::commit(connection).await.map_err(failure)?;
        *open = None;
        return Ok(());
    }
    // A plain release could be under way when this is dropped, and the rollback that follows
    // would then fail. Moving the savepoint past the work leaves one to roll back to.
    let moved = connection.run(vec![last, releasing(depth), setting(depth)]).await;
    *open = None;
    connection.undo_savepoint(depth).await.and(moved.map(drop))
}

#[cfg(feature = "local")]
async fn hook_commit(connection: &mut sqlx::SqliteConnection) -> Result<(), Failure> {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    type Manager = <sqlx::Sqlite as Database>::TransactionManager;

    // The connection's thread keeps the depth, and may have a rollback still to do.
    sqlx::Connection::ping(connection).await.map_err(failure)?;
    if Manager::get_transaction_depth(connection) == 0 {
        Manager::begin(connection, None).await.map_err(failure)?;
    }
    // Only a transaction that has written calls the hook. This write waits for nobody.
    let write = "CREATE TEMP TABLE IF NOT EXISTS fencepost_refused (nothing_yet)";
    connection.run(vec![write.to_owned()]).await?;
    let mut handle = connection.lock_handle().await.map_err(failure)?;
    // The hooks outlast the transaction, which can only end in a rollback.
    let has_ended = Arc::new(AtomicBool::new(false));
    let may_commit = has_ended.clone();
    handle.set_commit_hook(move || may_commit.load(Relaxed));
    handle.set_rollback_hook(move || has_ended.store(true, Relaxed));
    Ok(())
}

fn failure(error: sqlx::Error) -> Failure {
    let reply =
        error.as_database_error().and_then(|reply| Some((code_of(reply)?, reply.message())));
    let mut failure = match reply {
        Some(((dialect, code), message)) => Failure::of_code(dialect, &code, message),
        None if matches!(error, sqlx::Error::BeginFailed) => Failure::transaction_ended(),
        None => Failure::new(Fault::of(&error), &error),
    };
    failure.source = Some(error.into());
    failure
}
