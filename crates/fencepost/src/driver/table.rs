//! All of a client's tickets, with their timers and lanes. It does no I/O: time and replies are
//! passed in, and batches come out.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::send_queue::{Duty, Lane, LaneId};
use super::state::{Caller, Entry, Sequel, Stage};
use super::watch::{Ending, Link, Slot};
use super::{Ack, Order, Shared};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::ticket::{Ticket, TicketId};
use crate::base::{lease, telemetry};
use crate::store::{Capabilities, Event, Op, Renewal, Request, Standing};

pub(super) struct Book {
    shared: Arc<Shared>,
    limits: Capabilities,
    last_id: TicketId,
    /// Boxed, since rising keys leave the tree's nodes half empty.
    entries: BTreeMap<u64, Box<Entry>>,
    timers: BTreeSet<(Moment, u64)>,
    lanes: BTreeMap<LaneId, Lane>,
}

/// A call to make, whose results go back to the book with it.
pub(super) struct Call<T> {
    pub batch: Vec<T>,
    pub timeout: Duration,
    lane: LaneId,
    sent: Moment,
}

pub(super) enum NextCall {
    Apply(Call<Request>),
    Renew(Call<Renewal>),
}

impl Book {
    pub(super) fn new(shared: Arc<Shared>, client: u64) -> Self {
        Self {
            limits: shared.store.capabilities(),
            shared,
            last_id: TicketId { client, serial: 0 },
            entries: BTreeMap::new(),
            timers: BTreeSet::new(),
            lanes: BTreeMap::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn join(&mut self, order: Order, link: Link, now: Moment) {
        let Order { name, kind, label, expire_after, wait } = order;
        let lease = lease::capped(self.shared.lease, expire_after);
        let ticket = Ticket { id: self.next_id(), name, kind, lease, label, other_limits: false };
        self.insert(ticket, Caller { link, wait, expire_after }, now);
    }

    pub(super) fn leave(&mut self, slot: &Slot, ack: Ack, now: Moment) {
        if let Some(ticket) = slot.removed_ticket() {
            self.leave_revoked(&ticket, now);
            return drop(ack.send(Err(slot.error(Ending::Removed))));
        }
        // Expiry first, since a waiter that has lapsed moves to a new serial.
        self.update(slot.serial(), now, |_| ());
        if !self.entries.contains_key(&slot.serial()) {
            return drop(ack.send(Ok(())));
        }
        self.update(slot.serial(), now, |entry| entry.leave(ack, now));
    }

    pub(super) fn downgrade(&mut self, slot: &Slot, ack: Ack, now: Moment) {
        self.update(slot.serial(), now, |entry| entry.downgrade(ack));
    }

    pub(super) fn end_waiters(&mut self, now: Moment) {
        self.tick(now);
        self.update_all(now, |entry| {
            if !entry.holds() {
                entry.abandon(Ending::Closed, now);
            }
        });
    }

    pub(super) fn event(&mut self, event: Event, now: Moment) {
        let shared = self.shared.clone();
        match event {
            Event::Granted(id, _) | Event::Check(id) | Event::Gone(id)
                if id.client != self.last_id.client => {}
            Event::Granted(id, token) => self.update(id.serial, now, |entry| {
                entry.granted(token, now, shared.terms(entry.ticket.lease));
            }),
            Event::Check(id) => self.update(id.serial, now, |entry| entry.check(true)),
            Event::Gone(id) => self.transition(id.serial, now, |entry| entry.removed(now)),
            Event::Missed => self.update_all(now, |entry| entry.check(false)),
            Event::Reconnected => self.update_all(now, |entry| entry.check(true)),
        }
    }

    /// Fires the timers that are due.
    pub(super) fn tick(&mut self, now: Moment) {
        while let Some(&(_, serial)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.update(serial, now, |_| ());
        }
    }

    /// When `tick` or `next_call` next has something to do.
    pub(super) fn wake_at(&self) -> Moment {
        let timer = self.timers.first().map_or(Moment::NEVER, |(due, _)| *due);
        self.lanes.values().map(Lane::ready_at).fold(timer, Moment::min)
    }

    pub(super) fn next_call(&mut self, now: Moment) -> Option<NextCall> {
        let shared = self.shared.clone();
        loop {
            let (&lane, _) = self.lanes.iter().find(|(_, lane)| lane.ready_at() <= now)?;
            let call = match lane.duty {
                Duty::Renew => self
                    .gather(lane, self.limits.renewals, now, |entry| entry.next_renewal(now))
                    .map(NextCall::Renew),
                Duty::Work => self
                    .gather(lane, self.limits.batch, now, |entry| {
                        entry.request(now, shared.terms(entry.ticket.lease))
                    })
                    .map(NextCall::Apply),
            };
            if call.is_some() {
                return call;
            }
        }
    }

    pub(super) fn applied(
        &mut self,
        call: Call<Request>,
        results: Vec<Result<Standing>>,
        now: Moment,
    ) {
        let shared = self.shared.clone();
        // A join that is refused is not sent again, so other names need not back off for it.
        let faults = call.batch.iter().zip(&results).map(|(request, result)| {
            let joins = matches!(request.op, Op::Join { .. });
            result.as_ref().err().filter(|error| error.is_outage() || !joins)
        });
        self.end_call(call.lane, first_if_all(faults), now);
        for (request, result) in call.batch.into_iter().zip(results) {
            self.transition(request.ticket.id.serial, now, |entry| {
                entry.work = Stage::Idle;
                match result {
                    Ok(standing) => {
                        entry.answered(request.op, standing, now, shared.terms(entry.ticket.lease))
                    }
                    Err(error) => {
                        entry.failed(request.op, error, now);
                        Sequel::None
                    }
                }
            });
        }
    }

    pub(super) fn renewed(&mut self, call: Call<Renewal>, results: Vec<Result<bool>>, now: Moment) {
        self.end_call(call.lane, first_if_all(results.iter().map(|it| it.as_ref().err())), now);
        if results.iter().any(Result::is_err) {
            telemetry::renewal_failed(self.shared.store.kind());
        }
        for (renewal, result) in call.batch.into_iter().zip(results) {
            self.transition(renewal.ticket.id.serial, now, |entry| {
                entry.renewal = Stage::Idle;
                entry.renewed(result, (call.sent, renewal.lease), now)
            });
        }
    }

    /// Takes up to `most` tickets from a lane, leaving out those that no longer need sending.
    fn gather<T>(
        &mut self,
        lane: LaneId,
        most: usize,
        now: Moment,
        take: impl Fn(&mut Entry) -> Option<T>,
    ) -> Option<Call<T>> {
        let mut batch = Vec::new();
        while batch.len() < most
            && let Some(serial) = self.lanes.get_mut(&lane)?.queue.pop_front()
        {
            self.update(serial, now, |entry| {
                let item = take(entry);
                *stage(entry, lane.duty) =
                    if item.is_some() { Stage::InFlight } else { Stage::Idle };
                batch.extend(item);
            });
        }
        if batch.is_empty() {
            return None;
        }
        let timeout = self.lanes.get_mut(&lane)?.start_call();
        Some(Call { batch, timeout, lane, sent: now })
    }

    fn end_call(&mut self, id: LaneId, failure: Option<&Error>, now: Moment) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let first_failure = lane.end_call(failure.is_none(), now, self.last_id.client);
        if let Some(error) = failure.filter(|_| first_failure) {
            tracing::warn!(%error, duty = ?id.duty, "a request to the store failed");
        }
    }

    fn next_id(&mut self) -> TicketId {
        self.last_id.serial += 1;
        self.last_id
    }

    fn insert(&mut self, ticket: Ticket, caller: Caller, now: Moment) {
        let serial = ticket.id.serial;
        let shard = self.shared.store.shard(&ticket.name);
        let terms = self.shared.terms(ticket.lease);
        self.entries.insert(serial, Box::new(Entry::new(ticket, shard, caller, terms)));
        self.update(serial, now, |_| ());
    }

    /// For a holder that has stopped, and whose ticket was gone. If that is because it was revoked,
    /// its place need not be kept until the lease ends.
    fn leave_revoked(&mut self, ticket: &Ticket, now: Moment) {
        let ticket = Ticket { id: ticket.id.revoked(), ..ticket.clone() };
        let (serial, shard) = (ticket.id.serial, self.shared.store.shard(&ticket.name));
        let terms = self.shared.terms(ticket.lease);
        self.entries.insert(serial, Box::new(Entry::leaving(ticket, shard, terms, now)));
        self.update(serial, now, |_| ());
    }

    fn update_all(&mut self, now: Moment, change: impl Fn(&mut Entry)) {
        for serial in self.entries.keys().copied().collect::<Vec<_>>() {
            self.update(serial, now, &change);
        }
    }

    fn update(&mut self, serial: u64, now: Moment, change: impl FnOnce(&mut Entry)) {
        self.transition(serial, now, |entry| {
            change(entry);
            Sequel::None
        });
    }

    /// The one way in which an entry changes: expire it, change it, and schedule what it needs.
    fn transition(&mut self, serial: u64, now: Moment, change: impl FnOnce(&mut Entry) -> Sequel) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let ticket = entry.ticket.clone();
        let sequels = [entry.expire(now), change(entry)];

        let mut timer = entry.deadline();
        for (duty, due) in [(Duty::Work, entry.work_at()), (Duty::Renew, entry.renew_at())] {
            if *stage(entry, duty) != Stage::Idle {
                continue;
            }
            if due > now {
                timer = timer.min(due);
                continue;
            }
            *stage(entry, duty) = Stage::Queued;
            let most_in_flight = if duty == Duty::Work { self.limits.in_flight } else { 1 };
            let lane = self.lanes.entry(LaneId { duty, shard: entry.shard });
            let lease = || self.shared.terms(self.shared.lease).length();
            lane.or_insert_with(|| Lane::new(most_in_flight, lease())).queue.push_back(serial);
        }
        if entry.is_done() {
            timer = Moment::NEVER;
        }
        if timer != entry.timer {
            self.timers.remove(&(std::mem::replace(&mut entry.timer, timer), serial));
            if timer != Moment::NEVER {
                self.timers.insert((timer, serial));
            }
        }
        if entry.is_done() {
            self.entries.remove(&serial);
        }

        for sequel in sequels {
            match sequel {
                Sequel::None => {}
                Sequel::Rejoin(caller) => {
                    let ticket = Ticket { id: self.next_id(), ..Ticket::clone(&ticket) };
                    self.insert(ticket, caller, now);
                }
                Sequel::LeaveRevoked => self.leave_revoked(&ticket, now),
            }
        }
    }
}

/// A call has failed only if each of its requests has.
fn first_if_all<'a>(mut faults: impl Iterator<Item = Option<&'a Error>>) -> Option<&'a Error> {
    faults.next()?.filter(|_| faults.all(|fault| fault.is_some()))
}

fn stage(entry: &mut Entry, duty: Duty) -> &mut Stage {
    match duty {
        Duty::Work => &mut entry.work,
        Duty::Renew => &mut entry.renewal,
    }
}
