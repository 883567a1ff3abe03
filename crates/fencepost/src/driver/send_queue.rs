//! The one way to the store. Whatever is sent waits in one of these queues, which limits the calls
//! in flight, gives each its timeout, and backs off while the store fails.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff};

use super::shared::Shared;
use crate::base::clock::Moment;
use crate::base::error::Error;
use crate::base::timeout::{OPENING, PATIENCE, backoff};

/// Below this, a call of its own costs more than it saves.
const SMALLEST_HALF: usize = 32;

/// Each role has queues of its own, so that renewals never wait behind other work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Renewals,
    Tickets,
    Records,
    /// Looks at one name, and other single calls.
    Queries,
    /// Calls whose cost grows with the size of the store.
    Scans,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueId {
    pub role: Role,
    pub shard: u32,
}

/// A call to make, whose results go back to its table with it.
#[derive(Clone)]
pub(super) struct Call<T> {
    pub batch: Vec<T>,
    /// Whose each of `batch` is.
    pub keys: Vec<u64>,
    pub timeout: Duration,
    pub queue: QueueId,
    pub sent: Moment,
}

pub(super) struct SendQueues {
    shared: Arc<Shared>,
    /// Calls about tickets or records in flight for each shard.
    pub in_flight: usize,
    jitter_seed: u64,
    queues: BTreeMap<QueueId, SendQueue>,
}

struct SendQueue {
    /// The keys of a table's entries. Those that have finished meanwhile are skipped.
    keys: VecDeque<u64>,
    in_flight: usize,
    most_in_flight: usize,
    answered_at: Moment,
    /// Set while calls fail.
    backoff: Option<Backoff>,
}

struct Backoff {
    failures: u32,
    pauses: ExponentialBackoff,
    resume_at: Moment,
}

impl SendQueues {
    pub(super) fn new(shared: Arc<Shared>, jitter_seed: u64) -> Self {
        let in_flight = shared.store.capabilities().in_flight;
        Self { shared, in_flight, jitter_seed, queues: BTreeMap::new() }
    }

    pub(super) fn push(&mut self, id: QueueId, key: u64) {
        if let Some(queue) = self.queues.get_mut(&id) {
            return queue.keys.push_back(key);
        }
        // Shards come and go with a cluster's servers.
        self.queues.retain(|other, queue| other.role != id.role || !queue.is_idle());
        let most_in_flight = match id.role {
            Role::Renewals => 1,
            Role::Tickets | Role::Records => self.in_flight,
            Role::Queries | Role::Scans => 8,
        };
        let (keys, answered_at) = ([key].into(), Moment::ZERO);
        let queue = SendQueue { keys, in_flight: 0, most_in_flight, answered_at, backoff: None };
        self.queues.insert(id, queue);
    }

    pub(super) fn pop(&mut self, id: QueueId) -> Option<u64> {
        self.queues.get_mut(&id)?.keys.pop_front()
    }

    /// How many requests the next call should take. Where several may be in flight, a crowd is
    /// halved, so that the server works on one half while the client answers the other.
    pub(super) fn batch_size(&self, id: QueueId, most: usize) -> usize {
        let queue = self.queues.get(&id).filter(|queue| queue.most_in_flight > 1);
        queue.map_or(most, |queue| queue.keys.len().div_ceil(2).max(SMALLEST_HALF).min(most))
    }

