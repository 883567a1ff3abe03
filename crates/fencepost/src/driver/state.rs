//! The life of one ticket on the client: a state machine with the time passed in.
//!
//! One invariant makes late and repeated messages harmless: **an id is trusted only while its
//! lease has never lapsed here**, counting from the first time its join was sent. Until then the
//! store cannot have expired it, so whatever is said of the id is about one and the same ticket.
//! After that the id is only ever used to leave, and a waiter queues afresh under a new one.

use std::sync::Arc;
use std::time::Duration;

use super::watch::{Ending, Link};
use super::{ATTEMPTS, Ack};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::lease::Terms;
use crate::base::ticket::Ticket;
use crate::base::token::Token;
use crate::store::{Op, Renewal, Request, Standing};

/// The most by which a poll is brought forward to share a batch.
const POLL_SLACK: Duration = Duration::from_millis(32);

pub(super) struct Entry {
    pub ticket: Arc<Ticket>,
    pub shard: u32,
    /// Where its request and its renewal are. It has one of each at most.
    pub work: Stage,
    pub renewal: Stage,
    /// When the book will look at it next.
    pub timer: Moment,
    /// `None` once the ticket is leaving.
    caller: Option<Caller>,
    phase: Phase,
    terms: Terms,
    /// When the join was first sent, or `NEVER`.
    first_sent: Moment,
    valid_until: Moment,
    renew_at: Moment,
    /// Attempts at the current request that failed, and so may have applied.
    failures: u8,
    /// Its holder has let go, so no work runs under it any more.
    released: bool,
    /// Who waits to hear that the leave or downgrade is done.
    ack: Option<Ack>,
}

/// Whom a ticket serves. It moves to a new ticket if a waiter has to queue afresh.
pub(super) struct Caller {
    pub link: Link,
    pub wait: bool,
    pub expire_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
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
    },
    /// Granted with too little lease left, so it is renewed before the caller hears.
    Granted {
        token: Token,
    },
    Held {
        token: Token,
        ends_at: Moment,
        downgrade: bool,
    },
    /// `stored`: the store is known to have taken the ticket.
    Leaving {
        give_up_at: Moment,
        stored: bool,
    },
    Done,
}

/// What the book must do besides rescheduling the entry.
#[must_use]
pub(super) enum Sequel {
    None,
    Rejoin(Caller),
    LeaveRevoked,
}

impl Entry {
    pub(super) fn new(ticket: Ticket, shard: u32, caller: Caller, terms: Terms) -> Self {
        caller.link.slot.set_serial(ticket.id.serial);
        let phase = Phase::Joining { poll_at: Moment::NEVER };
        Self { caller: Some(caller), phase, ..Self::leaving(ticket, shard, terms, Moment::ZERO) }
    }

    /// A ticket that serves nobody, and may not be in the store.
    pub(super) fn leaving(ticket: Ticket, shard: u32, terms: Terms, now: Moment) -> Self {
        Self {
            ticket: Arc::new(ticket),
            shard,
            work: Stage::Idle,
            renewal: Stage::Idle,
            timer: Moment::NEVER,
            caller: None,
            phase: Phase::Leaving { give_up_at: now + terms.length(), stored: false },
            terms,
            first_sent: Moment::NEVER,
            valid_until: Moment::NEVER,
            renew_at: Moment::NEVER,
            failures: 0,
            released: false,
            ack: None,
        }
    }

