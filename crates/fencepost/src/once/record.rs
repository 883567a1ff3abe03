//! Looking at a key's record, and forgetting it.

use serde::de::DeserializeOwned;

use super::body::RecordBody;
use super::call::Once;
use super::handle::{RecordHandle, SideRecord, Versioned};
use super::history::{History, RunStatus, StoredHistory, StoredRun, time_of};
use super::key::Key;
use super::schedule::Schedule;
use crate::base::error::Result;
use crate::lock::guard::Guard;
use crate::store::{self, Extent, RecordReply};

/// What the store knows about a key, from [`Once::record`].
#[derive(Clone, Debug)]
pub struct Record {
    state: State,
    key: Key,
    body: Option<RecordBody>,
}

/// How far a key's work has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// A runner holds the key's lock. One that has died looks like this until its lease ends.
    Running,
    /// A run stopped midway, and none has finished since.
    Interrupted,
    /// The work succeeded.
    Finished,
}

impl Record {
    /// A row of `transaction::once`, which has no body if it was committed without a result.
    pub(crate) fn in_transaction(key: Key, body: Option<RecordBody>) -> Self {
        Self { state: if body.is_some() { State::Finished } else { State::Interrupted }, key, body }
    }

    /// How far the work has got.
    pub fn state(&self) -> State {
        self.state
    }

    /// The kept result, or `None` if the work has not finished.
    ///
    /// # Errors
    ///
    /// [`ResultNotKept`](crate::ErrorKind::ResultNotKept) if there is none to give, and
    /// [`Incompatible`](crate::ErrorKind::Incompatible) if it is not a `T`.
    pub fn result<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.body.as_ref().map_or(Ok(None), |body| body.replay(&self.key, None))
    }
}

impl Once {
    /// The name of the key's lock, as [`status`](crate::Client::status) and
    /// [`break_lock`](crate::Client::break_lock) take it. It fails only for a bad setting.
    pub fn lock_name(&self) -> Result<String> {
        Ok(self.job()?.record.lock_name())
    }

    /// The key's record, whatever its fingerprint. `None` if the work has not run, failed, or
    /// ran too long ago.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn record(&self) -> Result<Option<Record>> {
        let handle = &self.job()?.record;
        let found = state_of(handle).await?;
        Ok(found.map(|(state, seen)| Record {
            state,
            key: handle.key.clone(),
            body: Some(seen.body),
        }))
    }

    /// How the key stands, and how its last runs went. It needs only the scope and key.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn history(&self) -> Result<History> {
        let handle = &self.job()?.record;
        let found = state_of(handle).await?;
        let (past, schedule, now) = tokio::try_join!(
            handle.read_side::<StoredHistory>(),
            handle.read_side::<Schedule>(),
            handle.client.driver().time(),
        )?;
        let (state, due) = match found {
            Some((State::Finished, seen)) => (RunStatus::Done, seen.body.due_ms),
            Some((State::Running, _)) => (RunStatus::Running, schedule.due_ms),
            Some((State::Interrupted, _)) => (RunStatus::Interrupted, schedule.due_ms),
            None if past.failing => (RunStatus::Failed, schedule.due_ms),
            None => (RunStatus::Unknown, schedule.due_ms),
        };
        Ok(History {
            state,
            last_success: past.success.and_then(StoredRun::read),
            last_failure: past.failure.and_then(StoredRun::read),
            next_due: due.and_then(time_of),
            now,
        })
    }

    /// Removes the key's record, so that the next caller runs the work afresh, and says whether
    /// there was one. It waits for a run that is under way, as long as [`timeout`](Self::timeout)
    /// allows. A [periodic](Self::every) key's schedule starts anew if this removes a success. Its
    /// history stays.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record may or may not have been removed.
    pub async fn forget(&self) -> Result<bool> {
        let job = self.job()?;
        let guard = job.lock(self.wait()).await?;
        let outcome = remove_with_schedule(&job.record, &guard).await;
        // A lock that is left over goes with its lease.
        let _ = guard.release().await;
        outcome
    }
}

pub(super) async fn state_of(handle: &RecordHandle) -> Result<Option<(State, Versioned)>> {
    let mut without_holder = None;
    while let Some(seen) = handle.read().await? {
        let state = match seen.body.runner() {
            None => State::Finished,
            Some(_) if without_holder == Some(seen.version) => {
                if handle.is_withdrawn(&seen).await? {
                    break;
                }
                State::Interrupted
            }
            Some(token) if is_holding(handle, token).await? => State::Running,
            // It may have finished just now, so look again.
            Some(_) => {
                without_holder = Some(seen.version);
                continue;
            }
        };
        return Ok(Some((state, seen)));
    }
    Ok(None)
}

async fn is_holding(handle: &RecordHandle, token: i64) -> Result<bool> {
    let queue = handle.client.driver().inspect(&handle.name, Extent::Holders).await?;
    Ok(queue.holders.iter().any(|holder| holder.token.map(i64::from) == Some(token)))
}

/// Settling a run that failed or was interrupted must not move the periods, or the next one could
/// be skipped. The record goes last, so that a call that is repeated decides the same.
async fn remove_with_schedule(handle: &RecordHandle, guard: &Guard) -> Result<bool> {
    let Some(record) = handle.read_raw().await? else { return Ok(false) };
    if !matches!(handle.decode(Some(record.clone())), Ok(Some(seen)) if !seen.body.is_finished()) {
        let schedule = handle.beside(Schedule::SUFFIX);
        remove(&schedule, schedule.read_raw().await?, guard).await?;
    }
    remove(handle, Some(record), guard).await.map(|()| true)
}

/// It does not decode the record, so that a damaged one can be removed too.
async fn remove(
    handle: &RecordHandle,
    mut found: Option<store::Record>,
    guard: &Guard,
) -> Result<()> {
    while let Some(record) = found {
        guard.check()?;
        found = match handle.swap(Some(record.version), None).await? {
            RecordReply::Swapped => None,
            RecordReply::Found(record) => record,
        };
    }
    Ok(())
}