    /// Keeps only some of what waits in a queue, after a call that failed with no other in flight.
    /// A queue that this leaves empty starts afresh.
    pub(super) fn retain_if_stalled(&mut self, id: QueueId, keep: impl FnMut(&u64) -> bool) {
        if let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.in_flight == 0) {
            queue.keys.retain(keep);
            queue.backoff.take_if(|_| queue.keys.is_empty());
        }
    }

    /// A queue that can send now.
    pub(super) fn ready(&self, now: Moment) -> Option<QueueId> {
        self.queues.iter().find(|(_, queue)| queue.ready_at() <= now).map(|(id, _)| *id)
    }

    pub(super) fn wake_at(&self) -> Moment {
        self.queues.values().map(SendQueue::ready_at).min().unwrap_or(Moment::NEVER)
    }

    /// When a call of this queue last succeeded. Time spent behind such calls is our own doing.
    pub(super) fn answered_at(&self, id: QueueId) -> Moment {
        self.queues.get(&id).map_or(Moment::ZERO, |queue| queue.answered_at)
    }

    pub(super) fn start_call<T>(
        &mut self,
        id: QueueId,
        (keys, batch): (Vec<u64>, Vec<T>),
        now: Moment,
    ) -> Option<Call<T>> {
        let queue = self.queues.get_mut(&id).filter(|_| !batch.is_empty())?;
        queue.in_flight += 1;
        let failures = queue.backoff.as_ref().map_or(0, |backoff| backoff.failures);
        Some(Call { batch, keys, timeout: self.timeout(id.role, failures), queue: id, sent: now })
    }

    /// How long a call may take, after so many have failed.
    pub(super) fn timeout(&self, role: Role, failures: u32) -> Duration {
        let round_trip = self.shared.round_trip();
        match role {
            // The first attempt leaves time for more within the lease. Later ones get longer, in
            // case the store is only slow.
            Role::Renewals | Role::Tickets => {
                let lease = self.shared.lease_in_force();
                let first = (lease / 5).clamp(Duration::from_millis(400), Duration::from_secs(3));
                let longest = (first * 3).max(lease.min(Duration::from_secs(9)));
                // An overdue renewal is still heard, so a second one can start early.
                let expected = match role {
                    Role::Renewals => (round_trip * 2).min(lease / 3),
                    _ => round_trip * 2,
                };
                (first + first * failures.min(8) / 2).max(expected).min(longest)
            }
            // With time to open a connection of its own.
            Role::Records | Role::Queries => (round_trip * 8).clamp(PATIENCE, OPENING),
            Role::Scans => Duration::from_secs(60),
        }
    }

    /// Answers whether this call is the first of a run of failures.
    pub(super) fn end_call<T>(
        &mut self,
        call: &Call<T>,
        failure: Option<&Error>,
        now: Moment,
    ) -> bool {
        let Some(queue) = self.queues.get_mut(&call.queue) else { return false };
        queue.in_flight -= 1;
        if failure.is_none() {
            self.answered(call, now);
            return false;
        }
        let longest = (self.shared.lease_in_force() / 20).min(Duration::from_millis(250));
        let pauses = || backoff(longest).with_jitter_seed(self.jitter_seed).build();
        let state = queue.backoff.get_or_insert_with(|| Backoff {
            failures: 0,
            pauses: pauses(),
            resume_at: now,
        });
        state.failures = state.failures.saturating_add(1);
        state.resume_at = now + state.pauses.next().unwrap_or(longest);
        state.failures == 1
    }

    pub(super) fn answered<T>(&mut self, call: &Call<T>, now: Moment) {
        if let Some(queue) = self.queues.get_mut(&call.queue) {
            (queue.backoff, queue.answered_at) = (None, now);
        }
        self.shared.answers(call.queue.shard).fetch_add(1, Relaxed);
        if matches!(call.queue.role, Role::Renewals | Role::Tickets) {
            self.shared.set_round_trip(now.since(call.sent));
        }
    }
}

impl SendQueue {
    fn is_idle(&self) -> bool {
        self.keys.is_empty() && self.in_flight == 0
    }

    fn ready_at(&self) -> Moment {
        match &self.backoff {
            _ if self.keys.is_empty() => Moment::NEVER,
            None if self.in_flight < self.most_in_flight => Moment::ZERO,
            Some(backoff) if self.in_flight == 0 => backoff.resume_at,
            _ => Moment::NEVER,
        }
    }
}

/// A call has failed only if each of its requests has.
pub(super) fn first_if_all<'a>(
    mut faults: impl Iterator<Item = Option<&'a Error>>,
) -> Option<&'a Error> {
    faults.next()?.filter(|_| faults.all(|fault| fault.is_some()))
}
