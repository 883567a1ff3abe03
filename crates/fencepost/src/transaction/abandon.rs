//! Making sure that none of a transaction's writes commit, whatever its caller does next.

use super::failure::Failure;
use super::session::{Session, owned, query};
use crate::base::error::ErrorKind;
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;

/// The savepoint by which a transaction on MySQL remembers that its fence was refused.
const REFUSED: &str = "fencepost_refused";

/// COMMIT reports success for an aborted transaction, so this one is replaced by one whose COMMIT
/// fails: that is when a held cursor is read.
const POSTGRES: &[&str] = &[
    "ROLLBACK",
    "BEGIN",
    "DECLARE fencepost_refused CURSOR WITH HOLD FOR \
     SELECT concat('fencepost: this transaction failed its fence and cannot commit')::integer",
];

/// Nothing makes a COMMIT fail there, so the writes do. Once the server has rolled a transaction
/// back, each of them would otherwise commit by itself.
pub(super) const MYSQL: &[&str] = &["ROLLBACK", "START TRANSACTION READ ONLY"];

/// After a fence that did not pass. No savepoint takes the caller back to before this.
pub(super) async fn unfenced(session: &mut dyn Session, may_retry: bool) -> Result<(), Failure> {
    session.forbid_commit().await?;
    let statements = match session.dialect() {
        SqlDialect::Sqlite => return Ok(()),
        SqlDialect::MySql if may_retry => owned(MYSQL),
        // The driver's savepoints are not set again: their loss is all that tells outer callers.
        SqlDialect::MySql => [owned(MYSQL), vec![format!("SAVEPOINT {REFUSED}")]].concat(),
        SqlDialect::Postgres => [owned(POSTGRES), session.open_savepoints()].concat(),
    };
    // The first error may be that of an earlier statement, whose future was dropped.
    if session.run(statements.clone()).await.is_err() {
        session.run(statements).await?;
    }
    Ok(())
}

/// After `failure` has shown that the transaction is gone. Gives the best account of why.
pub(super) async fn ended(session: &mut dyn Session, failure: Failure) -> Failure {
    let outcome = match session.dialect() {
        SqlDialect::Postgres => Ok(()),
        SqlDialect::Sqlite => session.forbid_commit().await,
        SqlDialect::MySql => match query(session, format!("ROLLBACK TO {REFUSED}")).await {
            Ok(_) => Err(Failure::new(Fault::Other, "the transaction is rolled back")
                .meaning(ErrorKind::Lost, "a fence in this transaction was refused")),
            Err(_) => session.run(owned(MYSQL)).await.map(drop),
        },
    };
    outcome.err().unwrap_or(failure)
}
