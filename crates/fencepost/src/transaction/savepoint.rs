//! A savepoint that is sound wherever its future is dropped.

use super::abandon;
use super::failure::Failure;
use super::session::SqlTransaction;
use crate::sql::fault::Fault;

/// If it is dropped, nothing that was done since it began can commit.
pub(super) struct Savepoint<'t, T: SqlTransaction> {
    pub tx: &'t mut T,
    /// Its depth, until it has ended.
    open: Option<usize>,
}

impl<'t, T: SqlTransaction> Savepoint<'t, T> {
    pub(super) async fn begin(tx: &'t mut T) -> Result<Self, Failure> {
        let open = Some(tx.session().begin_savepoint().await?);
        Ok(Self { tx, open })
    }

    /// Runs `last`, and makes it and all before it part of the caller's transaction.
    pub(super) async fn keep(&mut self, last: String) -> Result<(), Failure> {
        let kept = self.tx.session().keep_savepoint(&mut self.open, last).await;
        self.drop_if_open();
        self.checked(kept).await
    }

    /// Rolls back to the savepoint, and lets go of it.
    pub(super) async fn undo(&mut self) -> Result<(), Failure> {
        let Some(depth) = self.open.take() else { return Ok(()) };
        let undone = self.tx.session().undo_savepoint(depth).await;
        self.checked(undone).await
    }

    /// A savepoint that is missing shows that the whole transaction has ended.
    async fn checked(&mut self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        match outcome {
            Err(failure) if failure.fault == Fault::Conflict => {
                Err(abandon::ended(self.tx.session(), failure).await)
            }
            outcome => outcome,
        }
    }

    fn drop_if_open(&mut self) {
        if let Some(depth) = self.open.take() {
            self.tx.session().drop_savepoint(depth);
        }
    }
}

impl<T: SqlTransaction> Drop for Savepoint<'_, T> {
    fn drop(&mut self) {
        self.drop_if_open();
    }
}
