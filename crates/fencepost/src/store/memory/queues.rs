//! The ticket queues of `memory:`: the plainest statement of what every store does.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::SystemTime;

use super::SWEPT_PER_REQUEST;
use crate::base::clock::Moment;
use crate::base::error::Result;
use crate::base::lease;
use crate::base::name::Name;
use crate::base::status::{Mode, Participant};
use crate::base::ticket::{Kind, Ticket, TicketId, holding};
use crate::base::token::Token;
use crate::store::{Context, Event, Events, Extent, Op, Queue, Renewal, Request, Standing};

pub(super) struct Queues {
    by_name: BTreeMap<Name, Vec<Stored>>,
    last_token: Token,
    /// The name at which the sweep stands.
    swept: Option<Name>,
}

struct Stored {
    id: TicketId,
    kind: Kind,
    /// Set at the grant.
    token: Option<Token>,
    joined: Moment,
    expires: Moment,
    description: String,
    events: Events,
}

impl Default for Queues {
    fn default() -> Self {
        Self { by_name: BTreeMap::new(), last_token: Token::ZERO, swept: None }
    }
}

impl Queues {
    pub(super) fn apply(
        &mut self,
        request: &Request,
        client: &Context,
        now: Moment,
    ) -> Result<Standing> {
        self.sweep(now);
        let ticket = &request.ticket;
        let place = |queue: &[Stored]| queue.iter().position(|stored| stored.id == ticket.id);
        let refusal = self.change(&ticket.name, now, |queue| match (request.op, place(queue)) {
            (Op::Join { wait }, None) => join(queue, ticket, wait, client, now),
            (Op::Leave, Some(place)) => {
                queue.remove(place);
                Ok(Some(Standing::Left))
            }
            (Op::Downgrade, Some(place)) if queue[place].token.is_some() => {
                queue[place].kind = Kind::Read;
                Ok(None)
            }
            (Op::Downgrade | Op::Move { .. }, _) => Ok(Some(Standing::Gone)),
            _ => Ok(None),
        })?;
        let queue = self.by_name.get(&ticket.name).map_or(&[][..], Vec::as_slice);
        Ok(refusal.unwrap_or_else(|| match place(queue).map(|place| (place, queue[place].token)) {
            None => Standing::Gone,
            Some((_, Some(token))) => Standing::Held(token),
            Some((place, None)) => {
                let first_expiry =
                    queue[..place].iter().map(|ahead| ahead.expires.since(now)).min();
                Standing::Waiting {
                    recheck: lease::recheck(ticket.lease, first_expiry),
                    place: None,
                }
            }
        }))
    }

    pub(super) fn renew(&mut self, renewal: &Renewal, now: Moment) -> bool {
        let queue = self.by_name.get_mut(&renewal.ticket.name).into_iter().flatten();
        let mut live = queue.filter(|stored| stored.expires > now);
        match live.find(|stored| stored.id == renewal.ticket.id) {
            Some(stored) if renewal.token.is_none() || renewal.token == stored.token => {
                stored.expires = now + renewal.lease;
                true
            }
            _ => false,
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
            side.push(Participant {
                token: stored.token,
                age: Some(now.since(stored.joined)),
                broken: stored.id.is_revoked(),
                ..Participant::new(Mode::of(stored.kind), stored.id.to_string())
                    .described_by(stored.description.as_bytes())
            });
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
                    stored.events.send(Event::Gone(stored.id));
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
            evicted.inspect(|stored| stored.events.send(Event::Gone(stored.id))).count()
        })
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
        let holders = holding(queue.iter().map(|stored| stored.kind));
        for stored in queue[..holders].iter_mut().filter(|stored| stored.token.is_none()) {
            self.last_token = self.last_token.next(wall_clock_micros());
            stored.token = Some(self.last_token);
            stored.events.send(Event::Granted(stored.id, self.last_token));
        }
        if queue.is_empty() {
            self.by_name.remove(name);
        }
        outcome
    }
}

/// Queues the ticket, or says why not.
fn join(
    queue: &mut Vec<Stored>,
    ticket: &Ticket,
    wait: bool,
    client: &Context,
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
        token: None,
        joined: now,
        expires: now + ticket.lease,
        description: client.identity.describe(ticket),
        events: client.events.clone(),
    });
    Ok(None)
}

fn wall_clock_micros() -> i64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(elapsed.as_micros()).unwrap_or(0)
}
