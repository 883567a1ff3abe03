//! The life of one request's tickets on the client: a state machine with the time passed in.
//!
//! One invariant makes late and repeated messages harmless: **an id is trusted only while its
//! lease has never lapsed here**, counting from the first time its join was sent. Until then the
//! store cannot have expired it, so whatever is said of the id is about one and the same ticket.
//! After that the id is only ever used to leave, and a waiter queues afresh under a new one.

mod replies;

use std::sync::Arc;
use std::time::Duration;

use super::send_queue::Role;
use super::shared::{Ack, Shared, Work};
use super::watch::{Ending, TicketWatch};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::lease::Terms;
use crate::base::name::Name;
use crate::base::ticket::{Detached, Ticket, TicketId};
use crate::base::timeout::{PATIENCE, no_answer};
use crate::base::token::Token;
use crate::store::{Op, Renewal, Request};

pub(super) struct TicketState {
    /// One, or one for each permit, with its token once the store has granted it. They join, are
    /// renewed and leave together, and the loss of one is the loss of all.
    tickets: Box<[(Arc<Ticket>, Option<Token>)]>,
    pub shard: u32,
    /// Where its request and its renewal are. It has one of each at most.
    pub work: SendState,
    pub renewal: SendState,
    /// When the table will look at it next.
    pub timer: Moment,
    /// The [`place`](Self::place) at which the table has it among the waiters.
    pub filed_at: Option<Token>,
    /// Its last request told the store that it is the first waiter for its name.
    pub sent_as_first: bool,
    /// `None` once the ticket is leaving.
    caller: Option<Caller>,
    phase: Phase,
    terms: Terms,
    /// When the join was first sent, or `NEVER`.
    first_sent: Moment,
    valid_until: Moment,
    renew_at: Moment,
    /// Since when a caller that does not wait out an outage has been waiting, or `NEVER`.
    asked_at: Moment,
    /// The time of a grant that followed a long wait, until the store has been told. Else `NEVER`.
    granted_at: Moment,
    /// Attempts at the current request that failed, and so may have applied.
    failures: u8,
    /// The cause of the last of those that was not a mere timeout.
    outage: Option<Error>,
    /// Its holder has let go, so no work runs under it any more.
    released: bool,
    /// No leave is sent before this, since work may still run under permits that are not lost.
    leave_at: Moment,
    /// The first of the tickets to which it may have moved.
    detached_as: Option<Box<Ticket>>,
    /// Who waits to hear that the leave, downgrade or detach is done.
    ack: Option<Ack>,
}

/// Whom a ticket serves. It moves to a new ticket if a waiter has to queue afresh. However the
/// driver stops, dropping this tells the caller.
pub(super) struct Caller {
    pub watch: Arc<TicketWatch>,
    /// How often in a row it has lost its place because the store is slow.
    pub slow_turns: u8,
    resumes: Option<Box<Detached>>,
    _work: Work,
}

