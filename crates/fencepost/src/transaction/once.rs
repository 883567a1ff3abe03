//! Run-once whose record commits with the caller's writes.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dialect::Dialect;
use super::drivers::sqlx_09::{Connected, SqlDatabase, SqlTransaction};
use super::prune;
use super::savepoint::Savepoint;
use super::schema::{FORMAT, ONCE};
use super::session::Session;
use super::upsert::{Purpose, Upsert};
use crate::base::error::{Error, ErrorKind, Result};
use crate::lock::request::unless_busy;
use crate::once::{Entry, Fingerprint, Key, Outcome, check_keep};

/// One run in this many also removes expired records, up to four times as many.
const SWEEP_EVERY: u16 = 16;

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

/// One attempt at a key, with its settings checked.
struct Claim {
    key: Key,
    fingerprint: Option<Fingerprint>,
    keep: Duration,
    timeout: Option<Duration>,
    /// Tells this attempt's row from any other's.
    attempt: u64,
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

    /// The inner error is the work's.
    async fn attempt<F, T, E>(self, work: F) -> Result<Result<Outcome<T>, E>>
    where
        F: for<'c> AsyncFnOnce(&mut DB::Transaction<'c>) -> Result<T, E>,
        T: Serialize + DeserializeOwned,
    {
        let claim = self.settings.claim()?;
        let key = &claim.key;
        let savepoint = Savepoint::begin(self.tx).await.map_err(|failure| failure.about(key))?;
        let undone = match claim.stake(savepoint.tx.session()).await {
            Ok(None) => match work(savepoint.tx).await {
                Ok(value) => {
                    let (entry, kept) = Entry::finished(key, claim.fingerprint.clone(), &value);
                    claim.complete(savepoint, entry).await?;
                    return kept.map(|()| Ok(Outcome::Ran(value)));
                }
                Err(error) => Ok(Err(error)),
            },
            Ok(Some(body)) => claim.replay(&body).map(|value| Ok(Outcome::Replayed(value))),
            Err(error) => Err(error),
        };
        let ended = savepoint.undo().await;
        // The end of the transaction outranks all but an error that reports it, with its cause.
        let is_reported = undone.as_ref().is_err_and(|error| {
            matches!(error.kind(), ErrorKind::RetryTransaction | ErrorKind::Unreachable)
        });
        if !is_reported {
            ended.map_err(|failure| failure.about(key))?;
        }
        undone
    }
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

impl Claim {
    /// Takes the key's row, or gives the body of the live record in it.
    async fn stake(&self, session: &mut dyn Session) -> Result<Option<Vec<u8>>> {
        let dialect = session.dialect();
        let upsert = Upsert {
            purpose: Purpose::Claim,
            table: ONCE,
            name: dialect.bytes(self.key.digest()),
            constant: Vec::new(),
            changing: vec![
                ("attempt", self.attempt.to_string()),
                ("body", "NULL".into()),
                ("expires_ms", self.expiry(dialect)),
            ],
            only_if: format!("{ONCE}.expires_ms <= {}", dialect.now()),
            proof: format!("attempt = {}", self.attempt),
        };
        if upsert.apply(session, self.timeout).await.map_err(|failure| failure.about(&self.key))? {
            return Ok(None);
        }
        let body = upsert.obstacle(session, &dialect.hex("body"), &self.key).await?;
        Ok(Some(hex::decode(body).unwrap_or_default()))
    }

    fn replay<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        let key = &self.key;
        let entry = (!body.is_empty()).then(|| Entry::decode(key, body)).transpose()?;
        let result = entry.map(|entry| entry.replay(key, self.fingerprint.as_ref())).transpose()?;
        result.flatten().ok_or_else(|| {
            let message = format!(
                "{key} has a run without a result: either this call is inside that run, or its \
                 work committed the transaction midway, as any DDL does on MySQL"
            );
            Error::new(ErrorKind::OutcomeUnknown, message)
        })
    }

    async fn complete<T>(&self, savepoint: Savepoint<'_, T>, entry: Entry) -> Result<()>
    where
        T: SqlTransaction,
    {
        let session = savepoint.tx.session();
        let (dialect, attempt) = (session.dialect(), self.attempt);
        if attempt.is_multiple_of(SWEEP_EVERY.into())
            && let Err(failure) = prune::remove_expired(session, usize::from(SWEEP_EVERY) * 4).await
        {
            let ended = savepoint.undo().await;
            return Err(ended.err().unwrap_or(failure).about(&self.key));
        }
        let (name, body) = (dialect.bytes(self.key.digest()), dialect.bytes(entry.encode()));
        let expiry = self.expiry(dialect);
        let completion = if dialect == Dialect::Postgres {
            // An UPDATE counts as a read, and at SERIALIZABLE it would make neighbouring keys conflict.
            format!(
                "INSERT INTO {ONCE} (name, format, attempt, body, expires_ms) \
                 VALUES ({name}, {FORMAT}, {attempt}, {body}, {expiry}) ON CONFLICT (name) \
                 DO UPDATE SET body = excluded.body, expires_ms = excluded.expires_ms"
            )
        } else {
            format!(
                "UPDATE {ONCE} SET body = {body}, expires_ms = {expiry} \
                 WHERE name = {name} AND attempt = {attempt}"
            )
        };
        savepoint.keep(completion).await.map_err(|failure| failure.about(&self.key))
    }

    fn expiry(&self, dialect: Dialect) -> String {
        format!("{} + {}", dialect.now(), self.keep.as_millis())
    }
}

impl<DB: SqlDatabase> fmt::Debug for Once<'_, '_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Once").field(&self.settings).finish()
    }
}
