//! Run-once whose record commits with the caller's writes.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::claim::Claim;
use super::savepoint::Savepoint;
use super::session::{HasSession, SqlDatabase, SqlTransaction};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::wait::unless_busy;
use crate::once::{Fingerprint, Key, Outcome, Record, check_keep};

/// The `keep` of a record that is never to expire, over 100 million years. Expiries still rise
/// with time, so new records stay clear of the end of the index that a sweep locks on MySQL.
const FOR_GOOD: Duration = Duration::from_millis(1 << 62);

/// Does some work in the transaction unless it has been done for this `scope` and `key`.
///
/// The record of the run commits or rolls back with the work's writes, so they apply exactly
/// once, whatever crashes. A duplicate waits for the first caller's transaction to end, and then
/// gets its result or takes over. The closure itself can run again after a rollback: keep other
/// effects, such as calls to other services, out of it.
///
/// Scopes, keys and results are as for [`Client::once`](crate::Client::once), but the two keep
/// separate records. See the [module](super) for an example.
pub fn once<'t, 'c, T>(
    tx: &'t mut T,
    scope: impl AsRef<str>,
    key: impl AsRef<str>,
) -> Once<'t, 'c, T::Database>
where
    T: SqlTransaction<Database: SqlDatabase<Transaction<'c> = T>>,
{
    let key = Key::new(scope.as_ref(), key.as_ref());
    Once { tx, settings: Settings { key, fingerprint: None, keep: None, timeout: None } }
}

/// The settings of a call to [`once`].
#[must_use = "nothing happens until `run` is awaited"]
pub struct Once<'t, 'c, DB: SqlDatabase> {
    tx: &'t mut DB::Transaction<'c>,
    settings: Settings,
}

#[derive(Debug)]
struct Settings {
    key: Result<Key>,
    fingerprint: Option<Result<Fingerprint>>,
    keep: Option<Duration>,
    timeout: Option<Duration>,
}

impl<DB: SqlDatabase> Once<'_, '_, DB> {
    /// Ties the key to a request. Using the key again with another one fails with
    /// [`FingerprintMismatch`](ErrorKind::FingerprintMismatch). Only a hash is stored.
    pub fn fingerprint(mut self, request: &(impl Serialize + ?Sized)) -> Self {
        self.settings.fingerprint = Some(Fingerprint::of(request));
        self
    }

    /// Keeps the record only this long, by the database's clock: from 1 ms to 10 years. After
    /// that the key runs again. By default it is kept for good, as a unique key would be.
    pub fn keep(mut self, keep: Duration) -> Self {
        self.settings.keep = Some(keep);
        self
    }

