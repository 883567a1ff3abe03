//! Leader election: a mutex whose holder tells onlookers a value.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::status::{Mode, Participant};
use crate::base::token::Token;
use crate::client::Client;
use crate::lock::acquire::Acquire;
use crate::lock::guard::{Guard, Held, LockLint, until_lost, warn_unless_released};
use crate::store::Extent;

/// How often an onlooker asks. Stores tell only those in the queue when it moves.
const POLL: Duration = Duration::from_millis(250);
/// So that a leader which is deposed at once, as by a fence, does not spin.
pub(crate) const BETWEEN_TERMS: Duration = Duration::from_millis(100);

/// An election, in which candidates lead one at a time, in the order in which they stood.
///
/// It is the [`Mutex`](crate::Mutex) of the same name, with the leader's value as its label.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let election = client.election("scheduler");
///
/// let leadership = election.campaign("host-a:8080").await?;
/// let leader = election.leader().await?;
/// assert_eq!(leader.as_ref().map(|leader| leader.value.as_str()), Some("host-a:8080"));
///
/// leadership.resign().await?;
/// assert_eq!(election.changed(leader.as_ref()).await?, None);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Election {
    client: Client,
    name: String,
}

/// Waits to become the leader, from [`Election::campaign`].
///
/// # Cancel safety
///
/// Dropping it withdraws the candidate, and resigns if it was just elected.
#[derive(Debug)]
#[must_use = "the candidate does not stand until this is awaited"]
pub struct Campaign(Acquire);

/// The lead in an election, until this resigns or is dropped. It dereferences to [`Held`], whose
/// [`lost`](Held::lost) tells of its loss, and whose token rises with each new leader.
#[must_use = "the leader resigns as soon as this is dropped"]
pub struct Leadership<Lint = LockLint>(Guard<Lint>);

/// Who led an election when the store was asked. Two terms of one candidate are not equal.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// The value that it campaigned with. Empty if it took the lock in another way, with no label.
    pub value: String,
    /// The fencing token of its term. Another library's client may have none.
    pub token: Option<Token>,
    /// The name of its host, if the store knows it.
    pub host: Option<String>,
    /// Its process id on that host, if the store knows it.
    pub pid: Option<u32>,
    /// Tells apart leaders that have no token.
    handle: Vec<u8>,
}

impl Client {
    /// The election of this name. Names are as for [`mutex`](Self::mutex).
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election { client: self.clone(), name: name.as_ref().to_owned() }
    }
}

impl Election {
    /// Stands as a candidate, and waits to lead. Onlookers then see `value`, of at most 1024 bytes.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the candidate.
    pub fn campaign(&self, value: impl Into<String>) -> Campaign {
        Campaign(self.stand(value.into()))
    }

    pub(crate) fn stand(&self, value: String) -> Acquire {
        self.client.mutex(&self.name).lock().label(value)
    }

    /// Runs `work` whenever this candidate leads. If the lead is lost, `work` is dropped, the
    /// candidate stands again, and its next term starts `work` afresh.
    ///
    /// It resigns and returns when `work` does, unless `work` failed with the lead lost.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> fencepost::Result<()> {
    /// # let client = fencepost::Client::connect("memory:").await?;
    /// client.election("scheduler").lead("host-a", async |held| {
    ///     // Schedule jobs here, until it is time to shut down.
    ///     held.check()
    /// }).await
    /// # }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then resigns or withdraws.
    pub async fn lead<T, E: From<Error>>(
        &self,
        value: impl Into<String>,
        mut work: impl AsyncFnMut(Held) -> Result<T, E>,
    ) -> Result<T, E> {
        let value = value.into();
        loop {
            let guard = self.stand(value.clone()).await?;
            if let Ok(outcome) =
                until_lost(|| guard.check(), guard.lost(), work(guard.held())).await
                && (outcome.is_ok() || guard.check().is_ok())
            {
                warn_unless_released(guard.release().await);
                return outcome;
            }
            drop(guard);
            self.pause(BETWEEN_TERMS).await;
        }
    }

    async fn pause(&self, time: Duration) {
        self.client.driver().with_timers(async { tokio::time::sleep(time).await }).await;
    }

    /// Who leads now. A leader that has died is named until its lease ends.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, so it can be dropped at any point.
    pub async fn leader(&self) -> Result<Option<Leader>> {
        let name = self.client.namespace().name(&self.name)?;
        let holders = self.client.driver().inspect(&name, Extent::Holders).await?.holders;
        Ok(holders.into_iter().find(|holder| holder.mode == Mode::Exclusive && !holder.broken).map(
            |Participant { label, token, host, pid, handle, .. }| Leader {
                value: label.unwrap_or_default(),
                token,
                host,
                pid,
                handle,
            },
        ))
    }

    /// Waits until the leader is other than `known`, and returns the new one, or `None` if nobody
    /// leads. With `None` it waits for any leader.
    ///
    /// It asks the store every 250 ms, through outages too, so it can miss a shorter term.
    ///
    /// # Cancel safety
    ///
    /// It keeps no state, so it can be dropped and called again without missing a lasting change.
    pub async fn changed(&self, known: Option<&Leader>) -> Result<Option<Leader>> {
        loop {
            match self.leader().await {
                Ok(leader) if leader.as_ref() != known => return Ok(leader),
                Err(error) if !error.is_outage() => return Err(error),
                _ => self.pause(POLL).await,
            }
        }
    }
}

impl Campaign {
    /// Withdraws after this long, as [`Acquire::timeout`] does.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// Waits to lead, runs `work`, and then resigns. If the lead is lost, `work` is dropped, as in
    /// [`Acquire::run`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work` first, and then resigns.
    pub async fn run<Fut, T, E>(self, work: impl FnOnce(Held) -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        self.0.run(work).await
    }

    /// Like [`Acquire::run_blocking`]: it leads until `work`, on a thread, has ended.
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
        self.0.run_blocking(work).await
    }
}

impl Future for Campaign {
    type Output = Result<Leadership>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map_ok(Leadership)
    }
}

impl Leadership {
    /// A view of the lead to hand to other tasks.
    pub fn held(&self) -> Held {
        self.0.held()
    }

    /// Hands the lead to the next candidate, and waits until the store confirms it.
    ///
    /// # Errors
    ///
    /// As [`Guard::release`].
    ///
    /// # Cancel safety
    ///
    /// The leader resigns wherever this future is dropped.
    pub async fn resign(self) -> Result<()> {
        self.0.release().await
    }
}

impl Deref for Leadership {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.0
    }
}

impl fmt::Debug for Leadership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Leadership").field(&self.0).finish()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::MemoryStore;

    #[tokio::test(start_paused = true)]
    async fn an_onlooker_of_an_election_waits_through_an_outage() {
        let memory = MemoryStore::new();
        let election = Client::connect(memory.url()).await.unwrap().election("scheduler");
        memory.set_reachable(false);
        let (leader, _lead) = tokio::join!(election.changed(None), async {
            sleep(Duration::from_secs(60)).await;
            memory.set_reachable(true);
            election.campaign("a").await.unwrap()
        });
        assert_eq!(leader.unwrap().unwrap().value, "a");
    }
}
