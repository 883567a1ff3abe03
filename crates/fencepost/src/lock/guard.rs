//! Proof that a lock is held.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::ticket::Kind;
use crate::base::token::Token;
use crate::driver::{Ending, Runtime, TicketWatch};
use crate::lock::held_ticket::TicketRef;
use crate::lock::owner::Reentry;

/// A lock that is held, and renewed in the background until this is released or dropped.
///
/// Dropping it never blocks or panics, on any thread: the client's task sends the release. It
/// dereferences to [`Held`], which has the token and the checks.
///
/// **Commit your transaction before you release.** Otherwise the next holder reads the old rows.
/// [`Acquire::run`](crate::Acquire::run) gets this order right by itself.
///
/// The type parameter is never written. It makes Clippy reject `let _ = mutex.lock().await?`,
/// which would release the lock at once.
#[must_use = "the lock is released as soon as its guard is dropped"]
pub struct Guard<Lint = LockLint> {
    pub(super) held: Held,
    pub(super) ticket: TicketRef,
    reentry: Option<Arc<Reentry>>,
    lint: PhantomData<fn() -> Lint>,
}

/// Clippy rejects `let _ =` of any type that mentions this one, so every guard's type does.
pub(crate) type LockLint = parking_lot::MutexGuard<'static, ()>;

/// A view of a [`Guard`] that can be cloned and sent anywhere, but cannot release the lock.
///
/// It does not keep the lock either: once the lock is released, the view counts as lost.
#[derive(Clone)]
pub struct Held {
    watch: Arc<TicketWatch>,
    token: Token,
    exclusive: bool,
}

impl Guard {
    pub(super) fn new(ticket: TicketRef, token: Token, reentry: Option<Arc<Reentry>>) -> Self {
        let exclusive = ticket.kind().is_some_and(Kind::is_exclusive);
        Self {
            held: Held { watch: ticket.watch().clone(), token, exclusive },
            ticket,
            reentry,
            lint: PhantomData,
        }
    }

    /// A view of this guard to hand to other tasks.
    pub fn held(&self) -> Held {
        self.held.clone()
    }

    /// Releases the lock, and waits until the store confirms it.
    ///
    /// # Errors
    ///
    /// [`Lost`](crate::ErrorKind::Lost) if the lock was lost before, so that the work under it
    /// may have overlapped another holder's. [`Unreachable`](crate::ErrorKind::Unreachable) if it
    /// was held throughout but the store did not confirm within 5 seconds; the release then goes
    /// on in the background.
    ///
    /// A release that had to be sent twice cannot tell a lock that was broken since its last
    /// renewal from its own first attempt, and succeeds.
    ///
    /// # Cancel safety
    ///
    /// The lock is released wherever this future is dropped.
    pub async fn release(mut self) -> Result<()> {
        self.check()?;
        match self.ticket.give_up() {
            Some(receipt) => receipt.wait().await.map_err(|error| error.about(self.held.name())),
            None => Ok(()),
        }
    }

    /// Turns a write guard into a read guard, with no gap in which a writer could get in.
    /// Readers that are next in line are admitted. The token stays the same.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) unless the guard came from
    /// [`RwLock::write`](crate::RwLock::write) or `try_write`. Otherwise as
    /// [`release`](Self::release). After any error the lock is released.
    ///
    /// # Cancel safety
    ///
    /// Dropping this future releases the lock.
    pub async fn downgrade(mut self) -> Result<Self> {
        self.check()?;
        let writes = self.ticket.kind() == Some(Kind::Write);
        let Some(read) = self.ticket.held().share(Kind::Read, 1).ok().filter(|_| writes) else {
            return Err(Error::invalid("only the guard of RwLock::write can be downgraded"));
        };
        let reader = Self::new(read, self.token, self.reentry.take());
        let outcome = self.release().await;
        reader.check().and(outcome).map(|()| reader)
    }

    /// Runs `work` until it finishes or the lock is lost, and then releases the lock, as
    /// [`Acquire::run`](crate::Acquire::run) does.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then releases the lock.
    pub async fn run<T, E, Fut>(self, work: impl FnOnce(Held) -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let outcome = until_lost(|| self.check(), self.lost(), work(self.held())).await?;
        warn_unless_released(self.release().await);
        outcome
    }

