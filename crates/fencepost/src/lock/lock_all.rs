//! Several mutexes at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use crate::base::error::{Error, Result};
use crate::base::lazy::Lazy;
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::ticket::Kind;
use crate::base::token::Token;
use crate::base::wait::Wait;
use crate::client::Client;
use crate::lock::acquire::option_setters;
use crate::lock::acquisition::Acquisition;
use crate::lock::guard::{Guard, Held, LockLint, on_a_thread, until_lost, warn_unless_released};
use crate::lock::owner::Owner;

/// Waits for several mutexes, from [`Client::lock_all`]. Set its options, then await it or call
/// [`run`](Self::run). The options apply to each of the locks.
///
/// # Cancel safety
///
/// Dropping it releases the locks that it has so far, and gives up its place in line.
#[derive(Debug)]
#[must_use = "nothing is locked until this is awaited"]
pub struct LockAll(Lazy<EachOf, Result<MultiGuard>>);

#[derive(Debug)]
struct EachOf {
    names: BTreeSet<Name>,
    /// What is asked for each name.
    each: Acquisition,
}

impl AsMut<Acquisition> for EachOf {
    fn as_mut(&mut self) -> &mut Acquisition {
        &mut self.each
    }
}

/// Several locks that are held until this is released or dropped, each as by a [`Guard`].
///
/// It dereferences to [`MultiHeld`], which has the tokens and the checks.
#[must_use = "the locks are released as soon as their guard is dropped"]
pub struct MultiGuard<Lint = LockLint> {
    held: MultiHeld,
    guards: Vec<Guard<Lint>>,
}

/// A view of a [`MultiGuard`] that can be cloned and sent anywhere, but cannot release the locks.
#[derive(Clone, Debug)]
pub struct MultiHeld(Arc<BTreeMap<String, Held>>);

impl Client {
    /// Locks the mutexes of all these names, or none of them. A repeated name counts once.
    ///
    /// They are taken one by one in the order of their bytes, so callers never deadlock, in
    /// whichever order they list them. The earlier ones are held while it waits for the later.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// let client = fencepost::Client::connect("memory:").await?;
    /// let accounts = client.lock_all(["account/2", "account/1"]).await?;
    /// assert!(accounts.token("account/1").is_some());
    /// accounts.release().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> LockAll {
        let names = names.into_iter().map(|name| self.namespace().name(name.as_ref()));
        let (names, request) = match names.collect() {
            Ok(names) => (names, Ok(LockRequest::new(Name::stored(""), Kind::Mutex))),
            Err(error) => (BTreeSet::new(), Err(error)),
        };
        let each = Acquisition { client: self.clone(), request, owner: None, timeout: None };
        LockAll(Lazy::new(EachOf { names, each }))
    }
}

impl LockAll {
    /// Gives up after this long for all the locks together, as
    /// [`Acquire::timeout`](crate::Acquire::timeout) does for one. Zero means one attempt at each.
    pub fn timeout(mut self, total: Duration) -> Self {
        self.0.set(|it| it.each.timeout = Some(total));
        self
    }

    /// Sheds load at each of the names, as [`Acquire::max_waiters`](crate::Acquire::max_waiters).
    pub fn max_waiters(mut self, most: usize) -> Self {
        self.0.set(|it| it.each.set(|request| request.max_waiters = most));
        self
    }

    option_setters!();

    /// Like [`Acquire::run`](crate::Acquire::run). The loss of any one lock stops `work`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then releases the locks.
    pub async fn run<F, Fut, T, E>(self, work: F) -> Result<T, E>
    where
        F: FnOnce(MultiHeld) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let all = self.await?;
        let outcome = until_lost(|| all.check(), all.lost(), work(all.held())).await?;
        warn_unless_released(all.release().await);
        outcome
    }

    /// Like [`Acquire::run_blocking`](crate::Acquire::run_blocking), under all the locks.
    ///
    /// # Cancel safety
    ///
    /// Once `work` has started, dropping the future stops nothing and frees nothing.
    pub async fn run_blocking<F, T, E>(self, work: F) -> Result<T, E>
    where
        F: FnOnce(MultiHeld) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let all = self.await?;
        let thread = on_a_thread(move || all.check().map(|()| (work(all.held()), all)));
        let (outcome, all) = thread.await??;
        warn_unless_released(all.release().await);
        outcome
    }
}

