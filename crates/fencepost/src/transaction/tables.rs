//! Making the tables and the routine.

use super::drivers::other::{DriverTransaction, SqlDriver};
use super::failure::Failure;
use super::session::{READ_COMMITTED, Session, SqlPool, owned, query};
use super::upsert::{make_tables, postgres};
use super::{engine, routine, schemas};
use crate::base::error::Result;
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::sql::transaction_tables::{self as tables, FENCES, ONCE, ROW_LOCKS};

/// The statements that create every table that fencepost uses in a database of yours, and last
/// the routine `fencepost_fence`, which takes a [`Stamp`](crate::Stamp).
///
/// Put them in a migration, and the application's role needs only `SELECT`, `INSERT`, `UPDATE`
/// and `DELETE` on the tables. They are safe to run twice. For SQLite they cover
/// [`transaction`](crate::transaction) alone, since `local:` keeps a database of its own, and
/// SQLite has no routines.
///
/// ```
/// let sql = fencepost::schema("postgres://db.internal/shop".parse()?);
/// assert!(sql.contains("CREATE TABLE IF NOT EXISTS fencepost_tickets"));
/// # Ok::<_, fencepost::Error>(())
/// ```
pub fn schema(dialect: SqlDialect) -> String {
    let tables = crate::sql::schema::tables(dialect);
    match dialect {
        SqlDialect::Postgres => format!("{tables}\n{};\n", routine::postgres()),
        SqlDialect::MySql => format!("{tables}\n{}", routine::mysql_script()),
        SqlDialect::Sqlite => tables,
    }
}

/// Creates this module's tables and the routine `fencepost_fence` if they are missing. Call it
/// when your program starts.
///
/// Many processes may call it at once. If the tables exist, it needs no right to create any. If
/// the routine cannot be made, that is only logged, since nothing in this crate calls it.
/// It also [refuses](super#tables) tables that could not exclude anyone, as each later call would.
///
/// # Cancel safety
///
/// Dropping the future may leave some of the tables made. The next call makes the rest.
pub async fn create_tables(pool: &impl SqlPool) -> Result<()> {
    let creating = async { create(pool.connection().await?.session()).await };
    creating.await.map_err(|failure| failure.about("creating fencepost's tables"))
}

impl<D: SqlDriver> DriverTransaction<'_, D> {
    /// Creates this module's tables if they are missing, as a step of a migration. **On MySQL that
    /// commits the transaction.** The routine is made only by [`create_tables`] and [`schema`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transaction must be rolled back.
    pub async fn create_tables(&mut self) -> Result<()> {
        make_tables(self, None).await.map_err(|it| it.about("creating fencepost's tables"))
    }
}

async fn create(session: &mut dyn Session) -> Result<(), Failure> {
    let dialect = session.dialect();
    let on_postgres = |statement| {
        let limit = postgres::setting("lock_timeout", schemas::CHANGE_WAIT);
        vec![READ_COMMITTED.to_owned(), limit, statement]
    };
    match query(session, format!("SELECT 1 FROM {ROW_LOCKS}, {FENCES}, {ONCE} WHERE false")).await {
        Err(failure) if failure.fault == Fault::MissingTable => match dialect {
            SqlDialect::Postgres => {
                let created = session.run(on_postgres(schemas::creation())).await;
                created.map_err(schemas::creation_failed)
            }
            SqlDialect::MySql => session.run(tables::statements(tables::MYSQL)).await,
            SqlDialect::Sqlite => session.run(tables::statements(tables::SQLITE)).await,
        }
        .map(drop),
        outcome => outcome.map(drop),
    }?;
    let routine = match dialect {
        SqlDialect::Postgres => {
            query(session, format!("DO $check$ {} $check$", schemas::check())).await?;
            session.run(on_postgres(routine::postgres())).await
        }
        SqlDialect::MySql => {
            for table in [ROW_LOCKS, FENCES, ONCE] {
                engine::check(session, table).await?;
            }
            // Even `IF NOT EXISTS` would wait for calls that are under way. With `autocommit`
            // off, a transaction has begun that nothing else would end.
            let looking = "SELECT 1 FROM information_schema.routines WHERE routine_schema = DATABASE() \
                AND routine_name IN ('fencepost_fence', 'fencepost_fence_named')";
            if session.run(owned(&[looking, "COMMIT"])).await?.len() == 2 {
                return Ok(());
            }
            session.run(routine::mysql().into()).await
        }
        SqlDialect::Sqlite => return Ok(()),
    };
    match routine {
        Err(failure) if failure.fault == Fault::Unavailable => return Err(failure),
        Err(failure) => tracing::info!(error = failure.message, "fencepost_fence was not created"),
        Ok(_) => {}
    }
    Ok(())
}