    /// Waits no longer than this for another transaction that has the key, as in
    /// [`Lock::timeout`](super::Lock::timeout). It does not limit the work.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Runs `work` inside a savepoint and records its result, or gives the recorded one. Nothing
    /// is final until you commit.
    ///
    /// # Errors
    ///
    /// An error of `work` undoes its writes, is not recorded, and leaves the transaction usable.
    /// But if the whole transaction has ended meanwhile, as a deadlock makes it on MySQL, you get
    /// [`RetryTransaction`](ErrorKind::RetryTransaction) in its place.
    ///
    /// The other errors are those of [`lock`](super::lock), and:
    ///
    /// - [`FingerprintMismatch`](ErrorKind::FingerprintMismatch).
    /// - [`ResultNotKept`](ErrorKind::ResultNotKept) if the result is too large or will not
    ///   serialise. The writes and the record stay in the transaction. If you commit it, later
    ///   callers get this error too.
    /// - [`Incompatible`](ErrorKind::Incompatible) if the recorded result is not a `T`.
    ///
    /// # Cancel safety
    ///
    /// Wherever the future is dropped, the transaction has either the work's writes and their
    /// record, or neither. A wait for another transaction goes on, as with [`lock`](super::lock).
    pub async fn run<F, T, E>(self, work: F) -> Result<Outcome<T>, E>
    where
        F: for<'c> AsyncFnOnce(&mut DB::Transaction<'c>) -> Result<T, E>,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        self.attempt(work).await?
    }

    /// Like [`run`](Self::run), but gives `None` if another transaction has the key, even if only
    /// to replay it.
    ///
    /// # Cancel safety
    ///
    /// As for [`run`](Self::run).
    pub async fn try_run<F, T, E>(self, work: F) -> Result<Option<Outcome<T>>, E>
    where
        F: for<'c> AsyncFnOnce(&mut DB::Transaction<'c>) -> Result<T, E>,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let outcome = self.timeout(Duration::ZERO).attempt(work).await;
        unless_busy(outcome)?.transpose()
    }

    /// The key's record as this transaction sees it, whatever its fingerprint. `None` if the work
    /// has not run, has not committed, or ran too long ago. A run that is without a result, as
    /// from inside itself, is [`Interrupted`](crate::once::State::Interrupted).
    ///
    /// It is a plain read, which writes nothing and takes the transaction's snapshot.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn record(self) -> Result<Option<Record>> {
        self.settings.claim()?.look(self.tx.session()).await
    }

    /// Removes the key's record, so that the next caller runs the work afresh, and says whether
    /// there was one. It waits for another transaction that has the key, as long as
    /// [`timeout`](Self::timeout) allows. Nothing is final until you commit.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transaction may or may not have removed the record.
    pub async fn forget(self) -> Result<bool> {
        let claim = self.settings.claim()?;
        let mut savepoint = Savepoint::begin(self.tx).await.map_err(|it| it.about(&claim.key))?;
        match claim.take(savepoint.tx.session()).await {
            Ok(Some(_)) => claim.remove(&mut savepoint).await.map(|()| true),
            taken => undo(&mut savepoint, &claim.key, taken.map(|_| false)).await,
        }
    }

    /// The inner error is the work's.
    async fn attempt<F, T, E>(self, work: F) -> Result<Result<Outcome<T>, E>>
    where
        F: for<'c> AsyncFnOnce(&mut DB::Transaction<'c>) -> Result<T, E>,
        T: Serialize + DeserializeOwned,
    {
        let claim = self.settings.claim()?;
        let mut savepoint = Savepoint::begin(self.tx).await.map_err(|it| it.about(&claim.key))?;
        let outcome = match claim.take(savepoint.tx.session()).await {
            Ok(None) => match work(savepoint.tx).await {
                Ok(value) => {
                    let (body, kept) = claim.encode(&value);
                    claim.complete(&mut savepoint, body).await?;
                    return kept.map(|()| Ok(Outcome::Ran(value)));
                }
                Err(error) => Ok(Err(error)),
            },
            Ok(Some(body)) => claim.replay(&body).map(|value| Ok(Outcome::Replayed(value))),
            Err(error) => Err(error),
        };
        undo(&mut savepoint, &claim.key, outcome).await
    }
}

/// Takes back all that a call has written, and gives its `outcome`.
async fn undo<T>(
    savepoint: &mut Savepoint<'_, impl SqlTransaction>,
    key: &Key,
    outcome: Result<T>,
) -> Result<T> {
    let undone = savepoint.undo().await;
    // The end of the transaction outranks all but an error that reports it, with its cause.
    let is_reported = outcome.as_ref().is_err_and(|error| {
        matches!(error.kind(), ErrorKind::RetryTransaction | ErrorKind::Unreachable)
    });
    if !is_reported {
        undone.map_err(|failure| failure.about(key))?;
    }
    outcome
}

impl Settings {
    fn claim(self) -> Result<Claim> {
        let Self { key, fingerprint, keep, timeout } = self;
        let keep = keep.map_or(Ok(FOR_GOOD), |keep| check_keep(keep).map(|()| keep))?;
        let random = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Store, format!("no random number for the attempt: {error}"))
        })?;
        let attempt = random >> 1;
        Ok(Claim { key: key?, fingerprint: fingerprint.transpose()?, keep, timeout, attempt })
    }
}

impl<DB: SqlDatabase> fmt::Debug for Once<'_, '_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Once").field(&self.settings).finish()
    }
}
