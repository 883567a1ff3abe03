//! Applies a batch: one message that writes it all and then reads the front of each queue.
//!
//! Another round is needed only to get past expired tickets, or to see behind many readers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::connection::Row;
use super::dialect::Lasting;
use super::handover::Secret;
use super::lazy::Line;
use super::name_batch::Visit;
use super::notice::{Notice, Notices};
use super::snapshot::{Front, Stored};
use super::statements::{Joiner, Statements, tag};
use super::sweep;
use super::wakeup::Waiters;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Identity, Op, Request, Standing};

/// Enough for a window to outgrow any queue.
const ROUNDS: usize = 8;

pub(super) struct Batch<'a> {
    line: &'a Arc<Line>,
    identity: &'a Identity,
    waiters: &'a Waiters,
    requests: &'a [Request],
    answers: Vec<Option<Result<Standing>>>,
    visits: Vec<Visit<'a>>,
    notices: Notices,
    /// The names that an exclusive holder leaves, until the first round has been sent.
    vacated: Vec<(&'a Name, Option<Secret>)>,
    needs_proof: bool,
    /// Those of the joiners, until the first round has been answered.
    secrets: HashMap<TicketId, Secret>,
    told: HashSet<TicketId>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        line: &'a Arc<Line>,
        identity: &'a Identity,
        waiters: &'a Waiters,
        requests: &'a [Request],
    ) -> Self {
        let (mut by_name, mut vacated) = (HashMap::new(), Vec::new());
        let (needs_proof, mut secrets) = (line.backend().needs_proof(), HashMap::new());
        for (place, Request { ticket, op, .. }) in requests.iter().enumerate() {
            if matches!(op, Op::Join { .. }) {
                waiters.handovers.remove(ticket.id.serial);
                let secret = (needs_proof && ticket.kind.is_exclusive()).then(Secret::new);
                secrets.extend(secret.flatten().map(|secret| (ticket.id, secret)));
            }
            let visit = by_name.entry(&ticket.name).or_insert_with(|| Visit::new(&ticket.name));
            visit.add(place, ticket.kind);
            match op {
                Op::Join { wait: true } => waiters.add(ticket),
                Op::Leave => {
                    let secret = waiters.handovers.remove(ticket.id.serial);
                    if waiters.remove(ticket.id.serial).is_none() && ticket.kind.is_exclusive() {
                        vacated.push((&ticket.name, secret));
                    }
                }
                Op::Downgrade | Op::Move { .. } => visit.wake_behind(Token::ZERO),
                Op::Join { wait: false } | Op::Poll => {}
            }
        }
        let (answers, visits) = (vec![None; requests.len()], by_name.into_values().collect());
        let (notices, told) = Default::default();
        Self {
            line,
            identity,
            waiters,
            requests,
            answers,
            visits,
            notices,
            vacated,
            needs_proof,
            secrets,
            told,
        }
    }

    /// Also tells a ticket's client that it was evicted from `name`, and wakes who follows it.
    pub(super) fn after_evicting(mut self, name: &'a Name, id: TicketId) -> Self {
        let mut visit = Visit::new(name);
        visit.wake_behind(Token::ZERO);
        self.visits.push(visit);
        self.notify(id, Notice::Evicted, true);
        self
    }

    pub(super) async fn apply(mut self) -> Result<Vec<Result<Standing>>> {
        for _ in 0..ROUNDS {
            let rows = self.line.run(self.script()).await?;
            self.vacated.clear();
            for Request { ticket, .. } in self.requests {
                if let Some(secret) = self.secrets.remove(&ticket.id) {
                    self.waiters.handovers.joined(ticket, secret);
                }
            }
            let blocked = self.judge(&rows)?;
            if self.visits.is_empty() {
                break;
            }
            if !blocked.is_empty() {
                sweep::names(self.line, &blocked).await?;
            }
        }
        if !self.notices.is_empty() {
            self.line.backend().tell(self.line, &self.notices).await;
        }
        let unsettled = || Err(Error::unreachable("the queue kept changing while it was read"));
        Ok(self.answers.into_iter().map(|answer| answer.unwrap_or_else(unsettled)).collect())
    }

    fn open_requests(&self) -> impl Iterator<Item = &'a Request> {
        let requests = self.requests.iter().zip(&self.answers);
        requests.filter(|(_, answer)| answer.is_none()).map(|(request, _)| request)
    }

    fn open_ids(&self, chosen: impl Fn(&Request) -> bool) -> Vec<TicketId> {
        self.open_requests().filter(|request| chosen(request)).map(|r| r.ticket.id).collect()
    }

    /// The visits, each with its mark, that have an open request of this kind for a permit.
    fn permit_visits(&self, op: fn(Op) -> bool) -> impl Iterator<Item = (usize, &Visit<'a>)> {
        let matches = move |place: &usize| {
            let request = &self.requests[*place];
            matches!(request.ticket.kind, Kind::Permit(_)) && op(request.op)
        };
        self.visits.iter().enumerate().filter(move |(_, visit)| visit.open.iter().any(matches))
    }

    /// The reads that decide come after the commit. Of a join and a leave that cross, at least
    /// one then sees the other, and no lock is held while their rows are sent.
    fn script(&self) -> String {
        let backend = self.line.backend();
        let sql = Statements::new(backend);
        let joiners: Vec<Joiner<'_>> = (self.open_requests())
            .filter_map(|request| match request.op {
                Op::Join { wait } => Some((request.ticket.as_ref(), wait)),
                _ => None,
            })
            .collect();
        let (read_leavers, remove) = sql.remove(&self.open_ids(|request| request.op == Op::Leave));
        let leaving = self.permit_visits(|op| op == Op::Leave);
        let earlier: Vec<_> = leaving.map(|(mark, visit)| visit.window(mark)).collect();
        let windows = self.visits.iter().enumerate().map(|(mark, visit)| visit.window(mark));
        let joining = self.permit_visits(|op| matches!(op, Op::Join { .. }));

        let before = read_leavers + &sql.fronts(tag::EARLIER_FRONT, &earlier);
        let downgrade = sql.downgrade(&self.open_ids(|request| request.op == Op::Downgrade));
        let describe = |ticket: &Ticket| match self.secrets.get(&ticket.id) {
            Some(secret) => secret.commit_in(&self.identity.describe(ticket)),
            None => self.identity.describe(ticket),
        };
        let change = sql.draw_tokens(&joiners) + &remove + &sql.join(&joiners, describe);
        let follows = |request: &Request| {
            self.needs_proof && matches!(request.op, Op::Join { wait: true } | Op::Poll)
        };
        let after = sql.fronts(tag::FRONT, &windows.collect::<Vec<_>>())
            + &backend.tell_heads(&self.vacated)
            + &sql.followers(&self.open_ids(follows))
            + &sql.live(&self.open_ids(may_be_absent))
            + &joining.map(|(mark, visit)| sql.last_permit(mark, visit.name)).collect::<String>();

        let parts = [
            (!before.is_empty()).then(|| backend.read(&before)),
            // Apart, since two statements on our rows could lock them in another order than a
            // renewal does.
            (!downgrade.is_empty()).then(|| backend.write(Lasting::WhileClientsRun, &downgrade)),
            (!change.is_empty()).then(|| backend.write(Lasting::WhileClientsRun, &change)),
            Some(backend.read(&after)),
        ];
        parts.into_iter().flatten().collect()
    }

    /// Answers what the rows settle, and returns the names that dead tickets block.
    fn judge(&mut self, rows: &[Row]) -> Result<Vec<&'a Name>> {
        let mut visits = std::mem::take(&mut self.visits);
        let (mut removed, mut live, mut followers) =
            (HashMap::new(), HashSet::new(), HashMap::new());
        for row in rows {
            let stored = Stored::read(row, 2)?;
            let visit = usize::try_from(row.int(1)?).ok().and_then(|mark| visits.get_mut(mark));
            match (row.int(0)?, visit) {
                (tag::FRONT, Some(visit)) => visit.front.push(stored),
                (tag::EARLIER_FRONT, Some(visit)) => visit.earlier_front.push(stored),
                (tag::LAST_PERMIT, Some(visit)) => visit.last_permit = Some(stored.kind),
                (tag::REMOVED, _) => drop(removed.insert(stored.id, stored)),
                (tag::TOLD, _) => drop(self.told.insert(stored.id)),
                (tag::LIVE, _) => drop(live.insert(stored.id)),
                (tag::FOLLOWER, _) => {
                    drop(followers.insert(stored.id, (stored.token, row.bytes(7)?)))
                }
                _ => return Err(Error::unreachable("the reply has a row that was not asked for")),
            }
        }
        for Request { ticket, .. } in self.requests {
            if let Some((token, ahead)) = followers.remove(&ticket.id) {
                self.waiters.handovers.follows(ticket, token, &ahead);
            }
        }
        let mut blocked = Vec::new();
        for visit in &mut visits {
            self.answer_leavers(visit, &removed);
            let front = visit.take_front();
            if self.has_dead_ticket(&front) {
                visit.wake_behind_holders_of(&front);
                blocked.push(visit.name);
            } else if front.hides_holders() && self.needs_every_holder(visit, &front) {
                visit.widen();
            } else {
                self.settle(visit, &front, &live);
            }
            visit.last_permit = None;
        }
        visits.retain(|visit| !visit.is_settled);
        self.visits = visits;
        Ok(blocked)
    }

    fn answer_leavers(&mut self, visit: &mut Visit<'_>, removed: &HashMap<TicketId, Stored>) {
        let is_leave = |place: &mut usize| self.requests[*place].op == Op::Leave;
        for place in visit.open.extract_if(.., is_leave).collect::<Vec<_>>() {
            let leaver = removed.get(&self.requests[place].ticket.id);
            match leaver {
                Some(leaver) => visit.note_leaver(leaver),
                // An earlier attempt may have removed it, and never learnt whom to wake.
                None => visit.wake_behind(Token::ZERO),
            }
            let was_live = leaver.is_some_and(|leaver| !leaver.has_expired());
            self.answers[place] = Some(Ok(if was_live { Standing::Left } else { Standing::Gone }));
        }
    }

    fn has_dead_ticket(&self, front: &Front) -> bool {
        let clients: BTreeSet<u64> = front.tickets().iter().map(|t| t.id.client).collect();
        front.tickets().iter().any(Stored::has_expired)
            || clients.into_iter().any(|client| self.line.backend().is_dead(client))
    }

    fn needs_every_holder(&self, visit: &Visit<'_>, front: &Front) -> bool {
        visit.admitted_behind(front).is_some()
            || visit.open.iter().any(|place| !front.contains(self.requests[*place].ticket.id))
    }

    fn settle(&mut self, visit: &mut Visit<'_>, front: &Front, live: &HashSet<TicketId>) {
        let (backend, requests) = (self.line.backend(), self.requests);
        let mut waiting = Vec::new();
        for place in std::mem::take(&mut visit.open) {
            let request = &requests[place];
            self.answers[place] = standing(request, front, live, visit.last_permit);
            match self.answers[place] {
                None => visit.open.push(place),
                Some(Ok(Standing::Waiting { .. })) => waiting.push(place),
                Some(Ok(Standing::Held(_))) => drop(self.waiters.remove(request.ticket.id.serial)),
                Some(_) => {
                    self.waiters.remove(request.ticket.id.serial);
                    self.waiters.handovers.remove(request.ticket.id.serial);
                }
            }
        }
        let behind = visit.admitted_behind(front);
        for holder in front.holders() {
            let is_news = behind.is_some_and(|behind| holder.token > behind);
            self.notify(holder.id, Notice::Granted(holder.token), is_news);
        }
        // Only now is it known which of those that still wait is the first.
        for place in waiting {
            let recheck =
                self.waiters.recheck(&requests[place].ticket, front, backend.listen(self.line));
            self.answers[place] = Some(Ok(Standing::Waiting { recheck, place: None }));
        }
        self.waiters.replace_scout(visit.name, || backend.listen(self.line));
        visit.is_settled = visit.open.is_empty();
    }

    /// Our own tickets hear of all that is seen, since that costs nothing.
    fn notify(&mut self, id: TicketId, notice: Notice, is_news: bool) {
        if id.client == self.identity.client {
            self.waiters.hear(id.serial, notice);
        } else if is_news && !self.told.contains(&id) {
            self.notices.add(id, notice);
        }
    }
}