impl Caller {
    pub(super) fn new(watch: Arc<TicketWatch>, resumes: Option<Detached>, _work: Work) -> Self {
        Self { watch, slow_turns: 0, resumes: resumes.map(Box::new), _work }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.watch.end(Ending::Closed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SendState {
    Idle,
    Queued,
    InFlight,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// `poll_at` is set if an event has overtaken the join's reply.
    Joining {
        poll_at: Moment,
    },
    Waiting {
        poll_at: Moment,
        place: Option<Token>,
    },
    /// Granted with too little lease left, so it is renewed before the caller hears.
    Granted,
    Held {
        ends_at: Moment,
        downgrade: bool,
    },
    /// On its way to a detached id, and so no longer renewed. A downgrade that is still
    /// owed goes first, since a move keeps the ticket's kind.
    Detaching {
        downgrade: bool,
    },
    /// It has arrived, and is kept only until the caller has its handle.
    Detached,
    /// `stored`: the store is known to have taken the ticket.
    Leaving {
        give_up_at: Moment,
        stored: bool,
    },
    Done,
}

/// What the table must do besides rescheduling the entry.
#[must_use]
pub(super) enum FollowUp {
    None,
    Requeue(Caller),
    /// The first of so many tickets, under the id that they may have moved to.
    Remove(Box<Ticket>, usize),
}

impl TicketState {
    pub(super) fn joining(shared: &Shared, first: Ticket, caller: Caller, now: Moment) -> Self {
        let request = &caller.watch.request;
        let asked_at = if request.waits() { Moment::NEVER } else { now };
        let leaving = Self::leaving(shared, first, request.permits as usize, None, now);
        let phase = Phase::Joining { poll_at: Moment::NEVER };
        Self { caller: Some(caller), phase, asked_at, ..leaving }
    }

    /// Tickets that serve nobody, and may not be in the store.
    pub(super) fn leaving(
        shared: &Shared,
        first: Ticket,
        count: usize,
        ack: Option<Ack>,
        now: Moment,
    ) -> Self {
        let terms = shared.terms(first.lease);
        Self {
            shard: shared.store.shard(&first.name),
            tickets: first.run_of(count).map(|ticket| (ticket, None)).collect(),
            work: SendState::Idle,
            renewal: SendState::Idle,
            timer: Moment::NEVER,
            filed_at: None,
            sent_as_first: false,
            caller: None,
            phase: Phase::Leaving { give_up_at: now + terms.length(), stored: false },
            terms,
            first_sent: Moment::NEVER,
            valid_until: Moment::NEVER,
            renew_at: Moment::NEVER,
            asked_at: if ack.is_some() { now } else { Moment::NEVER },
            granted_at: Moment::NEVER,
            failures: 0,
            outage: None,
            released: ack.is_some(),
            leave_at: Moment::ZERO,
            detached_as: None,
            ack,
        }
    }

    fn first(&self) -> &Ticket {
        &self.tickets[0].0
    }

    pub(super) fn name(&self) -> &Name {
        &self.first().name
    }

    pub(super) fn index_of(&self, id: TicketId) -> Option<usize> {
        self.tickets.iter().position(|(ticket, _)| ticket.id == id)
    }

    fn tokens(&self) -> Vec<Token> {
        self.tickets.iter().filter_map(|(_, token)| *token).collect()
    }

    fn waits(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| caller.watch.request.waits())
    }

    pub(super) fn holds(&self) -> bool {
        matches!(self.phase, Phase::Held { .. } | Phase::Detaching { .. } | Phase::Detached)
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// A waiter's order among this client's. It is last until the store has said otherwise.
    pub(super) fn place(&self) -> Option<Token> {
        match self.phase {
            Phase::Joining { .. } if self.waits() => Some(Token::MAX),
            Phase::Waiting { place, .. } => Some(place.unwrap_or(Token::MAX)),
            _ => None,
        }
    }

    pub(super) fn send_state(&mut self, role: Role) -> &mut SendState {
        if role == Role::Renewals { &mut self.renewal } else { &mut self.work }
    }

    /// When it next needs a request sent.
    pub(super) fn work_at(&self) -> Moment {
        match self.phase {
            Phase::Joining { .. } | Phase::Detaching { .. } => Moment::ZERO,
            Phase::Leaving { .. } => self.leave_at,
            Phase::Held { downgrade: true, .. } => Moment::ZERO,
            Phase::Waiting { poll_at, .. } => poll_at,
            Phase::Granted | Phase::Held { .. } | Phase::Detached | Phase::Done => Moment::NEVER,
        }
    }

    /// When it next needs renewing.
    pub(super) fn renew_at(&self) -> Moment {
        if self.is_renewed() { self.renew_at } else { Moment::NEVER }
    }

    fn is_renewed(&self) -> bool {
        matches!(self.phase, Phase::Waiting { .. } | Phase::Granted | Phase::Held { .. })
    }

    /// When its present phase runs out.
    pub(super) fn deadline(&self) -> Moment {
        match self.phase {
            Phase::Held { ends_at, .. } => self.valid_until.min(ends_at),
            Phase::Leaving { give_up_at, .. } => give_up_at,
            Phase::Detached | Phase::Done => Moment::NEVER,
            _ => self.valid_until,
        }
    }

    /// Applies the deadline. Every other input comes after this, so overdue news is discarded.
    pub(super) fn expire(&mut self, now: Moment) -> FollowUp {
        if now < self.deadline() {
            return FollowUp::None;
        }
        if let Phase::Leaving { .. } = self.phase {
            self.finish(Err(Error::unreachable("the release was not confirmed within a lease")));
            return FollowUp::None;
        }
        self.lose(Ending::Lapsed, now)
    }

    pub(super) fn patience_ends(&self) -> Moment {
        self.asked_at + PATIENCE
    }

    /// Reports an outage to the caller, unless it has only waited behind calls that were answered.
    pub(super) fn lose_patience(&mut self, answered_at: Moment, now: Moment) {
        if self.failures == 0 && self.work != SendState::Idle && now < answered_at + PATIENCE {
            self.asked_at = answered_at;
            return;
        }
        let cause = self.outage.take().filter(|_| self.failures > 0);
        let error = cause.unwrap_or_else(|| no_answer(PATIENCE));
        if self.ack.is_some() {
            self.acknowledge(Err(error));
        } else {
            self.abandon(Ending::Failed(error), now);
            self.asked_at = Moment::NEVER;
        }
    }

    /// Adds the requests to send now, if any are still due.
    pub(super) fn write_requests(
        &mut self,
        batch: &mut Vec<Request>,
        first_for: Option<Duration>,
        now: Moment,
        shared: &Shared,
    ) {
        if now < self.work_at() {
            return;
        }
        self.sent_as_first = first_for.is_some();
        if matches!(self.phase, Phase::Joining { .. }) && self.first_sent == Moment::NEVER {
            self.first_sent = now;
            self.start_lease(shared);
        }
        let tickets = self.tickets.iter().map(|(ticket, _)| ticket.clone());
        let resumes = self.caller.as_ref().and_then(|caller| caller.resumes.as_ref());
        let op = match (self.phase, resumes, &self.detached_as) {
            (Phase::Joining { .. }, Some(from), _) => {
                return batch.extend(moves(from.id, &from.tokens, tickets));
            }
            (Phase::Detaching { downgrade: false }, _, Some(to)) => {
                let to = Ticket::clone(to).run_of(self.tickets.len());
                return batch.extend(moves(self.first().id, &self.tokens(), to));
            }
            (Phase::Joining { .. }, ..) => Op::Join { wait: self.waits() },
            (Phase::Waiting { place, .. }, ..) => {
                self.phase = Phase::Waiting { poll_at: Moment::NEVER, place };
                Op::Poll
            }
            (Phase::Held { .. } | Phase::Detaching { downgrade: true }, ..) => Op::Downgrade,
            (Phase::Leaving { .. }, ..) => Op::Leave,
            _ => return,
        };
        batch.extend(tickets.map(|ticket| Request {
            ticket,
            op,
            first_for,
            group: self.tickets.len(),
        }));
    }

    /// Adds the renewals to send now, if they are still due.
    pub(super) fn write_renewals(&mut self, batch: &mut Vec<Renewal>, now: Moment) {
        if now < self.renew_at() {
            return;
        }
        self.renew_at = Moment::NEVER;
        let ends_at =
            if let Phase::Held { ends_at, .. } = self.phase { ends_at } else { Moment::NEVER };
        let lease = self.terms.renewal(now, ends_at);
        let waited =
            (self.granted_at != Moment::NEVER).then(|| self.granted_at.since(self.first_sent));
        let tickets = self.tickets.iter().cloned();
        batch.extend(tickets.map(|(ticket, token)| Renewal { ticket, lease, token, waited }));
    }

    /// Asks the store about the ticket soon. A holder asks only if `holders_too`.
    pub(super) fn check(&mut self, holders_too: bool) {
        match &mut self.phase {
            Phase::Joining { poll_at } | Phase::Waiting { poll_at, .. } => *poll_at = Moment::ZERO,
            _ if holders_too => self.renew_at = Moment::ZERO,
            _ => {}
        }
    }

    /// Answers whether that calls for a poll.
    pub(super) fn became_first(&mut self) -> bool {
        let polls =
            !self.sent_as_first && matches!(self.phase, Phase::Waiting { place: Some(_), .. });
        if polls {
            self.check(false);
        }
        polls
    }

    pub(super) fn leave(&mut self, ack: Ack, now: Moment) {
        self.released = self.holds();
        self.abandon(Ending::Released, now);
        self.await_answer(ack, now);
        if self.is_done() {
            self.acknowledge(Ok(()));
        }
    }

    /// Frees the permits that were kept for a lost holder to stop in.
    pub(super) fn leave_now(&mut self) {
        self.leave_at = Moment::ZERO;
    }

    pub(super) fn downgrade(&mut self, ack: Ack, now: Moment) {
        if let Phase::Held { downgrade, .. } = &mut self.phase {
            *downgrade = true;
            self.await_answer(ack, now);
        }
    }

    pub(super) fn detach(&mut self, to: Box<Ticket>, ack: Ack, now: Moment) {
        let Some(Caller { watch, .. }) = &self.caller else { return };
        // Its rights end first, since the new lease may be shorter than what is left of this one.
        if let Err(error) = watch.detach(self.tokens()) {
            return drop(ack.send(Err(error)));
        }
        // A writer that still waits for its downgrade has no rights left to give up.
        self.acknowledge(Ok(()));
        let downgrade = matches!(self.phase, Phase::Held { downgrade: true, .. });
        (self.phase, self.detached_as) = (Phase::Detaching { downgrade }, Some(to));
        self.await_answer(ack, now);
    }

    /// Ends the caller's watch, and starts to leave.
    pub(super) fn abandon(&mut self, ending: Ending, now: Moment) {
        let Some(Caller { watch, .. }) = &self.caller else { return };
        watch.end(ending.clone());
        if let Some(ack) = self.ack.take() {
            let _ = ack.send(watch.cut_short(ending));
        }
        self.start_leaving(now);
    }

    /// A holder is told. A waiter has lost only its place.
    fn lose(&mut self, ending: Ending, now: Moment) -> FollowUp {
        let resumes = self.caller.as_ref().is_some_and(|caller| caller.resumes.is_some());
        // A resume that lapses has learnt nothing: the lock may still be detached.
        if self.holds() || (resumes && matches!(ending, Ending::Removed)) {
            self.abandon(ending, now);
        } else if self.waits() {
            return self.start_leaving(now).map_or(FollowUp::None, FollowUp::Requeue);
        } else {
            let error = Error::unreachable("the ticket was gone before its grant was confirmed");
            self.abandon(Ending::Failed(error), now);
        }
        FollowUp::None
    }

    fn start_leaving(&mut self, now: Moment) -> Option<Caller> {
        (self.failures, self.asked_at) = (0, Moment::NEVER);
        self.phase = if self.first_sent == Moment::NEVER {
            Phase::Done
        } else {
            let stored = !matches!(self.phase, Phase::Joining { .. });
            // If it has moved, nobody has its handle, and it outlasts our own lease.
            let moved_until = self.detached_as.as_ref().map_or(now, |to| now + to.lease);
            Phase::Leaving { give_up_at: self.terms.expired_by(now).max(moved_until), stored }
        };
        self.caller.take()
    }

    /// Called again at the join's answer, which may have come from a session with other terms.
    fn start_lease(&mut self, shared: &Shared) {
        let lease = self.first().lease;
        self.terms = shared.terms(lease);
        self.valid_until = self.terms.valid_until(self.first_sent, lease);
        self.renew_at = self.terms.renew_at(self.first_sent);
    }

    fn await_answer(&mut self, ack: Ack, now: Moment) {
        // Those of a leave that was already under way still count: one may have applied.
        if self.caller.is_some() {
            self.failures = 0;
        }
        (self.ack, self.asked_at) = (Some(ack), now);
    }

    pub(super) fn finish(&mut self, outcome: Result<()>) {
        self.phase = Phase::Done;
        self.acknowledge(outcome);
    }

    fn acknowledge(&mut self, outcome: Result<()>) {
        self.asked_at = Moment::NEVER;
        if let Some(ack) = self.ack.take() {
            // The caller may have stopped listening.
            let _ = ack.send(outcome);
        }
    }
}

/// The requests by which the tickets from `from` on, which hold with `tokens`, become `to`.
pub(super) fn moves(
    from: TicketId,
    tokens: &[Token],
    to: impl Iterator<Item = Arc<Ticket>>,
) -> impl Iterator<Item = Request> {
    to.zip(tokens).enumerate().map(move |(index, (ticket, &token))| Request {
        ticket,
        op: Op::Move { from: from.plus(index), token },
        first_for: None,
        group: tokens.len(),
    })
}
