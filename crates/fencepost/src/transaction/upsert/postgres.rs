//! Statements on PostgreSQL, where any that failed would abort the caller's transaction.

use std::sync::LazyLock;
use std::time::Duration;

use super::{GRACE, LONGEST_WAIT, Limits};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::transaction::failure::Failure;
use crate::transaction::schemas;
use crate::transaction::session::{PROBE, Session, owned};

/// Zero would mean no limit, and the limit also covers short internal waits, as for a file to grow.
const SHORTEST_WAIT: Duration = Duration::from_millis(20);

/// Runs the statement in a subtransaction, and reports its row count or its error.
///
/// The server does the recovery, so a caller who stops waiting cannot leave it half done. The
/// text is constant, or each call would be a new entry in `pg_stat_statements`.
static SUBTRANSACTION: LazyLock<String> = LazyLock::new(|| {
    format!(
        "DO $run$ DECLARE outcome text; BEGIN
    BEGIN
        {};
        EXECUTE current_setting('fencepost.statement');
        GET DIAGNOSTICS outcome = ROW_COUNT;
    EXCEPTION WHEN query_canceled OR others THEN
        outcome := SQLSTATE || ' ' || SQLERRM;
    END;
    PERFORM set_config('fencepost.outcome', outcome, true),
        set_config('lock_timeout', current_setting('fencepost.lock_timeout'), true),
        set_config('statement_timeout', current_setting('fencepost.statement_timeout'), true);
END $run$",
        schemas::check()
    )
});

/// Whether `statement` changed a row. Its failure leaves the transaction as it was.
pub(in crate::transaction) async fn run(
    session: &mut dyn Session,
    statement: &str,
    limits: Limits,
) -> Result<bool, Failure> {
    let mut statements = owned(PROBE);
    statements.push(format!(
        "SELECT set_config('fencepost.lock_timeout', current_setting('lock_timeout'), true), \
         set_config('fencepost.statement_timeout', current_setting('statement_timeout'), true), \
         set_config('fencepost.statement', $sql${statement}$sql$, true)"
    ));
    if let Some(idle) = limits.idle {
        let idle = idle.clamp(Duration::from_millis(1), LONGEST_WAIT);
        statements.push(setting("idle_in_transaction_session_timeout", idle));
    }
    if let Some(wait) = limits.wait {
        // `lock_timeout` starts afresh for each transaction that gets the row first.
        let whole = if wait.is_zero() { wait } else { wait + GRACE };
        statements.push(setting("lock_timeout", wait.max(SHORTEST_WAIT)));
        statements.push(setting("statement_timeout", whole));
    }
    statements.extend(owned(&[&SUBTRANSACTION, "SELECT current_setting('fencepost.outcome')"]));
    let outcome = session.run(statements).await.map_err(|failure| {
        // It struck outside the subtransaction, so the transaction is aborted.
        if failure.is_timeout() { failure.taken_as(Fault::Conflict) } else { failure }
    });
    let outcome = outcome?.pop().unwrap_or_default();
    match outcome.split_once(' ') {
        None => Ok(outcome == "1"),
        Some((code, message)) => Err(Failure::of_code(SqlDialect::Postgres, code, message)),
    }
}

/// Sets a time limit until the transaction ends. `SET LOCAL` would be an entry in
/// `pg_stat_statements` for each value.
pub(in crate::transaction) fn setting(name: &str, limit: Duration) -> String {
    format!("SELECT set_config('{name}', '{}', true)", limit.as_millis())
}
