//! Writes on SQLite, where the first one locks the whole database.

use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::sql::fault::Fault;
use crate::transaction::failure::Failure;
use crate::transaction::session::{Session, query};

/// Whether `statements` returned a row.
pub(super) async fn run(
    session: &mut dyn Session,
    statements: Vec<String>,
    wait: Option<Duration>,
) -> Result<bool, Failure> {
    let usual = query(session, "PRAGMA busy_timeout").await?;
    let usual = usual.and_then(|millis| millis.parse().ok()).unwrap_or(0);
    let limit = wait.map_or(usual, |wait| wait.as_millis());
    let mut limited = Limited { session, usual: (limit != usual).then_some(usual) };
    if limit != usual {
        query(limited.session, setting(limit)).await?;
    }
    let started = Instant::now();
    let outcome = limited.session.run(statements).await;
    let has_waited = started.elapsed().as_millis() >= limit;
    if limit != usual {
        query(limited.session, setting(usual)).await?;
        limited.usual = None;
    }
    match outcome {
        Ok(rows) => Ok(!rows.is_empty()),
        // A transaction that has read is refused without a wait, as waiting could not help it.
        Err(failure) if failure.is_timeout() && !has_waited => {
            Err(failure.taken_as(Fault::Conflict))
        }
        Err(failure) => Err(failure),
    }
}

fn setting(millis: u128) -> String {
    format!("PRAGMA busy_timeout = {millis}")
}

/// Gives the connection its own `busy_timeout` back if the write is dropped.
struct Limited<'a> {
    session: &'a mut dyn Session,
    usual: Option<u128>,
}

impl Drop for Limited<'_> {
    fn drop(&mut self) {
        if let Some(usual) = self.usual {
            // One poll hands the statement to the connection's thread, which runs it in its turn.
            self.session.run(vec![setting(usual)]).now_or_never();
        }
    }
}
