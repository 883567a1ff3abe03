//! The builder of a run-once call.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Outcome;
use super::admission::{Admission, Verdict};
use super::claim::{Attempt, Begun, Claim, conclude};
use super::key::{Fingerprint, Key, check_keep};
use crate::base::error::{Error, ErrorKind, Result};
use crate::client::Client;
use crate::lock::guard::{on_a_thread, until_lost};
use crate::lock::request::{Wait, unless_busy};

/// One key's work, from [`Client::once`]. Set its options, then call [`run`](Self::run).
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run` is awaited"]
pub struct Once {
    /// A bad setting is kept as an error until the call is made.
    admission: Result<Admission>,
    timeout: Option<Duration>,
}

/// What to do if an earlier run stopped midway: its process died, it lost its lock, it panicked
/// or its future was dropped. Nobody knows how much of its work applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IfInterrupted {
    /// Run the work again, so that it happens at least once, and perhaps twice.
    /// [`Attempt::after_interruption`] tells the work so.
    Retry,
    /// Fail with [`OutcomeUnknown`](ErrorKind::OutcomeUnknown), so that it happens at most once.
    /// [`Client::interrupted_runs`] finds such keys, and settles them.
    #[default]
    Refuse,
}

/// A [`Begun`] whose result has not been given its type yet.
pub(crate) struct Decision(Admission, Verdict);

impl Client {
    /// Work that is to run once for this `key`, such as a payment's id. The `scope` names the kind
    /// of work, so that one key can serve several. See [the module](crate::once) for an example.
    ///
    /// A scope has 1 to 1024 bytes and a key 1 to 4096. Both are compared byte for byte.
    pub fn once(&self, scope: impl AsRef<str>, key: impl AsRef<str>) -> Once {
        let admission = Key::new(scope.as_ref(), key.as_ref()).map(|key| Admission::new(self, key));
        Once { admission, timeout: None }
    }
}

impl Once {
    /// Ties the key to this request. A call that brings the same key and another fingerprint
    /// fails with [`FingerprintMismatch`](ErrorKind::FingerprintMismatch).
    ///
    /// Only a hash of the request's JSON is stored. The order of a map's keys does not count, but
    /// that of a sequence does, so avoid `HashSet`. A call with no fingerprint matches any.
    pub fn fingerprint(self, request: &(impl Serialize + ?Sized)) -> Self {
        self.set(|admission| Fingerprint::of(request).map(|new| admission.fingerprint = Some(new)))
    }

    /// How long the result is kept after the work ends, by the store's clock: a week by
    /// default, and from 1 ms to 10 years. After that the key runs again.
    pub fn keep(self, keep: Duration) -> Self {
        self.set(|admission| check_keep(keep).map(|()| admission.keep = keep))
    }

    /// Waits no longer than this for another caller's run, and then fails with
    /// [`Busy`](ErrorKind::Busy), as [`Acquire::timeout`](crate::Acquire::timeout) does. It does
    /// not limit this caller's own work.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Describes the run in its lock's status, in place of the scope and key. At most 1024 bytes.
    pub fn label(self, label: impl Into<String>) -> Self {
        self.set(|admission| {
            admission.request.label = Some(label.into().into());
            admission.request.check()
        })
    }

    /// Chooses between at most once, the default, and at least once.
    pub fn if_interrupted(self, choice: IfInterrupted) -> Self {
        self.set(|admission| {
            admission.refuse_interrupted = choice == IfInterrupted::Refuse;
            Ok(())
        })
    }

    /// Runs `work` and keeps its result as JSON, unless that has been done. While another caller
    /// runs it, this waits. An error from `work` is not kept, so the next caller runs it again.
    ///
    /// If the store goes down after the work has finished, the result is still returned, and the
    /// client goes on trying to record it. [`begin`](Self::begin) lets you see that case.
    ///
    /// # Errors
    ///
    /// - [`Lost`](ErrorKind::Lost): the lock was lost, and `work` was dropped where it waited.
    /// - [`ResultNotKept`](ErrorKind::ResultNotKept): the work has run, but its result is over
    ///   999,000 bytes of JSON or cannot be serialised.
    /// - [`OutcomeUnknown`](ErrorKind::OutcomeUnknown): an earlier run was
    ///   [interrupted](IfInterrupted), and `work` was not started.
    /// - [`Incompatible`](ErrorKind::Incompatible): the kept result is not a `T`.
    /// - After any other error of this crate, `work` was not started.
    ///
    /// # Cancel safety
    ///
    /// Dropped before `work` starts, it leaves nothing behind. Dropped during it, the run counts
    /// as [interrupted](IfInterrupted). Dropped after it, the result is still recorded.
    pub async fn run<F, Fut, T, E>(self, work: F) -> Result<Outcome<T>, E>
    where
        F: FnOnce(Attempt) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let decision = self.decide().await?;
        decision.run(work).await
    }

    /// Like [`run`](Self::run), but gives `None` instead of waiting for another caller's run.
    ///
    /// # Cancel safety
    ///
    /// As for [`run`](Self::run).
    pub async fn try_run<F, Fut, T, E>(self, work: F) -> Result<Option<Outcome<T>>, E>
    where
        F: FnOnce(Attempt) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let Some(decision) = self.try_decide().await? else { return Ok(None) };
        decision.run(work).await.map(Some)
    }

    /// Like [`run`](Self::run), for work that blocks or computes. It runs on a thread of Tokio's
    /// blocking pool, which keeps the lock until it ends, and goes on if the lock is lost.
    ///
    /// # Cancel safety
    ///
    /// Once `work` has started, dropping the future stops nothing, and the result is recorded.
    pub async fn run_blocking<F, T, E>(self, work: F) -> Result<Outcome<T>, E>
    where
        F: FnOnce(Attempt) -> Result<T, E> + Send + 'static,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let claim = match self.begin().await? {
            Begun::Replayed(value) => return Ok(Outcome::Replayed(value)),
            Begun::Claimed(claim) => claim,
        };
        let thread = on_a_thread(move || {
            if let Err(lost) = claim.check() {
                return (Err(lost.into()), claim.take_back());
            }
            let outcome = work(claim.clone());
            let settling = claim.settle_by(&outcome);
            (outcome, settling)
        });
        let (outcome, settling) = thread.await?;
        conclude(outcome, settling.await)
    }

    /// The first half of [`run`](Self::run), for work that must not be dropped when the lock is
    /// lost, such as a child process. Watch [`lost`](crate::Held::lost) yourself.
    ///
    /// ```
    /// use fencepost::once::Begun;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// # let client = fencepost::Client::connect("memory:").await?;
    /// let rows = match client.once("export", "2026-12-25").begin().await? {
    ///     Begun::Replayed(rows) => rows,
    ///     Begun::Claimed(claim) => {
    ///         let rows: u64 = 1200; // Do the work here.
    ///         claim.finish(&rows).await?;
    ///         rows
    ///     }
    /// };
    /// # assert_eq!(rows, 1200);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing behind.
    pub async fn begin<T: DeserializeOwned>(self) -> Result<Begun<T>> {
        self.decide().await?.typed()
    }

    pub(crate) async fn decide(self) -> Result<Decision> {
        let wait = self.wait();
        self.decide_within(wait).await
    }

    pub(crate) async fn try_decide(self) -> Result<Option<Decision>> {
        unless_busy(self.decide_within(Wait::Never { explain: false }).await)
    }

    pub(super) fn admission(&self) -> Result<&Admission> {
        self.admission.as_ref().map_err(Error::clone)
    }

    pub(super) fn wait(&self) -> Wait {
        Wait::of(self.timeout)
    }

    async fn decide_within(self, wait: Wait) -> Result<Decision> {
        let admission = self.admission?;
        // Boxed, so that callers' futures do not carry its size through their work.
        let verdict = Box::pin(admission.decide(wait)).await?;
        let runs = matches!(verdict, Verdict::Run(_));
        tracing::debug!(name = %admission.ledger.name, runs, "run-once key decided");
        Ok(Decision(admission, verdict))
    }

    fn set(mut self, change: impl FnOnce(&mut Admission) -> Result<()>) -> Self {
        if let Ok(Err(error)) = self.admission.as_mut().map(change) {
            self.admission = Err(error);
        }
        self
    }
}

impl Decision {
    pub(crate) fn typed<T: DeserializeOwned>(self) -> Result<Begun<T>> {
        let Self(Admission { ledger, fingerprint, .. }, verdict) = self;
        match verdict {
            Verdict::Run(stake) => Ok(Begun::Claimed(Claim::new(stake))),
            Verdict::Replay(entry) => entry
                .replay(&ledger.key, fingerprint.as_ref())?
                .map(Begun::Replayed)
                .ok_or_else(|| Error::new(ErrorKind::Store, "an unfinished run has no result")),
        }
    }

    async fn run<Fut, T, E>(self, work: impl FnOnce(Attempt) -> Fut) -> Result<Outcome<T>, E>
    where
        Fut: Future<Output = Result<T, E>>,
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let claim = match self.typed()? {
            Begun::Replayed(value) => return Ok(Outcome::Replayed(value)),
            Begun::Claimed(claim) => claim,
        };
        let outcome = until_lost(|| claim.check(), claim.lost(), work(claim.clone())).await?;
        let settling = claim.settle_by(&outcome);
        conclude(outcome, settling.await)
    }
}
