//! The check that makes a database refuse a stale holder.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::session::{Session, SqlTransaction};
use super::upsert::{Limits, Upsert};
use super::{abandon, floor};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::telemetry;
use crate::lock::guard::Held;
use crate::lock::lock_all::MultiHeld;
use crate::lock::stamp::Stamp;
use crate::sql::transaction_tables::FENCES;

impl Held {
    /// Makes the database refuse this transaction if a later holder of the lock has been there.
    /// **Call it first in the transaction**, and commit before you release the lock.
    ///
    /// The database keeps the highest token of each name, and its row stays locked until the
    /// transaction ends. Fenced transactions therefore run one at a time and in the order of
    /// their tokens, however long a holder is paused. The lock can be on any store. See
    /// [`transaction`](crate::transaction) for an example.
    ///
    /// # Errors
    ///
    /// - [`Lost`](ErrorKind::Lost) if the guard knows itself lost, or a later holder has fenced.
    ///   The second [is fenced](Error::is_fenced), and ends the guard.
    /// - [`Invalid`](ErrorKind::Invalid) for a shared guard, whose token orders nothing.
    /// - [`Incompatible`](ErrorKind::Incompatible) if the name was last fenced with a token from
    ///   another kind of store. The message says how to move over.
    /// - [`RetryTransaction`](ErrorKind::RetryTransaction) and [`Busy`](ErrorKind::Busy) as for
    ///   [`transaction::lock`](crate::transaction::lock).
    ///
    /// After any error, roll back. After `Lost`, `Incompatible` and `RetryTransaction` you have no
    /// choice: nothing that the transaction wrote or goes on to write can commit, whatever
    /// savepoints it has. On PostgreSQL and SQLite its commit fails, and on MySQL its writes do.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is known of the check: fence again or roll back.
    pub fn fence<'t>(&self, tx: &'t mut impl SqlTransaction) -> Fence<'t> {
        Fence::new(tx, vec![Holder::Guard(self.clone())])
    }
}

impl MultiHeld {
    /// [Fences](Held::fence) with each of the locks, in the order in which they were taken, so
    /// that two such transactions never deadlock. It stops at the first error.
    pub fn fence<'t>(&self, tx: &'t mut impl SqlTransaction) -> Fence<'t> {
        Fence::new(tx, self.iter().map(|(_, held)| Holder::Guard(held.clone())).collect())
    }
}

impl Stamp {
    /// Like [`Held::fence`], in a process that has only the stamp. Nothing tells the holder of a
    /// refusal.
    pub fn fence<'t>(&self, tx: &'t mut impl SqlTransaction) -> Fence<'t> {
        Fence::new(tx, vec![Holder::Stamp(self.clone())])
    }
}

/// The future of [`Held::fence`]. Nothing is sent until it is first polled.
#[must_use = "nothing is fenced until this is awaited"]
pub struct Fence<'t> {
    request: Option<(&'t mut dyn Session, Vec<Holder>)>,
    idle_timeout: Option<Duration>,
    running: Option<BoxFuture<'t, Result<()>>>,
}

enum Holder {
    Guard(Held),
    Stamp(Stamp),
}

impl<'t> Fence<'t> {
    fn new(tx: &'t mut impl SqlTransaction, holders: Vec<Holder>) -> Self {
        Self { request: Some((tx.session(), holders)), idle_timeout: None, running: None }
    }

    /// Has the database roll this transaction back and close its connection if it sends nothing
    /// for this long. Without that, a holder that freezes after its fence blocks its successor
    /// until it wakes. Choose more than the longest pause between two of your statements.
    ///
    /// **Only PostgreSQL can limit one transaction**, and elsewhere this does nothing. Set
    /// `idle_transaction_timeout` on MariaDB, or `wait_timeout` on MySQL, for the whole session.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.idle_timeout = Some(limit);
        self
    }
}

impl Future for Fence<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some((session, holders)) = self.request.take() {
            let limits = Limits { wait: None, idle: self.idle_timeout };
            self.running = Some(Box::pin(async move {
                for holder in holders {
                    holder.fence(session, limits).await?;
                }
                Ok(())
            }));
        }
        self.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl fmt::Debug for Fence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence").field("idle_timeout", &self.idle_timeout).finish_non_exhaustive()
    }
}

impl Holder {
    async fn fence(self, session: &mut dyn Session, limits: Limits) -> Result<()> {
        let (stamp, guard) = match self {
            Self::Guard(held) => (held.stamp(), Some(held)),
            Self::Stamp(stamp) => (Ok(stamp), None),
        };
        let error = match stamp {
            Ok(stamp) => match offer(session, &stamp, limits).await {
                Ok(()) => return Ok(()),
                Err(error) => reported(error, &stamp),
            },
            Err(error) => error,
        };
        // The guard ends last, since `run` then drops this future at its next wait.
        let _ending = guard.filter(|_| error.is_fenced()).map(EndOnDrop);
        let may_retry = error.kind() == ErrorKind::RetryTransaction;
        let is_refusal =
            may_retry || matches!(error.kind(), ErrorKind::Lost | ErrorKind::Incompatible);
        if is_refusal && let Err(failure) = abandon::unfenced(session, may_retry).await {
            return Err(error.noting(format_args!("and roll back: {}", failure.message)));
        }
        Err(error)
    }
}

async fn offer(session: &mut dyn Session, stamp: &Stamp, limits: Limits) -> Result<()> {
    let (name, token, issuer) = (stamp.full_name(), stamp.token(), stamp.issuer());
    let dialect = session.dialect();
    let row = dialect.bytes(name.as_str());
    let upsert = Upsert::fence(dialect, &row, &format!("'{issuer}'"), &token.to_string());
    let subject = format!("the fence of lock {name}");
    let stale =
        |cause| Error::lost(name, format_args!("its token is {token}, and {cause}")).fenced();
    match upsert.apply(session, limits).await {
        Ok(true) => return Ok(()),
        Ok(false) => {}
        Err(failure) if failure.message.contains(floor::PREFIX) => {
            return Err(stale(floor::CAUSE.to_owned()));
        }
        Err(failure) => return Err(failure.about(&subject)),
    }
    let row = upsert.obstacle(session, &["token", "issuer"], &subject).await?;
    let (highest, other) = row.split_once(' ').unwrap_or_default();
    if other == issuer {
        return Err(stale(format!("the database has seen {highest}")));
    }
    let other = other.escape_debug();
    let message = format!(
        "{subject} has a token from {other}, which cannot be compared with one from {issuer}. \
         To move the locks to {issuer}, stop their users on {other} and run: \
         UPDATE {FENCES} SET issuer = '{issuer}', token = 0 WHERE issuer = '{other}'"
    );
    Err(Error::new(ErrorKind::Incompatible, message))
}

/// Counts and logs a refusal by the database.
fn reported(error: Error, stamp: &Stamp) -> Error {
    if matches!(error.kind(), ErrorKind::Lost | ErrorKind::Incompatible) {
        telemetry::fence_refused(if error.is_fenced() { "stale" } else { "other_store" });
        tracing::warn!(name = %stamp.full_name(), %error, "the database refused a fence");
    }
    error.about(stamp.name())
}

struct EndOnDrop(Held);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        // A view that is lost already may belong to a guard that lives on as a reader.
        if self.0.check().is_ok() {
            self.0.fence_refused();
        }
    }
}
