//! Writes on PostgreSQL, where any failed statement would abort the caller's transaction.

use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::GRACE;
use crate::transaction::dialect::Dialect;
use crate::transaction::schemas;
use crate::transaction::session::{Cause, Failure, Session};

/// Zero would mean no limit, and the limit also covers short internal waits, as for a file to grow.
const SHORTEST_WAIT: Duration = Duration::from_millis(20);

/// Runs the statement in a subtransaction, and reports its row count or its error.
///
/// The server does the recovery, so a caller who stops waiting cannot leave it half done. The
/// text is constant, or each call would be a new entry in `pg_stat_statements`.
static SHIELD: LazyLock<String> = LazyLock::new(|| {
    format!(
        "DO $shield$ DECLARE outcome text; BEGIN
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
END $shield$",
        schemas::check()
    )
});

/// Whether `statement` changed a row.
pub(super) fn write(
    session: &mut dyn Session,
    statement: String,
    wait: Option<Duration>,
) -> BoxFuture<'_, Result<bool, Failure>> {
    // `lock_timeout` starts afresh for each transaction that gets the row first.
    let limits = wait.map_or(String::new(), |wait| {
        let whole = if wait.is_zero() { wait } else { wait + GRACE };
        format!(
            "SELECT set_config('lock_timeout', '{}', true), \
             set_config('statement_timeout', '{}', true);",
            wait.max(SHORTEST_WAIT).as_millis(),
            whole.as_millis()
        )
    });
    let message = format!(
        "SELECT set_config('fencepost.lock_timeout', current_setting('lock_timeout'), true), \
         set_config('fencepost.statement_timeout', current_setting('statement_timeout'), true), \
         set_config('fencepost.statement', $sql${statement}$sql$, true); \
         {limits} {}; SELECT current_setting('fencepost.outcome')",
        *SHIELD
    );
    Box::pin(async move {
        let reply = session.run(message).await.map_err(|failure| match failure.cause {
            // It struck outside the subtransaction, so the transaction is aborted.
            Cause::Timeout => Failure { cause: Cause::Conflict, ..failure },
            _ => failure,
        })?;
        match reply.last().split_once(' ') {
            None => Ok(reply.last() == "1"),
            Some((code, text)) => Err(Failure::new(Dialect::Postgres.cause(code, text), text)),
        }
    })
}