    /// Like [`Acquire::run_blocking`](crate::Acquire::run_blocking): the thread owns this guard.
    ///
    /// # Cancel safety
    ///
    /// Once `work` has started, dropping the future stops nothing and frees nothing.
    pub async fn run_blocking<T, E>(
        self,
        work: impl FnOnce(Held) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let thread = on_a_thread(move || self.check().map(|()| (work(self.held()), self)));
        let (outcome, guard) = thread.await??;
        warn_unless_released(guard.release().await);
        outcome
    }
}

/// For work that is done. Reporting this failure instead would invite doing it again.
pub(crate) fn warn_unless_released(released: Result<()>) {
    if let Err(error) = released {
        tracing::warn!(%error, "the work finished, but its lock was not released cleanly");
    }
}

/// Runs `work` in the blocking pool of the caller's runtime, and passes its panic on.
pub(crate) async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let runtime = tokio::runtime::Handle::try_current().map_err(|_| {
        Error::invalid("run_blocking needs a Tokio runtime; see fencepost::blocking")
    })?;
    runtime.spawn_blocking(work).await.map_err(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Error::closed(),
    })
}

/// Drives `work`, but never polls it once `check` fails. `lost` only wakes the task for that.
///
/// A process that resumes after a pause may be woken by the work's I/O before any timer.
pub(crate) async fn until_lost<T>(
    check: impl Fn() -> Result<()>,
    lost: impl Future<Output = Error>,
    work: impl Future<Output = T>,
) -> Result<T> {
    let (mut lost, mut work) = (pin!(lost), pin!(work));
    std::future::poll_fn(move |context| {
        check()?;
        match work.as_mut().poll(context) {
            Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
            Poll::Pending => lost.as_mut().poll(context).map(Err),
        }
    })
    .await
}

impl Held {
    /// The fencing token of this grant. Only those of exclusive grants order their holders.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Fails with [`Lost`](crate::ErrorKind::Lost) once the lock can no longer be counted on. It
    /// reads the clock and does not ask the store.
    ///
    /// A process can be paused right after a check, so only fencing protects a write.
    pub fn check(&self) -> Result<()> {
        self.watch.remaining(self.exclusive).map(drop).map_err(|ending| self.watch.error(ending))
    }

    /// How long the guard stays valid if no further renewal gets through. Zero once it is lost.
    pub fn remaining(&self) -> Duration {
        self.watch.remaining(self.exclusive).unwrap_or_default()
    }

    /// Waits until the lock is lost, and returns the reason. Use it in `select!`.
    ///
    /// # Cancel safety
    ///
    /// It only watches, so it can be dropped and called again freely.
    pub async fn lost(&self) -> Error {
        self.watch.error(self.watch.ended(self.exclusive).await)
    }

    /// Why the lock ended, unless it was released or still holds.
    pub(super) fn loss(&self) -> Option<Error> {
        let ending = self.watch.remaining(false).err()?;
        (!matches!(ending, Ending::Released)).then(|| self.watch.error(ending))
    }

    /// Ends the guard, because a database has refused its token.
    pub(crate) fn fence_refused(&self) {
        self.watch.end(Ending::Fenced);
    }

    /// The kind of store that issued the token, as a fence row records it: `redis`, `zookeeper`,
    /// `postgres`, `mysql`, `local` or `memory`.
    pub fn issuer(&self) -> &'static str {
        self.watch.store_kind()
    }

    /// The name as a fence row records it, namespace included. With the [`issuer`](Self::issuer)
    /// and the [`token`](Self::token), it lets another program fence.
    pub fn fence_name(&self) -> &str {
        self.watch.name().as_str()
    }

    /// The name as the caller gave it.
    pub(crate) fn name(&self) -> &str {
        self.watch.given_name()
    }

    pub(crate) fn runtime(&self) -> Runtime {
        Runtime::shared(self.watch.runtime().clone())
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        self.exclusive
    }

    /// The name as stored, namespace included.
    pub(crate) fn full_name(&self) -> &Name {
        self.watch.name()
    }
}

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.held
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.held).finish()
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held")
            .field("name", self.full_name())
            .field("token", &self.token)
            .field("remaining", &self.remaining())
            .finish()
    }
}
