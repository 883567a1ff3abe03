//! The builder of a run-once call.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Outcome;
use super::admission::{Verdict, decide};
use super::claim::{Attempt, Begun, Claim, conclude};
use super::job::Job;
use super::key::{Fingerprint, Key, check_keep};
use super::schedule::check_period;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::telemetry;
use crate::base::wait::{Wait, unless_busy};
use crate::client::Client;
use crate::lock::guard::{on_a_thread, until_lost};

/// One key's work, from [`Client::once`]. Set its options, then call [`run`](Self::run).
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `run` is awaited"]
pub struct Once {
    /// A bad setting is kept as an error until the call is made.
    job: Result<Job>,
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
pub(crate) struct Decision(Job, Verdict);

impl Client {
    /// Work that is to run once for this `key`, such as a payment's id. The `scope` names the kind
    /// of work, so that one key can serve several. See [the module](crate::once) for an example.
    ///
    /// A scope has 1 to 1024 bytes and a key 1 to 4096. Both are compared byte for byte.
    pub fn once(&self, scope: impl AsRef<str>, key: impl AsRef<str>) -> Once {
        let job = Key::new(scope.as_ref(), key.as_ref()).map(|key| Job::new(self, key));
        Once { job, timeout: None }
    }
}

impl Once {
    /// Ties the key to this request. A call that brings the same key and another fingerprint
    /// fails with [`FingerprintMismatch`](ErrorKind::FingerprintMismatch).
    ///
    /// Only a hash of the request's JSON is stored. The order of a map's keys does not count, but
    /// that of a sequence does, so avoid `HashSet`. A call with no fingerprint matches any.
    pub fn fingerprint(self, request: &(impl Serialize + ?Sized)) -> Self {
        self.set(|job| Fingerprint::of(request).map(|new| job.fingerprint = Some(new)))
    }

    /// How long the result is kept after the work ends, by the store's clock: a week by
    /// default, and from 1 ms to 10 years. After that the key runs again.
    pub fn keep(self, keep: Duration) -> Self {
        self.set(|job| check_keep(keep).map(|()| job.keep = keep))
    }

    /// Makes the key periodic: it has one success in each `period`, from 1 ms to 5 years, by the
    /// store's clock. The other callers in that period get its result.
    ///
    /// The first caller starts the first period, and each begins where the last ended, however
    /// late its run was. A caller is judged by when it arrived, and may be a tenth of a period
    /// early. A failure leaves the key due, and an [interruption](IfInterrupted) counts as for any
    /// key. The result outlives two periods, whatever [`keep`](Self::keep) says. It implies
    /// [`with_history`](Self::with_history).
    pub fn every(self, period: Duration) -> Self {
        self.with_history().set(|job| check_period(period).map(|()| job.every = Some(period)))
    }

    /// Notes this run's host, start and duration for [`history`](Self::history). That costs a run
    /// three more requests, and a replay none.
    pub fn with_history(self) -> Self {
        self.set(|job| {
            job.with_history = true;
            Ok(())
        })
    }

    /// Waits no longer than this for another caller's run, and then fails with
    /// [`Busy`](ErrorKind::Busy), as [`Acquire::timeout`](crate::Acquire::timeout) does. It does
    /// not limit this caller's own work. Until then, it also waits for a store that is down.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Describes the run in its lock's status, in place of the scope and key. At most 1024 bytes.
    pub fn label(self, label: impl Into<String>) -> Self {
        self.set(|job| {
            job.request.label = Some(label.into().into());
            job.request.check()
        })
    }

    /// Chooses between at most once, the default, and at least once.
    pub fn if_interrupted(self, choice: IfInterrupted) -> Self {
        self.set(|job| {
            job.refuse_interrupted = choice == IfInterrupted::Refuse;
            Ok(())
        })
    }

    /// Runs `work` and keeps its result as JSON, unless that has been done. While another caller
    /// runs it, this waits. An error from `work` is not kept, so the next caller runs it again.
    ///
    /// Work that has finished has its result returned, even if the store is down by then or another
    /// caller has taken over. Both are logged and counted, and [`begin`](Self::begin) lets you see them.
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
        let (outcome, settling) = on_a_thread(move || claim.perform(work)).await?;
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

    pub(super) fn job(&self) -> Result<&Job> {
        self.job.as_ref().map_err(Error::clone)
    }

    pub(super) fn wait(&self) -> Wait {
        Wait::of(self.timeout)
    }

    async fn decide_within(self, wait: Wait) -> Result<Decision> {
        let job = self.job?;
        let driver = job.record.client.driver();
        // Boxed, so that callers' futures do not carry its size through their work.
        let verdict = Box::pin(driver.with_timers(decide(job.clone(), wait))).await?;
        let runs = matches!(verdict, Verdict::Run(_));
        tracing::debug!(name = %job.record.name, runs, "run-once key decided");
        telemetry::run_once(driver.store_kind(), if runs { "ran" } else { "replayed" });
        Ok(Decision(job, verdict))
    }

    fn set(mut self, change: impl FnOnce(&mut Job) -> Result<()>) -> Self {
        if let Ok(Err(error)) = self.job.as_mut().map(change) {
            self.job = Err(error);
        }
        self
    }
}

impl Decision {
    pub(crate) fn typed<T: DeserializeOwned>(self) -> Result<Begun<T>> {
        let Self(Job { record, fingerprint, .. }, verdict) = self;
        match verdict {
            Verdict::Run(run) => Ok(Begun::Claimed(Claim::new(run))),
            Verdict::Replay(body) => body
                .replay(&record.key, fingerprint.as_ref())?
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
        let settling = claim.settle(outcome.as_ref().ok());
        conclude(outcome, settling.await)
    }
}
