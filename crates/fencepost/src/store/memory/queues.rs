//! The ticket queues of `memory:`: the plainest statement of what every store does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::SystemTime;

use super::SWEPT_PER_REQUEST;
use super::peer::Peer;
use crate::base::clock::Moment;
use crate::base::error::Result;
use crate::base::lease;
use crate::base::name::Name;
use crate::base::status::Participant;
use crate::base::ticket::{Kind, Ticket, TicketId, holding};
use crate::base::token::Token;
use crate::store::{Event, Extent, Op, Queue, Renewal, Request, Standing};

#[derive(Default)]
pub(super) struct Queues {
    by_name: BTreeMap<Name, Vec<Stored>>,
    last_token: Option<Token>,
    /// The simulation's second model of a store. Otherwise a token is drawn at the grant.
    pub tokens_at_join: bool,
    /// Evicted holders whose renewals still succeed, so that their clients do not notice.
    unheard: BTreeSet<TicketId>,
    /// The name at which the sweep stands.
    swept: Option<Name>,
}

struct Stored {
    id: TicketId,
    kind: Kind,
    /// The token that it will get, if that is drawn at the join.
    place: Option<Token>,
    /// Set at the grant.
    token: Option<Token>,
    joined: Moment,
    expires: Moment,
    description: String,
    client: Arc<Peer>,
}

impl Queues {
    pub(super) fn apply(
        &mut self,
        batch: &[Request],
        client: &Arc<Peer>,
        now: Moment,
    ) -> Vec<Result<Standing>> {
        let mut replies = Vec::with_capacity(batch.len());
        while let Some(first) = batch.get(replies.len()) {
            let rest = &batch[replies.len()..];
            let group = &rest[..first.group.clamp(1, rest.len())];
            let may_move = group.iter().all(|request| self.can_move(request, now));
            replies.extend(group.iter().map(|it| self.apply_one(it, may_move, client, now)));
        }
        replies
    }

    /// Whether a move finds its ticket, under either id.
    fn can_move(&self, request: &Request, now: Moment) -> bool {
        let Op::Move { from, token } = request.op else { return false };
        let mut queue = self.by_name.get(&request.ticket.name).into_iter().flatten();
        queue.any(|it| {
            [from, request.ticket.id].contains(&it.id)
                && it.token == Some(token)
                && it.expires > now
        })
    }

    fn apply_one(
        &mut self,
        Request { ticket, op, .. }: &Request,
        may_move: bool,
        client: &Arc<Peer>,
        now: Moment,
    ) -> Result<Standing> {
        self.sweep(now);
        if *op == Op::Leave {
            self.unheard.remove(&ticket.id);
        }
        let index = |queue: &[Stored]| queue.iter().position(|stored| stored.id == ticket.id);
        let answer = self.change(&ticket.name, now, |queue| match (*op, index(queue)) {
            (Op::Join { wait }, None) => join(queue, ticket, wait, client, now),
            (Op::Leave, Some(index)) => {
                queue.remove(index);
                Ok(Some(Standing::Left))
            }
            (Op::Downgrade, Some(index)) if queue[index].token.is_some() => {
                queue[index].kind = Kind::Read;
                Ok(None)
            }
            (Op::Downgrade, _) => Ok(Some(Standing::Gone)),
            (Op::Move { from, token }, _) => {
                let holder = queue.iter_mut().find(|stored| stored.token == Some(token));
                let Some(stored) = holder else { return Ok(Some(Standing::Gone)) };
                if may_move && stored.id == from {
                    stored.move_to(ticket, client, now);
                }
                Ok((stored.id != ticket.id).then_some(Standing::Gone))
            }
            _ => Ok(None),
        })?;
        let queue = self.by_name.get(&ticket.name).map_or(&[][..], Vec::as_slice);
        Ok(answer.unwrap_or_else(|| match index(queue).map(|index| (index, queue[index].token)) {
            None => Standing::Gone,
            Some((_, Some(token))) => Standing::Held(token),
            Some((index, None)) => {
                let first_expiry =
                    queue[..index].iter().map(|ahead| ahead.expires.since(now)).min();
                let recheck = lease::recheck(ticket.lease, first_expiry);
                Standing::Waiting { recheck, place: queue[index].place }
            }
        }))
    }

    pub(super) fn renew(&mut self, renewal: &Renewal, now: Moment) -> bool {
        let Renewal { ticket, lease, token, waited } = renewal;
        let mut queue = self.by_name.get_mut(&ticket.name).into_iter().flatten();
        match queue.find(|stored| stored.id == ticket.id && stored.expires > now) {
            Some(stored) if token.is_none() || *token == stored.token => {
                stored.expires = now + *lease;
                if let Some(waited) = waited {
                    stored.description = stored.client.identity.describe_after(ticket, *waited);
                }
                true
            }
            _ => self.unheard.contains(&ticket.id),
        }
    }

    pub(super) fn inspect(&mut self, name: &Name, extent: Extent, now: Moment) -> Queue {
        self.change(name, now, |_| ());
        let mut seen = Queue::default();
        for stored in self.by_name.get(name).into_iter().flatten() {
            let side = match (stored.token, extent) {
                (Some(_), _) => &mut seen.holders,
                (None, Extent::Everyone) => &mut seen.waiters,
                (None, Extent::Holders) => break,
            };
            let participant = Participant {
                token: stored.token,
                age: Some(now.since(stored.joined)),
                broken: stored.id.is_revoked(),
                ..Participant::of(stored.kind, stored.id.to_string())
            };
            side.push(participant.described_by(stored.description.as_bytes()));
        }
        seen
    }

