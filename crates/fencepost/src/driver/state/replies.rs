//! How the state machine takes what the store says.

use std::time::Duration;

use super::{Caller, FollowUp, Phase, TicketState};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::ticket::Ticket;
use crate::base::token::Token;
use crate::driver::shared::{ATTEMPTS, Shared};
use crate::driver::watch::{Ending, report_loss};
use crate::store::{Op, Renewal, Standing};

/// The most by which a poll is brought forward to share a batch.
const POLL_SLACK: Duration = Duration::from_millis(32);
/// A shorter wait is not worth telling from the time held.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl TicketState {
    /// Takes the results of one request for each ticket.
    pub(in crate::driver) fn applied(
        &mut self,
        op: Op,
        results: &[Result<Standing>],
        now: Moment,
        shared: &Shared,
    ) -> FollowUp {
        for ((_, token), result) in self.tickets.iter_mut().zip(results) {
            if let Ok(Standing::Held(granted)) = result {
                token.get_or_insert(*granted);
            }
        }
        // The tickets stand together as the worst of them does.
        let worst = results.iter().min_by_key(|result| match result {
            Err(error) => u8::from(error.is_outage()),
            Ok(Standing::Busy) => 2,
            Ok(Standing::Gone) => 3,
            Ok(Standing::Left | Standing::Waiting { .. }) => 4,
            Ok(Standing::Held(_)) => 5,
        });
        match worst {
            Some(Ok(standing)) => return self.answered(op, *standing, now, shared),
            Some(Err(error)) => self.failed(op, error.clone(), now),
            None => {}
        }
        FollowUp::None
    }

    fn answered(&mut self, op: Op, standing: Standing, now: Moment, shared: &Shared) -> FollowUp {
        let resent = std::mem::take(&mut self.failures) > 0;
        match (self.phase, op, standing) {
            (Phase::Leaving { .. }, Op::Leave, Standing::Gone) => {
                return self.missed(resent, shared);
            }
            (Phase::Leaving { .. }, Op::Leave, _) => self.finish(Ok(())),
            (Phase::Leaving { .. } | Phase::Detached | Phase::Done, ..) => {}
            (Phase::Joining { .. }, _, Standing::Busy) => {
                self.abandon(Ending::Busy, now);
                // Else some permits were free, or an earlier attempt may yet store it.
                if !resent && self.tickets.len() == 1 {
                    self.finish(Ok(()));
                }
            }
            (_, _, Standing::Gone | Standing::Left | Standing::Busy) => return self.removed(now),
            (Phase::Detaching { .. }, Op::Move { .. }, Standing::Held(_)) => {
                self.phase = Phase::Detached;
                self.acknowledge(Ok(()));
            }
            (Phase::Detaching { .. }, Op::Downgrade, _) => {
                self.phase = Phase::Detaching { downgrade: false };
            }
            (Phase::Held { ends_at, .. }, Op::Downgrade, _) => {
                self.phase = Phase::Held { ends_at, downgrade: false };
                self.acknowledge(Ok(()));
            }
            (_, _, Standing::Held(_)) => self.granted(now, shared),
            (
                Phase::Joining { poll_at } | Phase::Waiting { poll_at, .. },
                _,
                Standing::Waiting { recheck, place },
            ) => {
                if let Phase::Joining { .. } = self.phase {
                    self.start_lease(shared);
                }
                self.set_contact(Ok(()));
                let recheck = recheck.max(Duration::from_millis(1));
                let due = (now + recheck).aligned(POLL_SLACK.min(recheck / 2));
                self.phase = Phase::Waiting { poll_at: poll_at.min(due), place };
            }
            // The grant's event has overtaken this reply.
            (Phase::Granted | Phase::Held { .. } | Phase::Detaching { .. }, ..) => {}
        }
        FollowUp::None
    }

    /// A leave has found nothing. The tickets may be there under another id.
    fn missed(&mut self, resent: bool, shared: &Shared) -> FollowUp {
        let moved = self.detached_as.take();
        // An earlier attempt may be what removed it.
        if resent || moved.is_some() {
            self.finish(Ok(()));
        } else {
            if self.released {
                report_loss(shared, self.name(), self.first().kind, &Ending::Removed, None);
            }
            let lost = Error::lost(self.name(), Ending::Removed.cause());
            self.finish(Err(lost.about(shared.namespace.strip(self.name()))));
        }
        let revoked = || Box::new(Ticket { id: self.first().id.revoked(), ..self.first().clone() });
        let other = moved.or_else(|| self.released.then(revoked));
        other.map_or(FollowUp::None, |first| FollowUp::Remove(first, self.tickets.len()))
    }

    fn failed(&mut self, op: Op, error: Error, now: Moment) {
        // A failure of the request before a leave says nothing about the leave.
        if matches!(self.phase, Phase::Leaving { .. }) && op != Op::Leave {
            return;
        }
        self.outage.take_if(|_| self.failures == 0);
        let error = error.or_cause(&mut self.outage);
        self.failures = self.failures.saturating_add(1);
        let persists = !error.is_outage() || self.failures >= ATTEMPTS;
        match self.phase {
            Phase::Leaving { stored: false, .. } if !error.is_outage() => self.finish(Err(error)),
            Phase::Leaving { .. } | Phase::Held { .. } | Phase::Detaching { .. } if persists => {
                self.acknowledge(Err(error));
            }
            Phase::Joining { .. } | Phase::Waiting { .. } => {
                if !error.is_outage() || (persists && !self.waits()) {
                    return self.abandon(Ending::Failed(error), now);
                }
                self.set_contact(Err(error));
                if let Phase::Waiting { poll_at, .. } = &mut self.phase {
                    *poll_at = Moment::ZERO;
                }
            }
            _ => {}
        }
    }

    /// Takes the results of renewals like this one, which were sent at `sent`.
    pub(in crate::driver) fn renewed(
        &mut self,
        results: &[Result<bool>],
        renewal: &Renewal,
        sent: Moment,
        now: Moment,
    ) -> FollowUp {
        let Some(Caller { watch, .. }) = self.caller.as_ref().filter(|_| self.is_renewed()) else {
            return FollowUp::None;
        };
        if results.iter().any(|result| matches!(result, Ok(false))) {
            return self.removed(now);
        }
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            watch.renewal_failed(error.clone());
            self.renew_at = Moment::ZERO;
            return FollowUp::None;
        }
        self.valid_until = self.valid_until.max(self.terms.valid_until(sent, renewal.lease));
        self.renew_at = self.renew_at.min(self.terms.renew_at(sent));
        if renewal.waited.is_some() {
            self.granted_at = Moment::NEVER;
        }
        if !watch.extend(self.valid_until) {
            // The watch ended first, and keeps its own reason. A leave may be on its way.
            self.abandon(Ending::Lapsed, now);
        } else if let Phase::Granted = self.phase {
            self.hand_over(now);
        }
        FollowUp::None
    }

    /// Takes the news that one of its tickets is granted.
    pub(in crate::driver) fn announced(
        &mut self,
        index: usize,
        token: Token,
        now: Moment,
        shared: &Shared,
    ) {
        if self.first_sent != Moment::NEVER {
            self.tickets[index].1.get_or_insert(token);
            self.granted(now, shared);
        }
        // Such a store may announce no more than one.
        if let Phase::Waiting { place: Some(_), .. } = self.phase {
            self.check(false);
        }
    }

    pub(in crate::driver) fn reported_gone(&mut self, now: Moment) -> FollowUp {
        match self.phase {
            Phase::Detaching { .. } | Phase::Detached => FollowUp::None,
            _ => self.removed(now),
        }
    }

    fn granted(&mut self, now: Moment, shared: &Shared) {
        if self.tickets.iter().any(|(_, token)| token.is_none()) {
            return;
        }
        match self.phase {
            Phase::Joining { .. } => self.start_lease(shared),
            Phase::Waiting { .. } if now.since(self.first_sent) > LONG_WAIT => {
                self.granted_at = now
            }
            Phase::Waiting { .. } | Phase::Granted => {}
            _ => return,
        }
        self.hand_over(now);
    }

    /// Tells the caller of its grant, if enough of the lease is left.
    fn hand_over(&mut self, now: Moment) {
        self.phase = Phase::Granted;
        if let Some(Caller { watch, .. }) = &self.caller
            && let Some((_, Some(token))) = self.tickets.last()
            && self.terms.is_fresh(now, self.valid_until)
        {
            let ends_at = watch.request.expire_after.map_or(Moment::NEVER, |cap| now + cap);
            watch.grant(*token, self.valid_until, ends_at);
            (self.phase, self.asked_at) =
                (Phase::Held { ends_at, downgrade: false }, Moment::NEVER);
        }
    }

    fn removed(&mut self, now: Moment) -> FollowUp {
        if let Some(caller) = self.caller.as_ref().filter(|_| self.holds()) {
            caller.watch.set_removed(self.first().id);
        }
        // The store keeps the place of a broken permit, and the others must keep theirs as long.
        if matches!(self.phase, Phase::Held { .. }) && self.tickets.len() > 1 {
            self.leave_at = self.deadline();
        }
        self.lose(Ending::Removed, now)
    }

    fn set_contact(&self, contact: Result<()>) {
        if let Some(caller) = &self.caller {
            caller.watch.set_contact(Some(contact));
        }
    }
}
