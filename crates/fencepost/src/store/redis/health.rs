//! Whether a server may have forgotten a lock that is still held. It does no I/O.
//!
//! A forgotten holder stops within a lease, by its own clock. So after anything that can make a
//! server forget, its grants do not count for that long.

use std::time::Duration;

use tokio::time::Instant;

use super::dialer::Address;
use super::info::Info;
use crate::base::error::{Error, Result};

/// The percentage of its memory from which a server may evict at any moment.
const FULL: u64 = 95;
const OR_IGNORE: &str = "or, for a throwaway server, add ignore_data_loss=true to the URL";

pub(super) struct Health {
    /// `None` if data loss is ignored.
    lease: Option<Duration>,
    on_cluster: bool,
    /// `None` if the server does not let us ask.
    pub info: Option<Info>,
    updated_at: Option<Instant>,
    due: Checks,
    found: Findings,
}

/// What has to be found out before the next grant counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Checks {
    /// Raised with each new cause, so that a check that began before it does not answer for it.
    round: u64,
    pub start: Option<Start>,
    /// How many keys it has evicted, and whether we saw that number rise.
    pub evictions: Option<(u64, bool)>,
    pub migrations: bool,
    /// Whether it has a replica, if it does not list them.
    pub replicas: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Start {
    /// When the server will be a lease old, if it says.
    pub safe_at: Option<Instant>,
    /// Whether we were in touch with this address within the last lease.
    pub is_witness: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Findings {
    pub started_until: Option<Instant>,
    pub evicted_until: Option<Instant>,
    /// The server's last start as notice.lua has it, for a user who may not ask.
    pub start_notice: Option<u64>,
    pub half_moved: HalfMoved,
}

/// A node's slots that another primary is importing without its knowledge.
#[derive(Clone, Debug)]
pub(super) enum HalfMoved {
    Slots(Vec<u16>),
    /// Any may be, since a primary has not answered.
    Unknown(Error),
}

impl Default for HalfMoved {
    fn default() -> Self {
        Self::Slots(Vec::new())
    }
}

impl Checks {
    fn is_any(self) -> bool {
        self.start.is_some() || self.evictions.is_some() || self.migrations || self.replicas
    }
}

impl Health {
    pub(super) fn new(lease: Option<Duration>, on_cluster: bool) -> Self {
        let (due, found) = Default::default();
        Self { lease, on_cluster, info: None, updated_at: None, due, found }
    }

    /// Takes the reply to `INFO`. Answers whether holders should ask if they still hold.
    pub(super) fn update(&mut self, info: Option<Info>, reconnected: bool, now: Instant) -> bool {
        let is_first = self.updated_at.is_none();
        let is_witness = self.lease.is_some_and(|lease| self.is_fresh(lease, now));
        let before = std::mem::replace(&mut self.info, info);
        self.updated_at = Some(now);
        let (info, mut due) = (self.info.as_ref(), self.due);
        let both = before.as_ref().zip(info.filter(|info| info.age.is_some()));
        let may_be_new =
            both.map_or(is_first || reconnected, |(old, new)| old.run_id != new.run_id);

        due.replicas |= (may_be_new || reconnected) && info.is_none_or(|it| it.replica.is_none());
        if may_be_new || both.is_some_and(|(old, new)| old.history != new.history) {
            due.migrations |= self.on_cluster && info.is_none_or(|info| info.was_promoted);
        }
        if let Some(lease) = self.lease.filter(|_| may_be_new) {
            let is_witness = is_witness || due.start.is_some_and(|start| start.is_witness);
            let wait = info.and_then(|info| info.age).map(|age| lease.saturating_sub(age));
            due.start = (wait != Some(Duration::ZERO))
                .then(|| Start { safe_at: wait.map(|wait| now + wait), is_witness });
            self.found.started_until = None;
        }
        let counted = before.filter(|_| !may_be_new).map_or(0, |old| old.evicted);
        let evicted = info.map(|info| info.evicted).filter(|count| ![0, counted].contains(count));
        if let Some((count, lease)) = evicted.zip(self.lease) {
            let saw_it = is_witness && !may_be_new;
            due.evictions = Some((count, saw_it));
            self.found.evicted_until = saw_it.then(|| now + lease).or(self.found.evicted_until);
        }
        if due != self.due || may_be_new {
            self.due = Checks { round: due.round + 1, ..due };
        }
        !is_first && (may_be_new || evicted.is_some())
    }

    pub(super) fn is_fresh(&self, within: Duration, now: Instant) -> bool {
        self.updated_at.is_some_and(|at| now < at + within)
    }

    /// Whether each grant has to be followed by a check of the number of evictions.
    pub(super) fn may_evict(&self) -> bool {
        self.lease.is_some() && self.info.as_ref().is_some_and(Info::may_evict)
    }

    /// Whether run-once records may be evicted, or may have been, for all that we know.
    pub(super) fn may_lack_records(&self) -> bool {
        self.lease.is_some() && self.info.as_ref().is_none_or(|it| it.may_evict() || it.evicted > 0)
    }

    /// The checks to make, and the findings for them to amend.
    pub(super) fn due(&self) -> Option<(Checks, Findings)> {
        self.due.is_any().then(|| (self.due, self.found.clone()))
    }

    pub(super) fn checked(&mut self, checks: Checks, found: Findings) {
        if checks == self.due {
            self.due = Checks { round: checks.round, ..Checks::default() };
            self.found = found;
        }
    }

    pub(super) fn refuses_slots(&self) -> bool {
        !matches!(&self.found.half_moved, HalfMoved::Slots(slots) if slots.is_empty())
    }

    /// A look that got no answer leaves what an earlier one has found.
    pub(super) fn rechecked(&mut self, found: HalfMoved) {
        let known = &mut self.found.half_moved;
        if !matches!((&*known, &found), (HalfMoved::Slots(_), HalfMoved::Unknown(_))) {
            *known = found;
        }
    }

    /// Has the next request look for itself, since nobody will have done so meanwhile.
    pub(super) fn unwatched(&mut self) {
        self.due.migrations |= self.refuses_slots();
    }

    pub(super) fn is_settled(&self) -> bool {
        !self.due.is_any() && !self.refuses_slots()
    }

    /// Fails if nothing may be done in this slot.
    pub(super) fn check_slot(&self, slot: u16, address: &Address) -> Result<()> {
        if self.due.migrations || self.on_cluster && self.updated_at.is_none() {
            return Err(Error::unreachable(format_args!(
                "Redis at {address} may have taken over, and is being checked"
            )));
        }
        match &self.found.half_moved {
            HalfMoved::Slots(slots) if !slots.contains(&slot) => Ok(()),
            HalfMoved::Slots(_) => Err(Error::unreachable(format_args!(
                "a failover cut into the migration of slot {slot}, so {address} may lack some of \
                 its locks and records: finish the migration with redis-cli --cluster fix"
            ))),
            HalfMoved::Unknown(error) => Err(error.clone()),
        }
    }

    /// Fails if the server is known to be unfit to grant.
    pub(super) fn check(&self, address: &Address, now: Instant) -> Result<()> {
        let seconds_to = |end: Option<Instant>| {
            end.filter(|end| *end > now).map(|end| (end - now).as_millis().div_ceil(1000))
        };
        let info = self.info.as_ref().filter(|_| self.lease.is_some());
        let cause = if let Some((info, percent)) = info.zip(info.and_then(|it| it.fullness(FULL))) {
            format!(
                "has used {percent}% of maxmemory and may evict locks ({}), so nothing is granted: \
                 make room, set maxmemory-policy noeviction",
                info.policy.escape_debug()
            )
        } else if let Some(seconds) = seconds_to(self.found.evicted_until) {
            format!(
                "has just evicted keys, perhaps locks that are still held, so nothing is granted \
                 for another {seconds} s: to avoid this, set maxmemory-policy noeviction"
            )
        } else if let Some(seconds) = seconds_to(self.found.started_until) {
            format!(
                "has just started and may have forgotten locks that are still held, so nothing is \
                 granted for another {seconds} s: to avoid this wait, set appendonly yes and \
                 appendfsync always, which this user must be able to see by INFO and CONFIG GET"
            )
        } else {
            return Ok(());
        };
        Err(Error::unreachable(format_args!("Redis at {address} {cause}, {OR_IGNORE}")).answered())
    }

    /// Fails unless a grant that the server made before the last `INFO` counts.
    pub(super) fn check_grant(&self, address: &Address, now: Instant) -> Result<()> {
        self.check(address, now)?;
        if self.due.is_any() {
            return Err(Error::unreachable(format_args!(
                "Redis at {address} has restarted, taken over or evicted keys, and is being checked"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(health: &Health) -> [bool; 2] {
        let address = Address { host: "node".to_owned(), port: 1 };
        [1, 2].map(|slot| health.check_slot(slot, &address).is_err())
    }

    #[test]
    fn slots_are_refused_until_a_check_that_began_after_the_last_news_has_ended() {
        let mut health = Health::new(None, true);
        assert_eq!(refused(&health), [true, true]);
        health.update(None, true, Instant::now());
        let (overtaken, found) = health.due().unwrap();
        health.update(None, true, Instant::now());
        health.checked(overtaken, found);
        assert_eq!(refused(&health), [true, true]);
        let (checks, found) = health.due().unwrap();
        health.checked(checks, found);
        assert_eq!(refused(&health), [false, false]);
    }

    #[test]
    fn a_look_without_an_answer_neither_frees_a_slot_nor_refuses_more() {
        let mut health = Health::new(None, false);
        health.rechecked(HalfMoved::Slots(vec![1]));
        health.rechecked(HalfMoved::Unknown(Error::unreachable("silence")));
        assert_eq!(refused(&health), [true, false]);
        health.unwatched();
        assert!(health.due().is_some_and(|(checks, _)| checks.migrations));
    }
}
