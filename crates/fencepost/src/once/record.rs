//! Looking at a key's record, and forgetting it.

use serde::de::DeserializeOwned;

use super::body::Entry;
use super::call::Once;
use super::handle::{Ledger, Seen};
use super::key::Key;
use crate::base::error::Result;
use crate::lock::guard::Guard;
use crate::store::{Extent, RecordReply};

/// What the store knows about a key, from [`Once::record`].
#[derive(Clone, Debug)]
pub struct Record {
    state: State,
    key: Key,
    entry: Entry,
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
        self.entry.replay(&self.key, None)
    }
}

impl Once {
    /// The name of the key's lock, as [`status`](crate::Client::status) and
    /// [`break_lock`](crate::Client::break_lock) take it. It fails only for a bad setting.
    pub fn lock_name(&self) -> Result<String> {
        Ok(self.admission()?.ledger.lock_name())
    }

    /// The key's record, whatever its fingerprint. `None` if the work has not run, failed, or
    /// ran too long ago.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn record(&self) -> Result<Option<Record>> {
        let ledger = &self.admission()?.ledger;
        let found = state_of(ledger).await?;
        Ok(found.map(|(state, seen)| Record { state, key: ledger.key.clone(), entry: seen.entry }))
    }

    /// Removes the key's record, so that the next caller runs the work afresh, and says whether
    /// there was one. It waits for a run that is under way, as long as [`timeout`](Self::timeout)
    /// allows.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the record may or may not have been removed.
    pub async fn forget(&self) -> Result<bool> {
        let admission = self.admission()?;
        let guard = admission.lock(self.wait()).await?;
        let outcome = remove(&admission.ledger, &guard).await;
        // A lock that is left over goes with its lease.
        let _ = guard.release().await;
        outcome
    }
}

pub(super) async fn state_of(ledger: &Ledger) -> Result<Option<(State, Seen)>> {
    let mut unattended = None;
    while let Some(seen) = ledger.read().await? {
        let state = match seen.entry.runner() {
            None => State::Finished,
            Some(_) if unattended == Some(seen.version) => {
                if ledger.is_withdrawn(&seen).await? {
                    break;
                }
                State::Interrupted
            }
            Some(token) if is_holding(ledger, token).await? => State::Running,
            // It may have finished just now, so look again.
            Some(_) => {
                unattended = Some(seen.version);
                continue;
            }
        };
        return Ok(Some((state, seen)));
    }
    Ok(None)
}

async fn is_holding(ledger: &Ledger, token: i64) -> Result<bool> {
    let queue = ledger.client.driver().inspect(&ledger.name, Extent::Holders).await?;
    Ok(queue.holders.iter().any(|holder| holder.token.map(i64::from) == Some(token)))
}

/// Does not decode the record, so that a damaged one can be removed too.
async fn remove(ledger: &Ledger, guard: &Guard) -> Result<bool> {
    let mut found = ledger.read_raw().await?;
    let existed = found.is_some();
    while let Some(record) = found {
        guard.check()?;
        found = match ledger.swap(Some(record.version), None).await? {
            RecordReply::Swapped => None,
            RecordReply::Found(record) => record,
        };
    }
    Ok(existed)
}
