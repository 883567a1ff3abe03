//! The row lock.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::session::{Session, SqlTransaction};
use super::upsert::{Limits, Upsert};
use crate::base::error::Result;
use crate::base::name::{Name, Namespace};
use crate::base::wait::unless_busy;

/// Locks `name` until the transaction commits or rolls back, so it cannot be released too early.
///
/// **Take it before you read anything.** What you read earlier, another holder may have changed.
///
/// A name is as for [`Client::mutex`](crate::Client::mutex), but the two locks have nothing to do
/// with each other. This one has no lease, token or order, and one transaction may take it twice.
/// On SQLite it locks the whole database, as any write does.
///
/// # Errors
///
/// [`Busy`](crate::ErrorKind::Busy) once the [timeout](Lock::timeout) has passed, or without one
/// the connection's own limit. [`RetryTransaction`](crate::ErrorKind::RetryTransaction) after a
/// deadlock, or if the transaction's snapshot is older than the last holder's commit.
///
/// # Cancel safety
///
/// The database goes on waiting when the future is dropped, and the transaction's next statement
/// waits behind it. The lock may then be held. Use a timeout to give up cleanly.
pub fn lock(tx: &mut impl SqlTransaction, name: impl AsRef<str>) -> Lock<'_> {
    let name = Namespace::default().name(name.as_ref());
    Lock { request: Some((tx.session(), name)), timeout: None, running: None }
}

/// Takes the [`lock`] unless another transaction has it, and says whether it did.
///
/// Oracle's MySQL cannot refuse at once, and takes a second to say no.
///
/// # Cancel safety
///
/// If the future is dropped, the transaction may or may not have the lock.
pub async fn try_lock(tx: &mut impl SqlTransaction, name: impl AsRef<str>) -> Result<bool> {
    let attempt = lock(tx, name).timeout(Duration::ZERO);
    Ok(unless_busy(attempt.await)?.is_some())
}

/// The future of [`lock`]. Nothing is sent until it is first polled.
#[must_use = "nothing is locked until this is awaited"]
pub struct Lock<'t> {
    request: Option<(&'t mut dyn Session, Result<Name>)>,
    timeout: Option<Duration>,
    running: Option<BoxFuture<'t, Result<()>>>,
}

impl Lock<'_> {
    /// Gives up with [`Busy`](crate::ErrorKind::Busy) after this long, and leaves the transaction
    /// usable. Zero means one attempt.
    ///
    /// The database keeps the time, to within 250 ms. Oracle's MySQL rounds up to whole seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

impl Future for Lock<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some((session, name)) = self.request.take() {
            self.running = Some(Box::pin(take(session, name?, self.timeout)));
        }
        self.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl fmt::Debug for Lock<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

async fn take(session: &mut dyn Session, name: Name, timeout: Option<Duration>) -> Result<()> {
    let dialect = session.dialect();
    let upsert = Upsert::row_lock(dialect, dialect.bytes(name.as_str()));
    let subject = format!("row lock {name}");
    match upsert.apply(session, Limits::waiting(timeout)).await {
        Ok(true) => Ok(()),
        // Only a foreign format keeps the row from being written, and this reports it.
        Ok(false) => upsert.obstacle(session, &["used_ms"], &subject).await.map(drop),
        Err(failure) => Err(failure.about(&subject)),
    }
    .map_err(|error| error.about(name.as_str()))
}
