//! All of a client's tickets, with their timers and send queues. It does no I/O: time and replies
//! are passed in, and batches come out.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::send_queue::{Call, QueueId, Role, SendQueues, first_if_all};
use super::shared::{ATTEMPTS, Ack, Shared};
use super::state::{Caller, FollowUp, SendState, TicketState};
use super::waiters::Waiters;
use super::watch::{Ending, TicketWatch};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::ticket::{Ticket, TicketId};
use crate::base::{lease, telemetry};
use crate::store::{Capabilities, Event, Op, Renewal, Request, Standing};

pub(super) struct TicketTable {
    shared: Arc<Shared>,
    capabilities: Capabilities,
    next_id: TicketId,
    /// By a key, which for this client's own tickets is the first one's serial. Boxed, since
    /// rising keys leave the tree's nodes half empty.
    entries: BTreeMap<u64, Box<TicketState>>,
    timers: BTreeSet<(Moment, u64)>,
    waiters: Waiters,
    queues: SendQueues,
}

pub(super) enum TicketCall {
    Apply(Call<Request>),
    Renew(Call<Renewal>),
}

impl TicketTable {
    pub(super) fn new(shared: Arc<Shared>, client: u64) -> Self {
        Self {
            capabilities: shared.store.capabilities(),
            queues: SendQueues::new(shared.clone(), client),
            shared,
            next_id: TicketId { client, serial: 1 },
            entries: BTreeMap::new(),
            timers: BTreeSet::new(),
            waiters: Waiters::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn join(&mut self, caller: Caller, now: Moment) {
        let request = &caller.watch.request;
        if request.waits() && self.waiters.count(&request.name) >= request.max_waiters {
            caller.watch.end(Ending::QueueFull);
        } else {
            self.enqueue(caller, now);
        }
    }

    pub(super) fn poll(&mut self, watch: &TicketWatch, now: Moment) {
        self.update(watch.key(), now, |entry| entry.check(true));
    }

    pub(super) fn leave(&mut self, watch: &TicketWatch, ack: Ack, now: Moment) {
        // If it was revoked, its place need not be kept now that its holder has stopped.
        if let Some(id) = watch.removed_id() {
            self.update(watch.key(), now, TicketState::leave_now);
            let ticket = watch.request.ticket(id.revoked(), self.shared.lease);
            self.remove(ticket, watch.request.permits as usize, None, now);
            return drop(ack.send(Err(watch.error(Ending::Removed))));
        }
        // Expiry first, since a waiter that has lapsed moves to a new key.
        self.update(watch.key(), now, |_| ());
        if !self.entries.contains_key(&watch.key()) {
            return drop(ack.send(Ok(())));
        }
        self.update(watch.key(), now, |entry| entry.leave(ack, now));
    }

    /// Removes tickets that serve nobody here. With an `ack`, they are a detached holder's.
    pub(super) fn remove(&mut self, first: Ticket, count: usize, ack: Option<Ack>, now: Moment) {
        let key = self.take_ids(1).serial;
        self.insert(key, TicketState::leaving(&self.shared, first, count, ack, now), now);
    }

    pub(super) fn downgrade(&mut self, watch: &TicketWatch, ack: Ack, now: Moment) {
        self.change_holder(watch, ack, now, |entry, ack| entry.downgrade(ack, now));
    }

    pub(super) fn detach(&mut self, watch: &TicketWatch, to: Box<Ticket>, ack: Ack, now: Moment) {
        self.change_holder(watch, ack, now, |entry, ack| entry.detach(to, ack, now));
    }

    pub(super) fn forget(&mut self, watch: &TicketWatch, now: Moment) {
        self.update(watch.key(), now, |entry| entry.finish(Ok(())));
    }

    pub(super) fn end_waiters(&mut self, now: Moment) {
        self.tick(now);
        self.update_all(now, |entry| {
            if !entry.holds() {
                entry.abandon(Ending::Closed, now);
                entry.leave_now();
            }
        });
    }

    pub(super) fn event(&mut self, event: Event, now: Moment) {
        let id = match event {
            Event::Granted(id, _) | Event::Check(id) | Event::Gone(id) => id,
            Event::Missed => return self.update_all(now, |entry| entry.check(false)),
            Event::Reconnected => return self.update_all(now, |entry| entry.check(true)),
        };
        let Some((&key, entry)) = self.entries.range(..=id.serial).next_back() else { return };
        let Some(index) = entry.index_of(id) else { return };
        let shared = self.shared.clone();
        match event {
            Event::Granted(_, token) => {
                self.update(key, now, |entry| entry.announced(index, token, now, &shared));
            }
            Event::Gone(_) => self.transition(key, now, |entry| entry.reported_gone(now)),
            _ => self.update(key, now, |entry| entry.check(true)),
        }
    }

    /// Fires the timers that are due.
    pub(super) fn tick(&mut self, now: Moment) {
        while let Some(&(_, key)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.update(key, now, |_| ());
        }
    }

    /// When `tick` or `next_call` next has something to do.
    pub(super) fn wake_at(&self) -> Moment {
        self.timers.first().map_or(Moment::NEVER, |(due, _)| *due).min(self.queues.wake_at())
    }

    pub(super) fn next_call(&mut self, now: Moment) -> Option<TicketCall> {
        loop {
            let queue = self.queues.ready(now)?;
            let shared = self.shared.clone();
            let call = if queue.role == Role::Renewals {
                self.gather(queue, self.capabilities.renewals, now, |entry, _, batch| {
                    entry.write_renewals(batch, now);
                })
                .map(TicketCall::Renew)
            } else {
                self.gather(queue, self.capabilities.batch, now, |entry, first_for, batch| {
                    entry.write_requests(batch, first_for, now, &shared);
                })
                .map(TicketCall::Apply)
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
        // A join that is refused is not sent again, so other names need not back off for it.
        let faults = call.batch.iter().zip(&results).map(|(request, result)| {
            let joins = matches!(request.op, Op::Join { .. });
            result.as_ref().err().filter(|error| error.is_outage() || !joins)
        });
        self.end_call(&call, first_if_all(faults), now);
        let shared = self.shared.clone();
        for (key, request, results) in by_entry(&call, &results) {
            self.transition(key, now, |entry| {
                entry.work = SendState::Idle;
                entry.applied(request.op, results, now, &shared)
            });
        }
    }

    pub(super) fn renewed(&mut self, call: Call<Renewal>, results: Vec<Result<bool>>, now: Moment) {
        self.end_call(&call, first_if_all(results.iter().map(|it| it.as_ref().err())), now);
        if results.iter().any(Result::is_err) {
            telemetry::renewal_failed(self.shared.store.kind());
        }
        for (key, renewal, results) in by_entry(&call, &results) {
            self.transition(key, now, |entry| {
                entry.renewal = SendState::Idle;
                entry.renewed(results, renewal, call.sent, now)
            });
        }
    }

    /// Takes the answer to a call that was counted as failed. It counts while the tickets are valid.
    pub(super) fn renewed_late(
        &mut self,
        call: Call<Renewal>,
        results: Vec<Result<bool>>,
        now: Moment,
    ) {
        if results.iter().any(Result::is_ok) {
            self.queues.answered(&call, now);
        }
        for (key, renewal, results) in by_entry(&call, &results) {
            self.transition(key, now, |entry| entry.renewed(results, renewal, call.sent, now));
        }
    }

    /// Fills a batch from a queue, leaving out what no longer needs sending. An entry's tickets
    /// stay together, even if that overfills it.
    fn gather<T>(
        &mut self,
        queue: QueueId,
        most: usize,
        now: Moment,
        write: impl Fn(&mut TicketState, Option<Duration>, &mut Vec<T>),
    ) -> Option<Call<T>> {
        let (mut keys, mut batch) = (Vec::new(), Vec::new());
        let most = self.queues.batch_size(queue, most);
        while batch.len() < most
            && let Some(key) = self.queues.pop(queue)
        {
            let waiter = self.entries.get(&key).filter(|entry| entry.place().is_some());
            let first_for = waiter.and_then(|it| self.waiters.first_for(it.name(), key, now));
            self.update(key, now, |entry| {
                write(entry, first_for, &mut batch);
                let is_sent = batch.len() > keys.len();
                *entry.send_state(queue.role) =
                    if is_sent { SendState::InFlight } else { SendState::Idle };
                keys.resize(batch.len(), key);
            });
        }
        self.queues.start_call(queue, (keys, batch), now)
    }

    fn end_call<T>(&mut self, call: &Call<T>, failure: Option<&Error>, now: Moment) {
        let is_first_failure = self.queues.end_call(call, failure, now);
        if let Some(error) = failure.filter(|_| is_first_failure) {
            tracing::warn!(%error, about = ?call.queue.role, "a request to the store failed");
        }
    }

    fn take_ids(&mut self, count: u32) -> TicketId {
        let next = self.next_id.plus(count as usize);
        std::mem::replace(&mut self.next_id, next)
    }

    fn enqueue(&mut self, caller: Caller, now: Moment) {
        let request = &caller.watch.request;
        let id = self.take_ids(request.permits);
        let first = request.ticket(id, lease::capped(self.shared.lease, request.expire_after));
        caller.watch.set_key(id.serial);
        self.insert(id.serial, TicketState::joining(&self.shared, first, caller, now), now);
    }

    /// Queues a waiter afresh, unless it keeps losing its place to a store that is up but slow.
    fn requeue(&mut self, mut caller: Caller, shard: u32, now: Moment) {
        let request = &caller.watch.request;
        let terms = self.shared.terms(lease::capped(self.shared.lease, request.expire_after));
        let answered_at = self.queues.answered_at(QueueId { role: Role::Tickets, shard });
        let is_up = now < answered_at + terms.length() * 2;
        match terms.check_round_trip(self.shared.round_trip()) {
            Err(error) if is_up && caller.slow_turns + 1 == ATTEMPTS => {
                return caller.watch.end(Ending::Failed(error));
            }
            Err(_) if is_up => caller.slow_turns += 1,
            _ => caller.slow_turns = 0,
        }
        tracing::debug!(name = %caller.watch.request.name, "lost its place, and queues afresh");
        self.enqueue(caller, now);
    }

    fn insert(&mut self, key: u64, entry: TicketState, now: Moment) {
        self.entries.insert(key, Box::new(entry));
        self.update(key, now, |_| ());
    }

    /// Answers at once if the watch's ticket no longer holds.
    fn change_holder(
        &mut self,
        watch: &TicketWatch,
        ack: Ack,
        now: Moment,
        change: impl FnOnce(&mut TicketState, Ack),
    ) {
        self.update(watch.key(), now, |_| ());
        match self.entries.get(&watch.key()) {
            Some(entry) if entry.holds() => self.update(watch.key(), now, |it| change(it, ack)),
            _ => drop(ack.send(watch.cut_short(watch.ending().unwrap_or(Ending::Closed)))),
        }
    }

    fn update_all(&mut self, now: Moment, change: impl Fn(&mut TicketState)) {
        for key in self.entries.keys().copied().collect::<Vec<_>>() {
            self.update(key, now, &change);
        }
    }

    fn update(&mut self, key: u64, now: Moment, change: impl FnOnce(&mut TicketState)) {
        self.transition(key, now, |entry| {
            change(entry);
            FollowUp::None
        });
    }

    /// The one way in which an entry changes: expire it, change it, and schedule what it needs.
    fn transition(
        &mut self,
        key: u64,
        now: Moment,
        change: impl FnOnce(&mut TicketState) -> FollowUp,
    ) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let shard = entry.shard;
        let queue = |role| QueueId { role, shard };
        let follow_ups = [entry.expire(now), change(entry)];
        if entry.patience_ends() <= now {
            entry.lose_patience(self.queues.answered_at(queue(Role::Tickets)), now);
        }

        let places = [entry.filed_at, entry.place()];
        entry.filed_at = places[1];
        let firsts = match places[0] == places[1] {
            true => [None; 2],
            false => self.waiters.relocate(entry.name(), key, places, now),
        };

        let mut timer = entry.deadline().min(entry.patience_ends());
        for (role, due) in [(Role::Tickets, entry.work_at()), (Role::Renewals, entry.renew_at())] {
            match entry.send_state(role) {
                state @ SendState::Idle if due <= now => {
                    *state = SendState::Queued;
                    self.queues.push(queue(role), key);
                }
                SendState::Idle => timer = timer.min(due),
                SendState::Queued | SendState::InFlight => {}
            }
        }
        if entry.is_done() {
            timer = Moment::NEVER;
        }
        if timer != entry.timer {
            self.timers.remove(&(std::mem::replace(&mut entry.timer, timer), key));
            if timer != Moment::NEVER {
                self.timers.insert((timer, key));
            }
        }
        if entry.is_done() {
            self.entries.remove(&key);
        }

        self.follow_first(firsts);
        for follow_up in follow_ups {
            match follow_up {
                FollowUp::None => {}
                FollowUp::Requeue(caller) => self.requeue(caller, shard, now),
                FollowUp::Remove(first, count) => self.remove(*first, count, None, now),
            }
        }
    }

    /// Has a name's first waiter poll, if its store wants to know and has not been told. The poll
    /// is queued directly, since a chain of waiters that expire must not recurse.
    fn follow_first(&mut self, [before, after]: [Option<u64>; 2]) {
        if let Some(former) =
            before.filter(|_| before != after).and_then(|it| self.entries.get_mut(&it))
        {
            former.sent_as_first = false;
        }
        if let Some(key) = after
            && let Some(first) = self.entries.get_mut(&key)
            && first.became_first()
            && first.work == SendState::Idle
        {
            first.work = SendState::Queued;
            self.queues.push(QueueId { role: Role::Tickets, shard: first.shard }, key);
        }
    }
}

/// Each entry of a call, with its first request and all of its results.
fn by_entry<'a, R, T>(
    call: &'a Call<R>,
    results: &'a [T],
) -> impl Iterator<Item = (u64, &'a R, &'a [T])> {
    call.keys.chunk_by(u64::eq).scan(0, move |next, keys| {
        let start = std::mem::replace(next, *next + keys.len());
        Some((keys[0], call.batch.get(start)?, results.get(start..*next)?))
    })
}
