//! Removing rows that are no longer needed.

use std::time::Duration;

use super::failure::Failure;
use super::session::{READ_COMMITTED, Session, SqlPool, query};
use super::upsert::{Limits, postgres};
use super::{abandon, floor};
use crate::base::error::Result;
use crate::lock::stamp::Stamp;
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::sql::transaction_tables::{FENCES, FORMAT, ONCE, ROW_LOCKS};

/// How many rows one statement removes outside a caller's transaction.
const STEP: usize = 500;

/// Removes the rows of [row locks](super::lock) that nobody has taken for `idle`, and run-once
/// records that have expired, and returns how many. For fence rows, see [`prune_fences`].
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
        let mut connection = pool.connection().await?;
        let session = connection.session();
        let now = session.dialect().now_millis();
        let idle = i64::try_from(idle.as_millis()).unwrap_or(i64::MAX);
        // No index finds idle rows, as every lock would have to update it.
        let mut removed = scan(session, ROW_LOCKS, &format!("used_ms <= {now} - {idle}")).await?;
        loop {
            let step = Rows::expired(session.dialect(), "true", STEP).commit(session).await?;
            removed += step.removed;
            if step.found.len() < STEP || step.removed == 0 {
                return Ok(removed);
            }
        }
    };
    pruning.await.map_err(|failure: Failure| failure.about("pruning fencepost's tables"))
}

/// Removes the fence rows of all names that were last fenced with an older grant than `before`,
/// on its kind of store, and returns how many. Pass a stamp of any name, from a week ago or so.
///
/// A stale holder would get past a row that is simply deleted. So the database is first made to
/// **refuse every older token of that kind of store, for any name and from any client**. A holder
/// that has had its lock since before the stamp gets [`Lost`](crate::ErrorKind::Lost) at its next
/// fence. Do not use this if two ZooKeeper ensembles fence in one database: they count apart.
///
/// # Errors
///
/// [`Refused`](crate::ErrorKind::Refused) unless the role may alter the table on PostgreSQL, or
/// create triggers on MySQL. [`Busy`](crate::ErrorKind::Busy) if a fenced transaction stays open
/// for 5 seconds. New fences wait meanwhile.
///
/// # Cancel safety
///
/// As for [`prune`]. No row goes before the older tokens are refused.
pub async fn prune_fences(pool: &impl SqlPool, before: &Stamp) -> Result<u64> {
    let pruning = async {
        let mut connection = pool.connection().await?;
        let session = connection.session();
        // A row refuses only tokens below its own, so one that is at the floor can go too. And on
        // MySQL a fence first offers its token less one.
        let (issuer, floor) = (before.issuer(), i64::from(before.token()) - 1);
        floor::raise(session, issuer, floor).await?;
        scan(session, FENCES, &format!("issuer = '{issuer}' AND token <= {floor}")).await
    };
    pruning.await.map_err(|failure| failure.about("pruning the fence table"))
}

/// Removes up to `limit` expired run-once records but the one named `own`, in the caller's
/// transaction. It fails only if that transaction has ended.
pub(super) async fn sweep(
    session: &mut dyn Session,
    own: &str,
    limit: usize,
) -> Result<(), Failure> {
    let dialect = session.dialect();
    // A row without a body may be the claim of work that is still running in this transaction,
    // which `SKIP LOCKED` would not skip.
    let rows = Rows::expired(dialect, &format!("body IS NOT NULL AND name <> {own}"), limit);
    let outcome = match dialect {
        SqlDialect::Postgres => {
            // At SERIALIZABLE the mere read could fail this commit or another, much later.
            let statement = format!(
                "DELETE FROM {ONCE} WHERE current_setting('transaction_isolation') <> 'serializable' \
                 AND name = ANY (ARRAY({}))",
                rows.query(dialect, "name")
            );
            postgres::run(session, &statement, Limits::default()).await.map(drop)
        }
        SqlDialect::MySql => {
            // MariaDB would end the transaction over a row that has changed since its snapshot.
            let unchecked = "/*M! SET STATEMENT innodb_snapshot_isolation = OFF FOR */";
            match rows.remove(session, unchecked, &[]).await {
                Err(failure) if failure.fault == Fault::UnknownSetting => {
                    rows.remove(session, "", &[]).await.map(drop)
                }
                outcome => outcome.map(drop),
            }
        }
        SqlDialect::Sqlite => rows.remove(session, "", &[]).await.map(drop),
    };
    let Err(failure) = outcome else { return Ok(()) };
    tracing::debug!(error = failure.message, "expired run-once records were left for later");
    // Only a savepoint that can be set shows that the transaction has outlived the failure.
    let probed = match session.begin_savepoint().await {
        Ok(depth) => session.undo_savepoint(depth).await,
        Err(ended) => Err(ended),
    };
    match probed {
        Ok(()) => Ok(()),
        Err(_) if failure.fault == Fault::Unavailable => Err(failure),
        Err(_) => Err(abandon::ended(session, failure.taken_as(Fault::Conflict)).await),
    }
}

