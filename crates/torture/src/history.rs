//! What happened, as every process saw it on the machine's one monotonic clock.

use std::fmt;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
pub(crate) use testkit::stores::{Excuse, Peer};

/// The lease of every worker, but for those of a mild round, which have the default.
pub(crate) const LEASE: Duration = Duration::from_secs(2);

/// The names that are fought over. The mutexes are paths, as Curator and kazoo need.
pub(crate) const MUTEXES: [&str; 4] = ["/mutex/0", "/mutex/1", "/mutex/2", "/mutex/3"];
pub(crate) const LONG_HELD: [&str; 6] =
    ["long/0", "long/1", "long/2", "long/3", "long/4", "long/5"];
pub(crate) const RWLOCK: &str = "rwlock";
pub(crate) const SEMAPHORE: &str = "semaphore";
pub(crate) const PERMITS: usize = 2;

/// Time since boot, which is what guards count too.
pub(crate) type Time = Duration;
/// A worker process. One that is restarted gets a new number.
pub(crate) type WorkerId = u32;

pub(crate) fn now() -> Time {
    clock_gettime(ClockId::Boottime).try_into().unwrap()
}

/// One grant, request or call of run-once: its worker, and a number that the worker uses once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Id(pub WorkerId, pub u64);

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} #{}", self.0, self.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Work {
    Mutex,
    /// One of so many mutexes that most stay usable while a worker is stuck.
    QuietMutex,
    /// Holds a mutex for about a lease, so that every fault finds some lock held.
    LongHold,
    /// Tries those mutexes without waiting, and so is in as soon as a store forgets a holder.
    Attempt,
    ReadWrite,
    Semaphore,
    LockAll,
    Election,
    FencedWrite,
    /// Fenced writes that share a grant.
    Batch,
    RunOnce,
    /// Holds a mutex that operators keep breaking.
    Broken,
    /// Holds one mutex for the whole of a mild round.
    Keep,
    Peer(Peer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    Exclusive,
    Shared,
    /// One of so many.
    Permit(usize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub id: Id,
    /// Which of its worker's tasks it went to.
    pub task: usize,
    pub work: Work,
    pub name: String,
    pub mode: Mode,
    /// Other libraries have none.
    pub token: Option<u64>,
    pub asked: Time,
    /// The guard was valid at this time, and promised to stay so `until`.
    pub at: Time,
    pub until: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub what: String,
    pub from: Time,
    pub to: Time,
    /// Whom it hit, unless it hit the store.
    pub worker: Option<WorkerId>,
    pub excuses: Vec<Excuse>,
}

/// How a call of run-once ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// The work may begin.
    Claimed {
        after_interruption: bool,
    },
    Replayed,
    /// `OutcomeUnknown`.
    Refused,
    /// It was cancelled, or failed in another way.
    None,
}

impl Answer {
    pub(crate) fn says_interrupted(self) -> bool {
        matches!(self, Self::Claimed { after_interruption: true } | Self::Refused)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Granted(Grant),
    Extended {
        id: Id,
        at: Time,
        until: Time,
    },
    /// Written before the guard is let go.
    Releasing {
        id: Id,
        at: Time,
    },
    /// The library said that the lock is lost.
    Lost {
        id: Id,
        at: Time,
    },
    /// The store had listed this grant's caller by `seen`. By the store's own account, the ticket
    /// that was granted in the end was there at `joined_by`: it is another if the first lapsed.
    Queued {
        id: Id,
        seen: Time,
        joined_by: Option<Time>,
    },
    /// Written before an operator breaks a lock. `now`: without waiting for its holder to stop.
    Breaking {
        name: String,
        token: u64,
        at: Time,
        now: bool,
    },
    /// `retries`: the caller chose to run after an interruption.
    Called {
        id: Id,
        key: String,
        at: Time,
        retries: bool,
    },
    Answered {
        id: Id,
        at: Time,
        answer: Answer,
    },
    /// The store has confirmed that this call's work failed, so that the key may run afresh.
    Withdrawn {
        id: Id,
        at: Time,
    },
    /// Run-once work began under this grant. `is_retry`: it was told of an interruption, and chose
    /// to go on.
    Ran {
        key: String,
        id: Id,
        at: Time,
        is_retry: bool,
    },
    /// The store was seen to have this run's success on record.
    Recorded {
        key: String,
        id: Id,
        at: Time,
    },
    /// A request of a batch got its result, from the work under this token.
    Served {
        id: Id,
        token: u64,
    },
    /// A request of a batch got an error which says that it did not apply.
    LeftOut {
        id: Id,
    },
    /// The database refused a stale holder.
    FencedOff,
    /// An error that no fault explains.
    Failed {
        worker: WorkerId,
        at: Time,
        error: String,
    },

    Started {
        worker: WorkerId,
        tasks: Vec<Work>,
    },
    Killed {
        worker: WorkerId,
        at: Time,
    },
    Fault(Fault),
    /// The last fault has ended.
    Calm {
        at: Time,
    },
    /// A worker has ended the last of its work.
    Idle,
    /// The names that still had a ticket when all work had stopped.
    Left {
        worker: WorkerId,
        names: Vec<String>,
    },

    /// A row of the ledger: a committed update that raised an account to `balance`.
    Credited {
        account: String,
        balance: i64,
        token: i64,
    },
    /// A row of the ledger: a committed effect of `transaction::once`.
    Effect {
        key: String,
    },
    /// A row of the ledger: a request of a batch, committed under this token.
    Applied {
        id: Id,
        token: u64,
    },
}
