//! Making sure that none of a transaction's writes commit, whatever its caller does next.

use super::dialect::Dialect;
use super::session::{Cause, Failure, Session};

/// The savepoint by which a transaction on MySQL remembers that its fence was refused.
const REFUSED: &str = "fencepost_refused";

/// COMMIT reports success for an aborted transaction, so this one is replaced by one whose COMMIT
/// fails: that is when a held cursor is read.
const POSTGRES: &str = "ROLLBACK; BEGIN; DECLARE fencepost_refused CURSOR WITH HOLD FOR \
    SELECT concat('fencepost: this transaction failed its fence and cannot commit')::integer";

/// Nothing makes a COMMIT fail there, so the writes do. Once the server has rolled a transaction
/// back, each of them would otherwise commit by itself.
pub(super) const MYSQL: &str = "ROLLBACK; START TRANSACTION READ ONLY";

/// Only a transaction that has written calls the commit hook. This write waits for nobody.
const SQLITE: &str = "CREATE TEMP TABLE IF NOT EXISTS fencepost_refused (nothing_yet)";

/// After a fence that did not pass. No savepoint takes the caller back to before this.
pub(super) async fn unfenced(session: &mut dyn Session, may_retry: bool) -> Result<(), Failure> {
    let message = match session.dialect() {
        Dialect::Sqlite => return sqlite(session).await,
        Dialect::MySql if may_retry => MYSQL.to_owned(),
        // The driver's savepoints are not set again: their loss is all that tells outer callers.
        Dialect::MySql => format!("{MYSQL}; SAVEPOINT {REFUSED}"),
        Dialect::Postgres => (1..session.depth()).fold(POSTGRES.to_owned(), |message, depth| {
            format!("{message}; SAVEPOINT _sqlx_savepoint_{depth}")
        }),
    };
    // The first error may be that of an earlier statement, whose future was dropped.
    if session.run(message.clone()).await.is_err() {
        session.run(message).await?;
    }
    Ok(())
}

/// After `failure` has shown that the transaction is gone. Gives the best account of why.
pub(super) async fn ended(session: &mut dyn Session, failure: Failure) -> Failure {
    let outcome = match session.dialect() {
        Dialect::Postgres => Ok(()),
        Dialect::Sqlite => sqlite(session).await,
        Dialect::MySql => match session.run(format!("ROLLBACK TO SAVEPOINT {REFUSED}")).await {
            Ok(_) => Err(Failure::new(Cause::Unfenced, "the transaction is rolled back")),
            Err(_) => session.run(MYSQL.into()).await.map(drop),
        },
    };
    outcome.err().unwrap_or(failure)
}

async fn sqlite(session: &mut dyn Session) -> Result<(), Failure> {
    if session.depth() == 0 {
        session.push().await?;
    }
    session.run(SQLITE.into()).await?;
    session.veto_commit().await
}