    pub(super) fn holds(&self) -> bool {
        matches!(self.phase, Phase::Held { .. })
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// When it next needs a request sent.
    pub(super) fn work_at(&self) -> Moment {
        match self.phase {
            Phase::Joining { .. } | Phase::Leaving { .. } => Moment::ZERO,
            Phase::Held { downgrade: true, .. } => Moment::ZERO,
            Phase::Waiting { poll_at } => poll_at,
            Phase::Granted { .. } | Phase::Held { .. } | Phase::Done => Moment::NEVER,
        }
    }

    /// When it next needs renewing.
    pub(super) fn renew_at(&self) -> Moment {
        match self.phase {
            Phase::Waiting { .. } | Phase::Granted { .. } | Phase::Held { .. } => self.renew_at,
            Phase::Joining { .. } | Phase::Leaving { .. } | Phase::Done => Moment::NEVER,
        }
    }

    /// When its present phase runs out.
    pub(super) fn deadline(&self) -> Moment {
        match self.phase {
            Phase::Held { ends_at, .. } => self.valid_until.min(ends_at),
            Phase::Leaving { give_up_at, .. } => give_up_at,
            _ => self.valid_until,
        }
    }

    /// Applies the deadline. Every other input comes after this, so overdue news is discarded.
    pub(super) fn expire(&mut self, now: Moment) -> Sequel {
        if now < self.deadline() {
            return Sequel::None;
        }
        if let Phase::Leaving { .. } = self.phase {
            self.finish(Err(Error::unreachable("the release was not confirmed within a lease")));
            return Sequel::None;
        }
        self.lose(Ending::Lapsed, now)
    }

    /// The request to send now, if one is still due.
    pub(super) fn request(&mut self, now: Moment, terms: Terms) -> Option<Request> {
        if now < self.work_at() {
            return None;
        }
        let op = match &mut self.phase {
            Phase::Joining { .. } => {
                if self.first_sent == Moment::NEVER {
                    self.first_sent = now;
                    self.start_lease(terms);
                }
                Op::Join { wait: self.caller.as_ref()?.wait }
            }
            Phase::Waiting { poll_at } => {
                *poll_at = Moment::NEVER;
                Op::Poll
            }
            Phase::Held { .. } => Op::Downgrade,
            Phase::Leaving { .. } => Op::Leave,
            Phase::Granted { .. } | Phase::Done => return None,
        };
        Some(Request { ticket: self.ticket.clone(), op, first_for: None })
    }

    /// The renewal to send now, if one is still due.
    pub(super) fn next_renewal(&mut self, now: Moment) -> Option<Renewal> {
        if now < self.renew_at() {
            return None;
        }
        self.renew_at = Moment::NEVER;
        let (token, ends_at) = match self.phase {
            Phase::Held { token, ends_at, .. } => (Some(token), ends_at),
            Phase::Granted { token } => (Some(token), Moment::NEVER),
            _ => (None, Moment::NEVER),
        };
        let lease = self.terms.renewal(now, ends_at);
        Some(Renewal { ticket: self.ticket.clone(), lease, token, waited: None })
    }

    pub(super) fn answered(
        &mut self,
        op: Op,
        standing: Standing,
        now: Moment,
        terms: Terms,
    ) -> Sequel {
        let resent = std::mem::take(&mut self.failures) > 0;
        match (self.phase, op, standing) {
            (Phase::Leaving { .. }, Op::Leave, Standing::Gone) => {
                let lost = Error::lost(&self.ticket.name, Ending::Removed.cause());
                // An earlier attempt may be what removed it.
                self.finish(if resent { Ok(()) } else { Err(lost) });
                if self.released {
                    return Sequel::LeaveRevoked;
                }
            }
            (Phase::Leaving { .. }, Op::Leave, _) => self.finish(Ok(())),
            (Phase::Leaving { .. } | Phase::Done, ..) => {}
            (Phase::Joining { .. }, _, Standing::Busy) => {
                self.abandon(Ending::Busy, now);
                // Only an earlier attempt that is still on its way could have stored it.
                if !resent {
                    self.finish(Ok(()));
                }
            }
            (_, _, Standing::Gone | Standing::Left | Standing::Busy) => return self.removed(now),
            (Phase::Held { token, ends_at, .. }, Op::Downgrade, _) => {
                self.phase = Phase::Held { token, ends_at, downgrade: false };
                self.acknowledge(Ok(()));
            }
            (_, _, Standing::Held(token)) => self.granted(token, now, terms),
            (
                Phase::Joining { poll_at } | Phase::Waiting { poll_at },
                _,
                Standing::Waiting { recheck, .. },
            ) => {
                if let Phase::Joining { .. } = self.phase {
                    self.start_lease(terms);
                }
                self.tell_queued(Ok(()));
                let recheck = recheck.max(Duration::from_millis(1));
                let due = (now + recheck).aligned(POLL_SLACK.min(recheck / 2));
                self.phase = Phase::Waiting { poll_at: poll_at.min(due) };
            }
            // The grant's event has overtaken this reply.
            (Phase::Granted { .. } | Phase::Held { .. }, _, Standing::Waiting { .. }) => {}
        }
        Sequel::None
    }

    pub(super) fn failed(&mut self, op: Op, error: Error, now: Moment) {
        // A failure of the request before a leave says nothing about the leave.
        if matches!(self.phase, Phase::Leaving { .. }) && op != Op::Leave {
            return;
        }
        self.failures = self.failures.saturating_add(1);
        let persists = !error.is_outage() || self.failures >= ATTEMPTS;
        match &mut self.phase {
            Phase::Leaving { stored: false, .. } if !error.is_outage() => {
                self.finish(Err(error));
            }
            Phase::Leaving { .. } | Phase::Held { .. } if persists => self.acknowledge(Err(error)),
            Phase::Joining { .. } | Phase::Waiting { .. } => {
                let waits = self.caller.as_ref().is_some_and(|caller| caller.wait);
                if !error.is_outage() || (persists && !waits) {
                    return self.abandon(Ending::Failed(error), now);
                }
                self.tell_queued(Err(error));
                if let Phase::Waiting { poll_at } = &mut self.phase {
                    *poll_at = Moment::ZERO;
                }
            }
            _ => {}
        }
    }

    /// Takes the outcome of a renewal for `lease` that was sent at `sent`.
    pub(super) fn renewed(
        &mut self,
        outcome: Result<bool>,
        (sent, lease): (Moment, Duration),
        now: Moment,
    ) -> Sequel {
        let Some(caller) = &self.caller else { return Sequel::None };
        match outcome {
            Err(_) => self.renew_at = Moment::ZERO,
            Ok(false) => return self.removed(now),
            Ok(true) => {
                self.valid_until = self.valid_until.max(self.terms.valid_until(sent, lease));
                self.renew_at = self.renew_at.min(self.terms.renew_at(sent));
                if !caller.link.slot.extend(self.valid_until) {
                    // The slot ended first, and keeps its own reason. A leave may be on its way.
                    self.abandon(Ending::Lapsed, now);
                } else if let Phase::Granted { token } = self.phase {
                    self.granted(token, now, self.terms);
                }
            }
        }
        Sequel::None
    }

    pub(super) fn granted(&mut self, token: Token, now: Moment, terms: Terms) {
        match self.phase {
            Phase::Joining { .. } if self.first_sent != Moment::NEVER => self.start_lease(terms),
            Phase::Waiting { .. } | Phase::Granted { .. } => {}
            _ => return,
        }
        let Some(caller) = &self.caller else { return };
        self.phase = if self.terms.is_fresh(now, self.valid_until) {
            let ends_at = caller.expire_after.map_or(Moment::NEVER, |cap| now + cap);
            caller.link.slot.grant(token, self.valid_until, ends_at);
            Phase::Held { token, ends_at, downgrade: false }
        } else {
            Phase::Granted { token }
        };
    }

    /// Asks the store about the ticket soon. A holder asks only if `holders_too`.
    pub(super) fn check(&mut self, holders_too: bool) {
        match &mut self.phase {
            Phase::Joining { poll_at } | Phase::Waiting { poll_at } => *poll_at = Moment::ZERO,
            _ if holders_too => self.renew_at = Moment::ZERO,
            _ => {}
        }
    }

    pub(super) fn removed(&mut self, now: Moment) -> Sequel {
        if let Some(caller) = self.caller.as_ref().filter(|_| self.holds()) {
            caller.link.slot.set_removed(self.ticket.clone());
        }
        self.lose(Ending::Removed, now)
    }

    pub(super) fn leave(&mut self, ack: Ack, now: Moment) {
        self.released = self.holds();
        self.abandon(Ending::Released, now);
        self.ack = Some(ack);
        if self.is_done() {
            self.acknowledge(Ok(()));
        }
    }

    pub(super) fn downgrade(&mut self, ack: Ack) {
        if let Phase::Held { downgrade, .. } = &mut self.phase {
            *downgrade = true;
            self.failures = 0;
            self.ack = Some(ack);
        }
    }

    /// Ends the caller's slot, and starts to leave.
    pub(super) fn abandon(&mut self, ending: Ending, now: Moment) {
        if let Some(caller) = self.detach(now) {
            caller.link.slot.end(ending);
        }
    }

    /// A holder is told. A waiter has lost only its place.
    fn lose(&mut self, ending: Ending, now: Moment) -> Sequel {
        let held = self.holds();
        let Some(caller) = self.detach(now) else { return Sequel::None };
        if held {
            caller.link.slot.end(ending);
        } else if caller.wait {
            tracing::debug!(name = %self.ticket.name, "lost its place, and queues afresh");
            return Sequel::Rejoin(caller);
        } else {
            let error = Error::unreachable("the ticket was gone before its grant was confirmed");
            caller.link.slot.end(Ending::Failed(error));
        }
        Sequel::None
    }

    fn detach(&mut self, now: Moment) -> Option<Caller> {
        let caller = self.caller.take()?;
        self.ack = None;
        self.failures = 0;
        self.phase = if self.first_sent == Moment::NEVER {
            Phase::Done
        } else {
            let stored = !matches!(self.phase, Phase::Joining { .. });
            Phase::Leaving { give_up_at: self.terms.expired_by(now), stored }
        };
        Some(caller)
    }

    /// Called again at the join's answer, which may have come from a session with other terms.
    fn start_lease(&mut self, terms: Terms) {
        self.terms = terms;
        self.valid_until = terms.valid_until(self.first_sent, self.ticket.lease);
        self.renew_at = terms.renew_at(self.first_sent);
    }

    fn tell_queued(&self, queued: Result<()>) {
        if let Some(caller) = &self.caller {
            caller.link.slot.set_queued(queued);
        }
    }

    fn finish(&mut self, outcome: Result<()>) {
        self.phase = Phase::Done;
        self.acknowledge(outcome);
    }

    fn acknowledge(&mut self, outcome: Result<()>) {
        if let Some(ack) = self.ack.take() {
            // The caller may have stopped listening.
            let _ = ack.send(outcome);
        }
    }
}