    pub(super) fn list(&mut self, prefix: &str, now: Moment) -> Vec<(Name, Queue)> {
        let matches = |name: &&Name| name.as_str().starts_with(prefix);
        let names: Vec<Name> = self.by_name.keys().filter(matches).cloned().collect();
        let seen = names.into_iter().map(|name| {
            let queue = self.inspect(&name, Extent::Everyone, now);
            (name, queue)
        });
        seen.filter(|(_, queue)| !queue.holders.is_empty()).collect()
    }

    /// Moves a holder to its revoked id, and tells it. Answers whether it was there.
    pub(super) fn revoke(&mut self, name: &Name, id: TicketId, now: Moment) -> bool {
        self.change(name, now, |queue| {
            let mut holders = queue.iter_mut().filter(|stored| stored.token.is_some());
            let holder = holders.find(|stored| stored.id.revoked() == id.revoked());
            holder
                .map(|stored| {
                    stored.client.tell(Event::Gone(stored.id));
                    stored.id = id.revoked();
                })
                .is_some()
        })
    }

    /// Removes the chosen holders, tells them, and counts them.
    pub(super) fn evict(
        &mut self,
        name: &Name,
        chosen: impl Fn(TicketId) -> bool,
        now: Moment,
    ) -> usize {
        self.change(name, now, |queue| {
            let evicted =
                queue.extract_if(.., |stored| stored.token.is_some() && chosen(stored.id));
            evicted.inspect(|stored| stored.client.tell(Event::Gone(stored.id))).count()
        })
    }

    /// Removes the holders without a word, and counts them.
    pub(super) fn evict_unheard(&mut self, name: &Name, now: Moment) -> usize {
        let evicted: Vec<_> = self.change(name, now, |queue| {
            queue.extract_if(.., |stored| stored.token.is_some()).map(|stored| stored.id).collect()
        });
        self.unheard.extend(&evicted);
        evicted.len()
    }

    pub(super) fn holding_clients(&mut self, name: &Name, now: Moment) -> Vec<Arc<Peer>> {
        self.change(name, now, |_| ());
        let holders = self.by_name.get(name).into_iter().flatten().filter(|it| it.token.is_some());
        holders.map(|stored| stored.client.clone()).collect()
    }

    #[cfg(test)]
    pub(super) fn tokens(&self, name: &Name, now: Moment) -> Vec<Token> {
        let live = self.by_name.get(name).into_iter().flatten().filter(|it| it.expires > now);
        live.filter_map(|stored| stored.token).collect()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.by_name.keys()
    }

    /// Looks at the next few queues, and removes those whose clients have all died.
    fn sweep(&mut self, now: Moment) {
        for _ in 0..SWEPT_PER_REQUEST {
            let after = self.swept.take().map_or(Bound::Unbounded, Bound::Excluded);
            let Some((name, queue)) = self.by_name.range((after, Bound::Unbounded)).next() else {
                return;
            };
            let name = self.swept.insert(name.clone());
            if queue.iter().all(|stored| stored.expires <= now) {
                self.by_name.remove(name);
            }
        }
    }

    /// Edits a queue without its expired tickets, then grants whatever fits.
    fn change<T>(
        &mut self,
        name: &Name,
        now: Moment,
        edit: impl FnOnce(&mut Vec<Stored>) -> T,
    ) -> T {
        let queue = self.by_name.entry(name.clone()).or_default();
        queue.retain(|stored| stored.expires > now);
        let outcome = edit(queue);
        let mut draw = || {
            let token = self.last_token.unwrap_or(Token::ZERO).next(wall_clock_micros());
            *self.last_token.insert(token)
        };
        if let Some(newest) = queue.last_mut().filter(|_| self.tokens_at_join) {
            newest.place.get_or_insert_with(&mut draw);
        }
        let holders = holding(queue.iter().map(|stored| stored.kind));
        for stored in queue[..holders].iter_mut().filter(|stored| stored.token.is_none()) {
            let token = *stored.token.insert(stored.place.unwrap_or_else(&mut draw));
            stored.client.tell(Event::Granted(stored.id, token));
        }
        if queue.is_empty() {
            self.by_name.remove(name);
        }
        outcome
    }
}

impl Stored {
    fn move_to(&mut self, ticket: &Ticket, client: &Arc<Peer>, now: Moment) {
        if self.id == ticket.id {
            self.expires = self.expires.max(now + ticket.lease);
        } else {
            (self.id, self.expires) = (ticket.id, now + ticket.lease);
            (self.description, self.client) = (client.identity.describe(ticket), client.clone());
        }
    }
}

/// Queues the ticket, or says why not.
fn join(
    queue: &mut Vec<Stored>,
    ticket: &Ticket,
    wait: bool,
    client: &Arc<Peer>,
    now: Moment,
) -> Result<Option<Standing>> {
    queue.iter().try_for_each(|stored| ticket.check_beside(stored.kind))?;
    let with_ours = queue.iter().map(|stored| stored.kind).chain([ticket.kind]);
    if !wait && holding(with_ours) <= queue.len() {
        return Ok(Some(Standing::Busy));
    }
    queue.push(Stored {
        id: ticket.id,
        kind: ticket.kind,
        place: None,
        token: None,
        joined: now,
        expires: now + ticket.lease,
        description: client.identity.describe(ticket),
        client: client.clone(),
    });
    Ok(None)
}

fn wall_clock_micros() -> i64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(elapsed.as_micros()).unwrap_or(0)
}
