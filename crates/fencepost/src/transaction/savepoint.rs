//! A savepoint that is sound wherever its future is dropped.

use super::abandon;
use super::dialect::Dialect;
use super::drivers::sqlx_09::SqlTransaction;
use super::session::{Cause, Failure};

/// Dropping it undoes all that was done since it began, and nothing from before.
pub(super) struct Savepoint<'t, T: SqlTransaction> {
    pub tx: &'t mut T,
    /// The driver's depth inside it. `None` once it has ended.
    depth: Option<usize>,
    /// As the driver names it.
    name: String,
}

impl<'t, T: SqlTransaction> Savepoint<'t, T> {
    pub(super) async fn begin(tx: &'t mut T) -> Result<Self, Failure> {
        tx.session().push().await?;
        let depth = tx.session().depth();
        let name = format!("_sqlx_savepoint_{}", depth.saturating_sub(1));
        let this = Self { tx, depth: Some(depth), name };
        // On SQLite the driver begins a new transaction if the caller's has been rolled back.
        if depth < 2 {
            return Err(Failure::new(Cause::Conflict, "the database has ended the transaction"));
        }
        Ok(this)
    }

    /// Runs `last`, and makes it and all before it part of the caller's transaction.
    pub(super) async fn keep(mut self, last: String) -> Result<(), Failure> {
        let (session, name) = (self.tx.session(), &self.name);
        if session.dialect() == Dialect::Sqlite {
            session.run(last).await?;
            // If its release is dropped, the driver ignores the next rollback. That must be ours,
            // whatever the depth is by then, and not the caller's.
            self.depth = Some(0);
            session.pop().await?;
            self.depth = None;
            return Ok(());
        }
        // A plain release could be under way when this is dropped, and the rollback that follows
        // would then fail. Moving the savepoint past the work leaves one to roll back to.
        let moved =
            session.run(format!("{last}; RELEASE SAVEPOINT {name}; SAVEPOINT {name}")).await;
        let ended = self.undo().await;
        ended.and(moved.map(drop))
    }

    /// Rolls back to the savepoint, and lets go of it.
    pub(super) async fn undo(mut self) -> Result<(), Failure> {
        self.unwind();
        let session = self.tx.session();
        match session.run(format!("RELEASE SAVEPOINT {}", self.name)).await {
            Err(failure) if failure.cause == Cause::Conflict => {
                Err(abandon::ended(session, failure).await)
            }
            outcome => outcome.map(drop),
        }
    }

    fn unwind(&mut self) {
        let session = self.tx.session();
        // A lesser depth means that something inside has unwound it already.
        if self.depth.take().is_some_and(|depth| session.depth() >= depth) {
            session.unwind();
        }
    }
}

impl<T: SqlTransaction> Drop for Savepoint<'_, T> {
    fn drop(&mut self) {
        self.unwind();
    }
}