/// Whether a ticket that should wait has to be looked up, if it is behind the window.
fn may_be_absent(request: &Request) -> bool {
    match request.op {
        Op::Poll => true,
        Op::Join { wait } => wait && matches!(request.ticket.kind, Kind::Permit(_)),
        Op::Leave | Op::Downgrade | Op::Move { .. } => false,
    }
}

/// Where a ticket stands by a front that is all alive and shows every holder that matters.
/// `None` if its join was refused for a reason that has since gone, and should be sent again.
fn standing(
    request: &Request,
    front: &Front,
    live: &HashSet<TicketId>,
    last_permit: Option<Kind>,
) -> Option<Result<Standing>> {
    let Request { ticket, op, .. } = request;
    if let Some(token) = front.grant(ticket.id) {
        return Some(Ok(Standing::Held(token)));
    }
    let is_behind = front.is_cut() && (live.contains(&ticket.id) || !may_be_absent(request));
    let waits = front.contains(ticket.id) || is_behind;
    let limit = last_permit.map_or(Ok(()), |other| ticket.check_beside(other));
    Some(match op {
        Op::Join { wait: true } | Op::Poll if waits => {
            Ok(Standing::Waiting { recheck: Duration::ZERO, place: None })
        }
        Op::Poll | Op::Downgrade | Op::Leave | Op::Move { .. } => Ok(Standing::Gone),
        Op::Join { .. } if limit.is_err() => limit.map(|()| Standing::Busy),
        Op::Join { wait: false } if !front.has_room_for(ticket.kind) => Ok(Standing::Busy),
        Op::Join { .. } => return None,
    })
}