/// Removes all rows that meet `condition`, in the order of their names.
async fn scan(session: &mut dyn Session, table: &str, condition: &str) -> Result<u64, Failure> {
    let (mut removed, mut after) = (0, Vec::new());
    loop {
        let condition = format!("{condition} AND name > {}", session.dialect().bytes(&after));
        let rows = Rows { table, condition, order: "name", limit: STEP };
        let mut step = rows.commit(session).await?;
        removed += step.removed;
        let Some(last) = step.found.pop() else { return Ok(removed) };
        after = last;
    }
}

/// The first rows of a table that meet a condition and are not locked.
struct Rows<'a> {
    table: &'a str,
    condition: String,
    order: &'static str,
    limit: usize,
}

struct Step {
    found: Vec<Vec<u8>>,
    removed: u64,
}

impl Rows<'_> {
    fn expired(dialect: SqlDialect, condition: &str, limit: usize) -> Self {
        let condition = format!("expires_ms <= {} AND {condition}", dialect.now_millis());
        Self { table: ONCE, condition, order: "expires_ms", limit }
    }

    fn query(&self, dialect: SqlDialect, column: &str) -> String {
        let Self { table, condition, order, limit } = self;
        // MySQL locks every row that it scans, and would rather scan a small table than use an index.
        let index = match dialect {
            SqlDialect::MySql if *table == ONCE => "FORCE INDEX (fencepost_once_expiry)",
            SqlDialect::MySql => "FORCE INDEX (PRIMARY)",
            _ => "",
        };
        let locking = if dialect == SqlDialect::Sqlite { "" } else { "FOR UPDATE SKIP LOCKED" };
        format!(
            "SELECT {column} FROM {table} {index} WHERE format = {FORMAT} AND {condition} \
             ORDER BY {order} LIMIT {limit} {locking}"
        )
    }

    /// Removes them on a connection of the pool.
    async fn commit(&self, session: &mut dyn Session) -> Result<Step, Failure> {
        let dialect = session.dialect();
        // At a higher default level, two that prune at once would fail each other.
        let level = (dialect == SqlDialect::Postgres).then(|| READ_COMMITTED.to_owned());
        let step = self.remove(session, "", level.as_slice()).await?;
        if dialect == SqlDialect::MySql {
            // With `autocommit` off, a transaction has begun that nothing else would end.
            query(session, "COMMIT").await?;
        }
        Ok(step)
    }

    /// `prefix` starts each statement, and `first` is run before it.
    async fn remove(
        &self,
        session: &mut dyn Session,
        prefix: &str,
        first: &[String],
    ) -> Result<Step, Failure> {
        let (Self { table, condition, .. }, dialect) = (self, session.dialect());
        let query = format!("{prefix} {}", self.query(dialect, &dialect.hex("name")));
        let found = session.run([first, &[query]].concat()).await?;
        let found: Vec<_> = found.iter().flat_map(hex::decode).collect();
        if found.is_empty() {
            return Ok(Step { found, removed: 0 });
        }
        let names: Vec<_> = found.iter().map(|name| dialect.bytes(name)).collect();
        // Outside a transaction the query's locks have ended, so the condition is checked again.
        let those = format!("name IN ({}) AND format = {FORMAT} AND {condition}", names.join(", "));
        let deletion = match dialect {
            SqlDialect::MySql => vec![
                format!("{prefix} DELETE {table} FROM {table} FORCE INDEX (PRIMARY) WHERE {those}"),
                "SELECT ROW_COUNT()".to_owned(),
            ],
            _ => vec![format!("DELETE FROM {table} WHERE {those} RETURNING 1")],
        };
        let counts = session.run([first, &deletion].concat()).await?;
        Ok(Step { found, removed: counts.iter().flat_map(|count| count.parse::<u64>()).sum() })
    }
}
