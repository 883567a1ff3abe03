//! Making the tables, and removing rows that are no longer needed.

use std::time::Duration;

use super::dialect::Dialect;
use super::drivers::sqlx_09::SqlPool;
use super::schema::{FENCES, FORMAT, ONCE, ROW_LOCKS};
use super::session::{Cause, Failure, Session};
use super::{engine, schemas};
use crate::base::error::Result;

/// How many rows [`prune`] removes in one statement.
const STEP: usize = 500;

/// Creates this module's tables if they are missing. Call it when your program starts.
///
/// Many processes may call it at once. If the tables exist, it needs no right to create any.
/// It also [refuses](super#tables) tables that could not exclude anyone, as each later call would.
///
/// # Cancel safety
///
/// Dropping the future may leave some of the tables made. The next call makes the rest.
pub async fn create_tables(pool: &impl SqlPool) -> Result<()> {
    let creating = async {
        let mut lent = pool.lend().await?;
        let session = lent.session();
        let probe = format!("SELECT 1 FROM {ROW_LOCKS}, {FENCES}, {ONCE} WHERE false");
        let dialect = session.dialect();
        // One message is one transaction on PostgreSQL, whose default level may be another.
        let level = match dialect {
            Dialect::Postgres => "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;",
            _ => "",
        };
        match session.run(probe).await {
            Err(failure) if failure.cause == Cause::MissingTable => {
                session.run(format!("{level} {}", dialect.creation())).await
            }
            outcome => outcome,
        }?;
        match dialect {
            Dialect::Postgres => {
                session.run(format!("DO $check$ {} $check$", schemas::check())).await?;
            }
            Dialect::MySql => {
                for table in [ROW_LOCKS, FENCES, ONCE] {
                    engine::check(session, table).await?;
                }
            }
            Dialect::Sqlite => {}
        }
        end_step(session).await
    };
    creating.await.map_err(|failure| failure.about("creating fencepost's tables"))
}

/// Removes the rows of [row locks](super::lock) that nobody has taken for `idle`, and run-once
/// records that have expired, and returns how many. Fence rows always stay.
///
/// It works in short steps beside other users, and passes over rows that are locked. Locks
/// exclude each other whatever is pruned. But a row is also how the database knows that a
/// snapshot is older than the last holder's commit, so at REPEATABLE READ and above choose an
/// `idle` far longer than any transaction, such as a day.
///
/// # Cancel safety
///
/// Each step commits by itself. On MySQL with `autocommit` off, a step that is dropped or fails
/// keeps its row locks until that connection next commits or rolls back.
pub async fn prune(pool: &impl SqlPool, idle: Duration) -> Result<u64> {
    let pruning = async {
        let mut lent = pool.lend().await?;
        let session = lent.session();
        let (dialect, mut removed) = (session.dialect(), 0);
        let idle = i64::try_from(idle.as_millis()).unwrap_or(i64::MAX);
        let unused = format!("used_ms <= {} - {idle}", dialect.now());
        let mut after = Vec::new();
        loop {
            // No index finds idle rows, as every lock would have to update it.
            let onward = format!("{unused} AND name > {}", dialect.bytes(&after));
            let mut step = remove(session, ROW_LOCKS, &onward, "name", STEP).await?;
            end_step(session).await?;
            removed += step.removed;
            let Some(last) = step.found.pop() else { break };
            after = last;
        }
        loop {
            let step = remove(session, ONCE, &expired(dialect), "expires_ms", STEP).await?;
            end_step(session).await?;
            removed += step.removed;
            if step.found.len() < STEP || step.removed == 0 {
                return Ok(removed);
            }
        }
    };
    pruning.await.map_err(|failure: Failure| failure.about("pruning fencepost's tables"))
}

/// With `autocommit` off, MySQL has begun a transaction that nothing else would end.
async fn end_step(session: &mut dyn Session) -> Result<(), Failure> {
    if session.dialect() == Dialect::MySql {
        session.run("COMMIT".to_owned()).await?;
    }
    Ok(())
}

struct Step {
    found: Vec<Vec<u8>>,
    removed: u64,
}

/// Removes up to `limit` expired run-once records, in the caller's transaction. A row without a
/// body may be the claim of work that is still running in it, which `SKIP LOCKED` would not skip.
pub(super) async fn remove_expired(session: &mut dyn Session, limit: usize) -> Result<(), Failure> {
    let finished = format!("{} AND body IS NOT NULL", expired(session.dialect()));
    remove(session, ONCE, &finished, "expires_ms", limit).await.map(drop)
}

fn expired(dialect: Dialect) -> String {
    format!("expires_ms <= {}", dialect.now())
}

async fn remove(
    session: &mut dyn Session,
    table: &str,
    condition: &str,
    order: &str,
    limit: usize,
) -> Result<Step, Failure> {
    let dialect = session.dialect();
    let condition = format!("format = {FORMAT} AND {condition}");
    // MySQL locks every row that it scans, and would rather scan a small table than use an index.
    let (read, delete) = if dialect == Dialect::MySql {
        let index = if table == ONCE { "fencepost_once_expiry" } else { "PRIMARY" };
        let using = |index| format!("{table} FORCE INDEX ({index})");
        (using(index), format!("{table} FROM {}", using("PRIMARY")))
    } else {
        (table.to_owned(), format!("FROM {table}"))
    };
    let unless_locked = if dialect == Dialect::Sqlite { "" } else { "FOR UPDATE SKIP LOCKED" };
    let query = format!(
        "SELECT {} FROM {read} WHERE {condition} ORDER BY {order} LIMIT {limit} {unless_locked}",
        dialect.hex("name")
    );
    let found: Vec<_> = session.run(query).await?.values.iter().flat_map(hex::decode).collect();
    if found.is_empty() {
        return Ok(Step { found, removed: 0 });
    }
    let names: Vec<_> = found.iter().map(|name| dialect.bytes(name)).collect();
    // Outside a transaction the query's locks have ended, so the condition is checked again.
    let deletion = format!("DELETE {delete} WHERE name IN ({}) AND {condition}", names.join(", "));
    Ok(Step { found, removed: session.run(deletion).await?.changed })
}
