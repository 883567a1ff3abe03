//! The futures that the faces return, which are builders until they are first polled.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;

use crate::base::error::{Error, Result};
use crate::base::lazy::Lazy;
use crate::base::wait::{Wait, unless_busy};
use crate::lock::acquisition::Acquisition;
use crate::lock::guard::{Guard, Held};
use crate::lock::owner::Owner;

/// Waits in line for a lock. Set its options, then await it or call [`run`](Self::run).
///
/// Nothing is sent until it is first polled. Without a [`timeout`](Self::timeout) it waits
/// through outages of the store, but loses its place in line if one outlasts the lease.
///
/// # Cancel safety
///
/// Dropping it gives up its place in line, and the lock if that was just granted.
#[derive(Debug)]
#[must_use = "nothing is locked until this is awaited"]
pub struct Acquire(Lazy<Acquisition, Result<Guard>>);

/// Takes a lock only if that needs no waiting, and otherwise gives `None`. It never overtakes a
/// waiter, and fails with [`Unreachable`](crate::ErrorKind::Unreachable) within 5 seconds if the
/// store is down.
///
/// Prefer [`run`](Self::run) to awaiting it. No lint looks inside an `Option`, so the statement
/// `mutex.try_lock().await?;` compiles without a warning, and holds nothing.
///
/// # Cancel safety
///
/// Dropping it releases the lock if that was just granted.
#[derive(Debug)]
#[must_use = "nothing is locked until this is awaited"]
pub struct TryAcquire(Lazy<Acquisition, Result<Option<Guard>>>);

impl Acquisition {
    pub(super) fn waiting(self) -> Acquire {
        Acquire(Lazy::new(self))
    }

    pub(super) fn trying(self) -> TryAcquire {
        TryAcquire(Lazy::new(self))
    }
}

impl AsMut<Self> for Acquisition {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

/// The options of every acquire, for a builder whose `.0` is a [`Lazy`] that has an [`Acquisition`].
macro_rules! option_setters {
    () => {
        /// Says what the lock is for, to whoever looks at its status or finds it busy. At most
        /// 1024 bytes.
        pub fn label(mut self, label: impl Into<String>) -> Self {
            self.0.set(|it| it.as_mut().set(|request| request.label = Some(label.into().into())));
            self
        }

        /// Holds the lock no longer than this from its grant, even if the guard lives on. The
        /// guard is then lost, and the lock released.
        ///
        /// A limit below the client's lease also becomes this lock's lease, though not below
        /// 500 ms, so that the store frees it in time even if this process dies.
        pub fn expire_after(mut self, limit: Duration) -> Self {
            self.0.set(|it| it.as_mut().set(|request| request.expire_after = Some(limit)));
            self
        }

        /// Takes the lock for an [`Owner`], whose locks nest instead of waiting for each other.
        pub fn owner(mut self, owner: &Owner) -> Self {
            self.0.set(|it| it.as_mut().owner = Some(owner.clone()));
            self
        }
    };
}
pub(crate) use option_setters;

impl Acquire {
    /// Gives up after this long: with [`Busy`](crate::ErrorKind::Busy), which names the
    /// [holders](Error::holders), or with [`Unreachable`](crate::ErrorKind::Unreachable) if the
    /// store was down.
    ///
    /// It ends on time, or up to 250 ms late if an answer from the store is still outstanding.
    /// Zero means one attempt, as in the `try_` forms.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.set(|it| it.timeout = Some(timeout));
        self
    }

    /// Sheds load: fails at once with [`Busy`](crate::ErrorKind::Busy), and sends nothing, if this
    /// many of the client's calls already wait for the name. Zero means one attempt.
    pub fn max_waiters(mut self, most: usize) -> Self {
        self.0.set(|it| it.set(|request| request.max_waiters = most));
        self
    }

    option_setters!();

    /// Fails as awaiting it would if the name or an option is bad, but sends nothing.
    pub fn validate(&self) -> Result<()> {
        self.0.settings().map_or(Ok(()), |it| it.request.as_ref().map_err(Error::clone)?.check())
    }

    /// Takes the lock, runs `work`, and releases the lock afterwards.
    ///
    /// If the lock is lost meanwhile, `work` is dropped where it waits, and the error is
    /// [`Lost`](crate::ErrorKind::Lost). Work that has finished has its result returned even if
    /// the release then fails, since a retry would do it twice.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// let client = fencepost::Client::connect("memory:").await?;
    /// let receipt = client.mutex("stock/42").lock().run(async |held| {
    ///     // Begin the transaction, do the work and commit, all in here.
    ///     Ok::<_, fencepost::Error>(format!("sold under token {}", held.token()))
    /// }).await?;
    /// # assert!(receipt.starts_with("sold"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then releases the lock. That does not stop a
    /// thread or task that `work` has spawned, so give blocking work to
    /// [`run_blocking`](Self::run_blocking), and move a [`Guard`] into a task that needs the lock.
    pub async fn run<F, Fut, T, E>(self, work: F) -> Result<T, E>
    where
        F: FnOnce(Held) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let guard = self.await?;
        guard.run(work).await
    }

    /// Like [`run`](Self::run), for work that blocks or computes. It runs on a thread of Tokio's
    /// blocking pool, which keeps the lock until it ends.
    ///
    /// A thread cannot be stopped from outside, so it goes on if the lock is lost. Call
    /// [`check`](Held::check) between its steps.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// let client = fencepost::Client::connect("memory:").await?;
    /// client.semaphore("exports", 2).acquire().run_blocking(|held| {
    ///     for _page in 0..100 {
    ///         held.check()?;
    ///         // Render the page here.
    ///     }
    ///     Ok(())
    /// }).await
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Once `work` has started, dropping the future stops nothing and frees nothing.
    pub async fn run_blocking<F, T, E>(self, work: F) -> Result<T, E>
    where
        F: FnOnce(Held) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let guard = self.await?;
        guard.run_blocking(work).await
    }
}

impl TryAcquire {
    option_setters!();

    /// Like [`Acquire::run`], but gives `None` without running `work` if the lock is busy.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then releases the lock.
    pub async fn run<F, Fut, T, E>(self, work: F) -> Result<Option<T>, E>
    where
        F: FnOnce(Held) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let Some(guard) = self.await? else { return Ok(None) };
        guard.run(work).await.map(Some)
    }

    /// Like [`Acquire::run_blocking`], but gives `None` without running `work` if the lock is busy.
    ///
    /// # Cancel safety
    ///
    /// Once `work` has started, dropping the future stops nothing and frees nothing.
    pub async fn run_blocking<F, T, E>(self, work: F) -> Result<Option<T>, E>
    where
        F: FnOnce(Held) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let Some(guard) = self.await? else { return Ok(None) };
        guard.run_blocking(work).await.map(Some)
    }
}

impl Future for Acquire {
    type Output = Result<Guard>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context, |acquisition| {
            let wait = Wait::of(acquisition.timeout);
            acquisition.acquire(wait)
        })
    }
}

impl Future for TryAcquire {
    type Output = Result<Option<Guard>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context, |acquisition| {
            acquisition.acquire(Wait::Never { explain: false }).map(unless_busy)
        })
    }
}
