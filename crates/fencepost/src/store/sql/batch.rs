//! Applies a batch: one message that writes it all and then reads the front of each queue.
//!
//! Another round is needed only to get past expired tickets, or to see behind many readers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::backend::Backend;
use super::connection::Row;
use super::dialect::Durability;
use super::handover::Secret;
use super::lazy::LazyConnection;
use super::name_batch::NameBatch;
use super::notice::{Notice, Notices};
use super::snapshot::{Snapshot, TicketRow};
use super::statements::{Joiner, Mover, Statements, tag};
use super::sweep;
use super::wakeup::{Inbox, Pacer};
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Identity, Op, Request, Standing};

/// Enough for a window to outgrow any queue.
const ROUNDS: usize = 8;

/// What a client keeps from one batch to the next.
pub(super) struct ClientState {
    pub backend: Arc<dyn Backend>,
    pub identity: Identity,
    pub inbox: Arc<Inbox>,
    pub pacer: Pacer,
}

pub(super) struct Batch<'a> {
    client: &'a ClientState,
    connection: &'a Arc<LazyConnection>,
    requests: &'a [Request],
    answers: Vec<Option<Result<Standing>>>,
    /// The names that are not settled yet.
    parts: Vec<NameBatch<'a>>,
    notices: Notices,
    /// The names that an exclusive holder leaves, until the first round has been sent.
    vacated: Vec<(&'a Name, Option<Secret>)>,
    needs_proof: bool,
    /// Those of the joiners, until the first round has been answered.
    secrets: HashMap<TicketId, Secret>,
    /// The holders whose clients have had their notice from the script itself.
    notified: HashSet<TicketId>,
    /// If it is set, the first round adds to it some expired tickets of any name.
    pub expired: Option<Vec<TicketId>>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        client: &'a ClientState,
        connection: &'a Arc<LazyConnection>,
        requests: &'a [Request],
    ) -> Self {
        let (mut by_name, mut vacated, mut secrets) = (HashMap::new(), Vec::new(), HashMap::new());
        let (needs_proof, handovers) = (client.backend.needs_proof(), &client.inbox.handovers);
        for (place, Request { ticket, op, .. }) in requests.iter().enumerate() {
            let part = by_name.entry(&ticket.name).or_insert_with(|| NameBatch::new(&ticket.name));
            part.add(place, ticket.kind);
            match op {
                Op::Join { .. } => {
                    handovers.remove(ticket.id.serial);
                    let secret = (needs_proof && ticket.kind.is_exclusive()).then(Secret::new);
                    secrets.extend(secret.flatten().map(|secret| (ticket.id, secret)));
                }
                Op::Leave => {
                    client.pacer.forget(&ticket.name);
                    let only_waited = handovers.has_held(ticket.id.serial) == Some(false);
                    let secret = handovers.remove(ticket.id.serial);
                    if ticket.kind.is_exclusive() && !only_waited {
                        vacated.push((&ticket.name, secret));
                    }
                }
                Op::Downgrade => part.wake_behind(Token::ZERO),
                // The lock stays held under its new id, so the secret must never be revealed.
                Op::Move { from, .. } if from.client == client.identity.client => {
                    handovers.remove(from.serial);
                }
                Op::Move { .. } | Op::Poll => {}
            }
        }
        Self {
            client,
            connection,
            requests,
            answers: vec![None; requests.len()],
            parts: by_name.into_values().collect(),
            notices: Notices::default(),
            vacated,
            needs_proof,
            secrets,
            notified: HashSet::new(),
            expired: None,
        }
    }

    /// Also tells a ticket's client that it was evicted from `name`, and wakes who follows it.
    pub(super) fn after_evicting(mut self, name: &'a Name, id: TicketId) -> Self {
        let mut part = NameBatch::new(name);
        part.wake_behind(Token::ZERO);
        self.parts.push(part);
        self.notify(id, Notice::Evicted, true);
        self
    }

    pub(super) async fn apply(&mut self) -> Result<Vec<Result<Standing>>> {
        let (backend, connection) = (self.client.backend.as_ref(), self.connection);
        for round in 0..ROUNDS {
            let mut rows = Vec::new();
            if let Err(error) = connection.run_into(|| self.script(round == 0), &mut rows).await {
                // Only notices follow that row, and the batch stands without them.
                let done = rows.iter().position(|row| row.int(0).is_ok_and(|it| it == tag::DONE));
                rows.truncate(done.ok_or_else(|| error.clone())?);
                tracing::debug!(%error, "waiters were not woken with the release");
            }
            self.vacated.clear();
            for Request { ticket, .. } in self.requests {
                if let Some(secret) = self.secrets.remove(&ticket.id) {
                    self.client.inbox.handovers.joined(ticket, secret);
                }
            }
            let blocked = self.judge(&rows)?;
            if self.parts.is_empty() {
                break;
            }
            if !blocked.is_empty() {
                sweep::names(backend, connection, &blocked).await?;
            }
        }
        if !self.notices.is_empty()
            && let Err(error) = backend.notify(connection, &self.notices).await
        {
            tracing::debug!(%error, "waiters were not woken, and will poll");
        }
        let unsettled = || Err(Error::unreachable("the queue kept changing while it was read"));
        Ok(self.answers.drain(..).map(|answer| answer.unwrap_or_else(unsettled)).collect())
    }

    fn open_requests(&self) -> impl Iterator<Item = &'a Request> {
        let requests = self.requests.iter().zip(&self.answers);
        requests.filter(|(_, answer)| answer.is_none()).map(|(request, _)| request)
    }

    fn open_ids(&self, chosen: impl Fn(&Request) -> bool) -> Vec<TicketId> {
        self.open_requests().filter(|request| chosen(request)).map(|r| r.ticket.id).collect()
    }

    /// The parts, each with its mark, that have an open request of this kind for a permit.
    fn permit_parts(&self, op: fn(Op) -> bool) -> impl Iterator<Item = (usize, &NameBatch<'a>)> {
        let matches = move |place: &usize| {
            let request = &self.requests[*place];
            matches!(request.ticket.kind, Kind::Permit(_)) && op(request.op)
        };
        self.parts.iter().enumerate().filter(move |(_, part)| part.open.iter().any(matches))
    }

    /// The reads that decide come after the commit. Of a join and a leave that cross, at least
    /// one then sees the other, and no lock is held while their rows are sent.
    fn script(&self, is_first: bool) -> String {
        let ClientState { backend, identity, .. } = self.client;
        let backend = backend.as_ref();
        let sql = Statements::new(backend);
        let joiners: Vec<Joiner<'_>> = (self.open_requests())
            .filter_map(|request| match request.op {
                Op::Join { wait } => Some((request.ticket.as_ref(), wait)),
                _ => None,
            })
            .collect();
        let (read_leavers, remove) = sql.remove(&self.open_ids(|request| request.op == Op::Leave));
        let leaving = self.permit_parts(|op| op == Op::Leave);
        let earlier: Vec<_> = leaving.map(|(mark, part)| part.window(mark)).collect();
        let windows = self.parts.iter().enumerate().map(|(mark, part)| part.window(mark));
        let joining = self.permit_parts(|op| matches!(op, Op::Join { .. }));

        let before = read_leavers + &sql.snapshots(tag::SNAPSHOT_BEFORE, &earlier);
        let downgrade = sql.downgrade(&self.open_ids(|request| request.op == Op::Downgrade));
        let describe = |ticket: &Ticket| match self.secrets.get(&ticket.id) {
            Some(secret) => secret.commit_in(&identity.describe(ticket)),
            None => identity.describe(ticket),
        };
        let change = sql.draw_tokens(&joiners) + &remove + &sql.join(&joiners, describe);
        let follows = |request: &Request| {
            self.needs_proof && matches!(request.op, Op::Join { wait: true } | Op::Poll)
        };
        let mut after = sql.snapshots(tag::SNAPSHOT, &windows.collect::<Vec<_>>())
            + &sql.followers(&self.open_ids(follows))
            + &sql.live(&self.open_ids(may_be_absent))
            + &joining.map(|(mark, part)| sql.last_permit(mark, part.name)).collect::<String>();
        if is_first && self.expired.is_some() {
            after += &sql.expired(&[]);
        }
        let notices = backend.notify_heads(&self.vacated);
        if !notices.is_empty() {
            after += &format!("SELECT {};{notices}", tag::DONE);
        }
        let movers = if is_first { self.movers() } else { Vec::new() };
        let moves: String = movers.iter().map(|group| sql.move_all(group, describe)).collect();

        let script = [
            (!moves.is_empty()).then(|| backend.write(Durability::Always, &moves)),
            (!before.is_empty()).then(|| backend.read(&before)),
            // Apart, since two statements on our rows could lock them in another order than a
            // renewal does.
            (!downgrade.is_empty()).then(|| backend.write(Durability::WhileClientsRun, &downgrade)),
            (!change.is_empty()).then(|| backend.write(Durability::WhileClientsRun, &change)),
            Some(backend.read(&after)),
        ];
        script.into_iter().flatten().collect()
    }

    /// The moves, in the groups that move as one.
    fn movers(&self) -> Vec<Vec<Mover<'a>>> {
        let mut moves = self.open_requests().filter_map(|request| match request.op {
            Op::Move { from, token } => {
                Some((request.group, (request.ticket.as_ref(), from, token)))
            }
            _ => None,
        });
        let mut groups = Vec::new();
        while let Some((size, first)) = moves.next() {
            let rest = moves.by_ref().take(size.saturating_sub(1)).map(|(_, mover)| mover);
            groups.push([first].into_iter().chain(rest).collect());
        }
        groups
    }

    /// Answers what the rows settle, and returns the names that dead tickets block.
    fn judge(&mut self, rows: &[Row]) -> Result<Vec<&'a Name>> {
        let mut parts = std::mem::take(&mut self.parts);
        let (mut removed, mut live, mut followers) =
            (HashMap::new(), HashSet::new(), HashMap::new());
        for row in rows {
            let tag = row.int(0)?;
            if tag == tag::DONE {
                continue;
            }
            let part = usize::try_from(row.int(1)?).ok().and_then(|mark| parts.get_mut(mark));
            match (tag, part, TicketRow::read(row, 2)) {
                (tag::EXPIRED, ..) => {
                    self.expired.get_or_insert_default().push(TicketRow::id(row, 2)?);
                }
                (tag::SNAPSHOT | tag::LAST_PERMIT, Some(part), Err(error)) => {
                    part.error = Some(error);
                }
                // Wherever such a row matters, it is in a snapshot too.
                (.., Err(_)) => {}
                (tag::SNAPSHOT, Some(part), Ok(ticket)) => part.rows.push(ticket),
                (tag::SNAPSHOT_BEFORE, Some(part), Ok(ticket)) => part.rows_before.push(ticket),
                (tag::LAST_PERMIT, Some(part), Ok(ticket)) => part.last_permit = Some(ticket.kind),
                (tag::REMOVED, _, Ok(ticket)) => drop(removed.insert(ticket.id, ticket)),
                (tag::NOTIFIED, _, Ok(ticket)) => drop(self.notified.insert(ticket.id)),
                (tag::LIVE, _, Ok(ticket)) => drop(live.insert(ticket.id)),
                (tag::FOLLOWER, _, Ok(ticket)) => {
                    followers.insert(ticket.id, (ticket.token, row.bytes(7)?));
                }
                _ => return Err(Error::unreachable("the reply has a row that was not asked for")),
            }
        }
        for Request { ticket, .. } in self.requests {
            if let Some((token, ahead)) = followers.remove(&ticket.id) {
                self.client.inbox.handovers.follows(ticket, token, &ahead);
            }
        }
        let mut blocked = Vec::new();
        for part in &mut parts {
            self.answer_leavers(part, &removed);
            let snapshot = part.take_snapshot();
            if let Some(error) = &part.error {
                for place in part.open.drain(..) {
                    self.answers[place] = Some(Err(error.clone()));
                }
                part.is_settled = true;
            } else if self.has_dead_ticket(&snapshot) {
                part.wake_behind_holders_of(&snapshot);
                blocked.push(part.name);
            } else if snapshot.hides_holders() && self.needs_every_holder(part, &snapshot) {
                part.widen();
            } else {
                self.settle(part, &snapshot, &live);
            }
            part.last_permit = None;
        }
        parts.retain(|part| !part.is_settled);
        self.parts = parts;
        Ok(blocked)
    }

    fn answer_leavers(&mut self, part: &mut NameBatch<'_>, removed: &HashMap<TicketId, TicketRow>) {
        let is_leave = |place: &mut usize| self.requests[*place].op == Op::Leave;
        for place in part.open.extract_if(.., is_leave).collect::<Vec<_>>() {
            let leaver = removed.get(&self.requests[place].ticket.id);
            match leaver {
                Some(leaver) => part.note_leaver(leaver),
                // An earlier attempt may have removed it, and never learnt whom to wake.
                None => part.wake_behind(Token::ZERO),
            }
            let was_live = leaver.is_some_and(|leaver| !leaver.has_expired());
            self.answers[place] = Some(Ok(if was_live { Standing::Left } else { Standing::Gone }));
        }
    }

    fn has_dead_ticket(&self, snapshot: &Snapshot) -> bool {
        let clients: BTreeSet<u64> = snapshot.tickets().iter().map(|t| t.id.client).collect();
        snapshot.tickets().iter().any(TicketRow::has_expired)
            || clients.into_iter().any(|client| self.client.backend.is_dead(client))
    }

    fn needs_every_holder(&self, part: &NameBatch<'_>, snapshot: &Snapshot) -> bool {
        part.admitted_behind(snapshot).is_some()
            || part.open.iter().any(|place| !snapshot.contains(self.requests[*place].ticket.id))
    }

    fn settle(&mut self, part: &mut NameBatch<'_>, snapshot: &Snapshot, live: &HashSet<TicketId>) {
        let (ClientState { backend, inbox, pacer, .. }, requests) = (self.client, self.requests);
        let mut answered = HashSet::new();
        for place in std::mem::take(&mut part.open) {
            let (request, id) = (&requests[place], requests[place].ticket.id);
            let waiting = || pacer.waiting(request, snapshot, backend.listen(self.connection));
            self.answers[place] = standing(request, snapshot, live, part.last_permit, waiting);
            match self.answers[place] {
                None => part.open.push(place),
                Some(Ok(Standing::Waiting { .. })) => {}
                Some(Ok(Standing::Held(_))) => {
                    inbox.handovers.holds(id.serial);
                    answered.insert(id);
                }
                Some(_) => drop(inbox.handovers.remove(id.serial)),
            }
        }
        let behind = part.admitted_behind(snapshot);
        for holder in snapshot.holders().iter().filter(|holder| !answered.contains(&holder.id)) {
            let is_news = behind.is_some_and(|behind| holder.token > behind);
            self.notify(holder.id, Notice::Granted(holder.token), is_news);
        }
        part.is_settled = part.open.is_empty();
    }

    /// Our own tickets hear of all that is seen, since that costs no message.
    fn notify(&mut self, id: TicketId, notice: Notice, is_news: bool) {
        if id.client == self.client.identity.client {
            self.client.inbox.deliver(id.serial, notice);
        } else if is_news && !self.notified.contains(&id) {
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

/// Where a ticket stands by a snapshot that is all alive and shows every holder that matters.
/// `None` if its join was refused for a reason that has since gone, and should be sent again.
fn standing(
    request: &Request,
    snapshot: &Snapshot,
    live: &HashSet<TicketId>,
    last_permit: Option<Kind>,
    waiting: impl FnOnce() -> Standing,
) -> Option<Result<Standing>> {
    let Request { ticket, op, .. } = request;
    let is_expected = |found: &Token| !matches!(op, Op::Move { token, .. } if token != found);
    if let Some(token) = snapshot.grant(ticket.id).filter(is_expected) {
        return Some(Ok(Standing::Held(token)));
    }
    let is_behind = snapshot.is_cut() && (live.contains(&ticket.id) || !may_be_absent(request));
    let waits = snapshot.contains(ticket.id) || is_behind;
    let limit = last_permit.map_or(Ok(()), |other| ticket.check_beside(other));
    Some(match op {
        Op::Join { wait: true } | Op::Poll if waits => Ok(waiting()),
        Op::Poll | Op::Downgrade | Op::Leave | Op::Move { .. } => Ok(Standing::Gone),
        Op::Join { .. } if limit.is_err() => limit.map(|()| Standing::Busy),
        Op::Join { wait: false } if !snapshot.has_room_for(ticket.kind) => Ok(Standing::Busy),
        Op::Join { .. } => return None,
    })
}
