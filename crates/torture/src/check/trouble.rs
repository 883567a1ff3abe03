//! When a worker may have been unable to reach the store.

use std::collections::HashMap;
use std::time::Duration;

use crate::history::{Event, Fault, LEASE, Time, WorkerId};

/// A worker that works is granted something far more often. One that is not may be short of a
/// processor, which no fault records.
const SILENCE: Duration = LEASE.checked_div(4).unwrap();
/// Only a grant that came this quickly shows that renewals could have too.
const PROMPT: Duration = LEASE.checked_div(10).unwrap();
/// Connections that a fault has broken take a while to be given up.
const AFTERMATH: Duration = LEASE;
/// A worker that has had no trouble for this long has sent all that it owed the store.
/// With the aftermath, it covers the 5 seconds for which a request may hang.
const CATCHING_UP: Duration = LEASE.saturating_mul(2);

/// How long after the last fault every healthy worker has caught up, with time to spare.
pub(crate) const RECOVERY: Duration = AFTERMATH.saturating_add(CATCHING_UP).saturating_add(SILENCE);

/// For each worker, the times of trouble by their start. They may overlap.
pub(super) struct Troubles(HashMap<WorkerId, Vec<(Time, Time)>>);

impl Troubles {
    pub(super) fn of(history: &[Event], faults: &[&Fault]) -> Self {
        let mut grants = HashMap::<_, Vec<_>>::new();
        for event in history {
            if let Event::Granted(grant) = event
                && grant.at < grant.asked + PROMPT
            {
                grants.entry(grant.id.0).or_default().push(grant.at);
            }
        }
        let troubles = grants.into_iter().map(|(worker, mut times)| {
            times.extend([Time::ZERO, Time::MAX]);
            times.sort();
            let gaps = times.windows(2).map(|pair| (pair[0], pair[1]));
            let hits = faults.iter().filter(|fault| fault.worker.is_none_or(|it| it == worker));
            let mut troubles: Vec<_> = gaps.filter(|(from, to)| *to - *from > SILENCE).collect();
            troubles.extend(hits.map(|fault| (fault.from, fault.to + AFTERMATH)));
            troubles.sort();
            (worker, troubles)
        });
        Self(troubles.collect())
    }

    /// Whether the worker had any in `from..=to`.
    pub(super) fn touch(&self, worker: WorkerId, from: Time, to: Time) -> bool {
        self.for_worker(worker).iter().any(|trouble| trouble.0 <= to && from <= trouble.1)
    }

    /// When the worker will have sent all that it owed the store at `from`, if it ever has.
    pub(super) fn caught_up(&self, worker: WorkerId, mut from: Time) -> Time {
        for &(start, end) in self.for_worker(worker) {
            if start <= from.saturating_add(CATCHING_UP) {
                from = from.max(end);
            }
        }
        from.saturating_add(CATCHING_UP)
    }

    fn for_worker(&self, worker: WorkerId) -> &[(Time, Time)] {
        self.0.get(&worker).map_or(&[(Time::ZERO, Time::MAX)], Vec::as_slice)
    }
}