impl Future for LockAll {
    type Output = Result<MultiGuard>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context, EachOf::acquire)
    }
}

impl EachOf {
    async fn acquire(self) -> Result<MultiGuard> {
        let (request, wait) = (self.each.request.clone()?, Wait::of(self.each.timeout));
        // With a cap on the hold, starting over might never end.
        let starts_over = request.expire_after.is_none()
            && request.waits()
            && !matches!(wait, Wait::Never { .. });
        loop {
            let all = self.each.client.driver().with_timers(self.each_in_turn(wait)).await?;
            match all.check() {
                Ok(()) => return Ok(all),
                // Taking only the lost one again would break the order, and could deadlock.
                Err(_) if starts_over => {}
                Err(lost) => return Err(lost),
            }
        }
    }

    async fn each_in_turn(&self, wait: Wait) -> Result<MultiGuard> {
        let (mut guards, mut held) = (Vec::new(), BTreeMap::new());
        for name in &self.names {
            let acquire = self.each.with(|request| request.name = name.clone()).acquire(wait);
            // Otherwise each name would get a grace of its own.
            let late = !guards.is_empty() && wait.is_overdue();
            match if late { wait.bound(acquire).await } else { acquire.await } {
                Ok(guard) => {
                    held.insert(guard.name().to_owned(), guard.held());
                    guards.push(guard);
                }
                Err(error) => {
                    // So that whoever hears of the failure finds the others free.
                    if !error.is_outage() {
                        let _ = wait.bound(release_all(guards)).await;
                    }
                    return Err(error);
                }
            }
        }
        Ok(MultiGuard { held: MultiHeld(Arc::new(held)), guards })
    }
}

async fn release_all(guards: Vec<Guard>) -> Result<()> {
    // A loss matters more than a release that is merely unconfirmed.
    let held = guards.iter().try_for_each(|guard| guard.check());
    let released = join_all(guards.into_iter().map(Guard::release)).await;
    held.and(released.into_iter().collect())
}

impl MultiGuard {
    /// A view of these locks to hand to other tasks.
    pub fn held(&self) -> MultiHeld {
        self.held.clone()
    }

    /// Releases all the locks, whichever of them fail, and waits until the store confirms it.
    ///
    /// # Errors
    ///
    /// As [`Guard::release`], for any one of them.
    ///
    /// # Cancel safety
    ///
    /// The locks are released wherever this future is dropped.
    pub async fn release(self) -> Result<()> {
        release_all(self.guards).await
    }
}

impl Deref for MultiGuard {
    type Target = MultiHeld;

    fn deref(&self) -> &MultiHeld {
        &self.held
    }
}

impl fmt::Debug for MultiGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MultiGuard").field(&self.held).finish()
    }
}

impl MultiHeld {
    /// The lock of this name, if it is one of them.
    pub fn get(&self, name: impl AsRef<str>) -> Option<&Held> {
        self.0.get(name.as_ref())
    }

    /// The fencing token of this name, if it is one of them.
    pub fn token(&self, name: impl AsRef<str>) -> Option<Token> {
        self.get(name).map(Held::token)
    }

    /// The names and their locks, in the order of their bytes. [`fence`](Self::fence) uses that order too.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Held)> {
        self.0.iter().map(|(name, held)| (name.as_str(), held))
    }

    /// Fails once any of the locks fails its [`check`](Held::check).
    pub fn check(&self) -> Result<()> {
        self.0.values().try_for_each(Held::check)
    }

    /// The least that any of the locks has [`remaining`](Held::remaining).
    pub fn remaining(&self) -> Duration {
        self.0.values().map(Held::remaining).min().unwrap_or(Duration::MAX)
    }

    /// Waits until any of the locks is lost, and returns the reason.
    ///
    /// # Cancel safety
    ///
    /// It only watches, so it can be dropped and called again freely.
    pub async fn lost(&self) -> Error {
        let mut losses: FuturesUnordered<_> = self.0.values().map(Held::lost).collect();
        match losses.next().await {
            Some(error) => error,
            None => std::future::pending().await,
        }
    }
}
