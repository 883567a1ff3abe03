//! Requests about tickets, as the scripts take and answer them.

use std::num::NonZeroU32;
use std::time::Duration;

use redis::{Cmd, Value};

use super::node::Node;
use super::router::{self, Purpose};
use super::settings::{Layout, Replicas};
use super::{Redis, error, keys, monitor, scripts};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lease;
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Op, Renewal, Request, Standing};

/// How often the first waiter asks about a foreign holder. `SET NX` clients announce no release,
/// nor do RFairLock and RSpinLock, which cannot be told from Redisson's other locks.
const FOREIGN_POLL: Duration = Duration::from_millis(100);
/// Without pub/sub, how long a waiter sleeps for each place that it is from the front.
const UNSUBSCRIBED_POLL: Duration = Duration::from_millis(20);

const GONE: i64 = 0;
const LEFT: i64 = -1;
const BUSY: i64 = -2;

impl Redis {
    pub(super) async fn apply_requests(&self, batch: &[Request]) -> Vec<Result<Standing>> {
        // As apply.lua wants them. Only the order among joins matters.
        let mut sorted: Vec<_> = batch.iter().enumerate().collect();
        sorted.sort_by_key(|(_, request)| request.op != Op::Leave);
        let build = |_: &Node, slot, indices: &[usize]| {
            let requests = indices.iter().map(|&index| sorted[index].1);
            let mut call =
                self.apply_call(slot, requests.clone().map(|request| &request.ticket.name));
            requests.for_each(|request| self.write_request(&mut call, request));
            (call, Some(&*scripts::APPLY))
        };
        // A restart can bring back a ticket that was released, so moving one is like a grant.
        let asks = |request: &Request| !matches!(request.op, Op::Leave | Op::Downgrade);
        let mut keys = Vec::with_capacity(batch.len());
        // One answer for all the permits of a name, which must join together.
        for run in
            sorted.chunk_by(|(_, a), (_, b)| a.ticket.name == b.ticket.name && asks(a) == asks(b))
        {
            let request = run[0].1;
            let mut key = self.key_of(&request.ticket.name);
            if asks(request) {
                key = key.and_then(|key| self.check_before_asking(key));
            }
            keys.extend(std::iter::repeat_n(key, run.len()));
        }
        let asks = |index: usize| asks(sorted[index].1);
        let results = router::send(&self.topology, Purpose::Tickets(&asks), keys, &build).await;
        let mut standings = vec![Ok(Standing::Gone); batch.len()];
        for (&(place, request), result) in sorted.iter().zip(results) {
            standings[place] = result.and_then(|result| self.standing(request, result));
        }
        standings
    }

    pub(super) async fn renew_leases(&self, batch: &[Renewal]) -> Vec<Result<bool>> {
        let build = |_: &Node, _, indices: &[usize]| {
            let renewals = indices.iter().map(|&index| &batch[index]);
            let mut call = scripts::RENEW.call(2 * indices.len());
            write_keys(&mut call, renewals.clone().map(|renewal| &renewal.ticket.name));
            for Renewal { ticket, lease, token, waited } in renewals {
                call.arg(id_text(ticket.id).as_slice()).arg(millis(*lease));
                call.arg(token.map_or(0, i64::from));
                call.arg(
                    waited.map(|it| self.identity.describe_after(ticket, it)).unwrap_or_default(),
                );
            }
            (call, Some(&*scripts::RENEW))
        };
        let keys = batch.iter().map(|renewal| Ok(renewal.ticket.name.as_str())).collect();
        let results = router::send(&self.topology, Purpose::Renewals, keys, &build).await;
        let is_renewed = |(renewal, result): (&Renewal, Result<Value>)| {
            Ok(script_result(&renewal.ticket.name, result?)? == Value::Int(1))
        };
        batch.iter().zip(results).map(is_renewed).collect()
    }

    /// Sends `evict` or `revoke`, and answers whether the holder was there.
    pub(super) async fn break_holder(
        &self,
        operation: &str,
        name: &Name,
        handle: &[u8],
    ) -> Result<bool> {
        let build = |_: &Node, slot, _: &[usize]| {
            let mut call = self.apply_call(slot, [name].into_iter());
            call.arg(operation).arg(handle);
            (call, Some(&*scripts::APPLY))
        };
        let keys = vec![self.key_of(name)];
        let result = router::send(&self.topology, Purpose::Break, keys, &build).await.pop();
        Ok(script_result(name, result.ok_or_else(error::unexpected)??)? != Value::Int(GONE))
    }

    /// Keeps tickets out of a server whose grants would not count.
    fn check_before_asking<'a>(&self, key: &'a str) -> Result<&'a str> {
        let node = self.topology.node_for(self.topology.slot(key))?;
        node.check_before_asking().inspect_err(|_| monitor::keep(&self.topology, &node))?;
        Ok(key)
    }

    /// The key of a name that may be locked here.
    fn key_of<'a>(&self, name: &'a Name) -> Result<&'a str> {
        keys::check_not_redissons(name)?;
        if self.topology.is_cluster() && self.layout_of(name) == Layout::Redisson {
            keys::check_redisson_slot(name)?;
        }
        Ok(name.as_str())
    }

    /// Java never takes a run-once lock, and each would leave a token counter behind.
    fn layout_of(&self, name: &Name) -> Layout {
        match self.topology.settings().layout {
            Layout::Redisson if !name.is_run_once() => Layout::Redisson,
            _ => Layout::Plain,
        }
    }

    /// A call of apply.lua, up to its first request.
    fn apply_call<'a>(&self, slot: u16, names: impl ExactSizeIterator<Item = &'a Name>) -> Cmd {
        let topology = &self.topology;
        let on_cluster = topology.is_cluster();
        let mut call = scripts::APPLY.call(1 + 2 * names.len() + usize::from(on_cluster));
        if on_cluster {
            write_keys(call.arg(keys::in_slot(keys::COUNTER, slot)), names);
            call.arg(keys::absent(slot));
        } else {
            write_keys(call.arg(keys::COUNTER), names);
        }
        call.arg(match (on_cluster, topology.settings().replicas == Replicas::Exactly(0)) {
            (true, true) => "c",
            (true, false) => "cw",
            (false, true) => "",
            (false, false) => "w",
        });
        call
    }

    fn write_request(&self, call: &mut Cmd, Request { ticket, op, group, .. }: &Request) {
        call.arg(match op {
            Op::Join { wait: true } if ticket.other_limits => "join_any_limit",
            Op::Join { wait: false } if ticket.other_limits => "try_any_limit",
            Op::Join { wait: true } => "join",
            Op::Join { wait: false } => "try",
            Op::Poll => "poll",
            Op::Leave => "leave",
            Op::Downgrade => "downgrade",
            Op::Move { .. } => "move",
        });
        call.arg(id_text(ticket.id).as_slice());
        if let Op::Join { .. } = op {
            call.arg(self.kind_text(ticket)).arg(millis(ticket.lease));
            call.arg(self.identity.describe(ticket));
        } else if let Op::Move { from, token } = op {
            call.arg(id_text(*from).as_slice()).arg(millis(ticket.lease));
            call.arg(self.identity.describe(ticket)).arg(i64::from(*token)).arg(*group);
        }
    }

    /// As layout.lua describes it.
    fn kind_text(&self, ticket: &Ticket) -> String {
        let mut text = match ticket.kind {
            Kind::Mutex => "m".to_owned(),
            Kind::Write => "w".to_owned(),
            Kind::Read => "r".to_owned(),
            Kind::Permit(limit) => format!("p{limit}"),
        };
        if self.layout_of(&ticket.name) == Layout::Redisson {
            text.make_ascii_uppercase();
        }
        text
    }

    fn standing(&self, request: &Request, result: Value) -> Result<Standing> {
        let ticket = &request.ticket;
        if let Some(theirs) = rival_limit(&result) {
            ticket.check_beside(Kind::Permit(theirs))?;
        }
        match script_result(&ticket.name, result)? {
            Value::Int(GONE) => Ok(Standing::Gone),
            Value::Int(LEFT) => Ok(Standing::Left),
            Value::Int(BUSY) => Ok(Standing::Busy),
            Value::Int(token) => {
                Token::new(token).map(Standing::Held).ok_or_else(error::unexpected)
            }
            outlook => {
                let (ahead, expiry, foreign_type): (u32, i64, String) = error::parse(outlook)?;
                let expiry = u64::try_from(expiry).ok().map(Duration::from_millis);
                let hears = self.listener.hears();
                if hears
                    && foreign_type == "hash"
                    && self.layout_of(&ticket.name) == Layout::Redisson
                {
                    self.listener.watch(ticket);
                }
                let poll = match foreign_type.as_str() {
                    "" if hears => Duration::MAX,
                    "" => UNSUBSCRIBED_POLL * ahead.saturating_add(1),
                    _ => FOREIGN_POLL,
                };
                let recheck = lease::recheck(ticket.lease, expiry).min(poll);
                Ok(Standing::Waiting { recheck, place: None })
            }
        }
    }
}

pub(super) fn write_keys<'a>(call: &mut Cmd, names: impl Iterator<Item = &'a Name>) {
    for name in names {
        call.arg(name.as_str()).arg(keys::tickets(name));
    }
}

/// A script gives the error of one request as text, so that the others keep their results.
pub(super) fn script_result(name: &Name, result: Value) -> Result<Value> {
    let Value::BulkString(text) = result else { return Ok(result) };
    let text = String::from_utf8_lossy(&text);
    Err(match text.split_once(' ') {
        Some(("FORMAT", format)) => error::unreadable(&format!("the queue of lock {name}"), format),
        Some(("DATA", form)) => Error::new(
            ErrorKind::Incompatible,
            format!("the Redis key {name} holds a {form} that is not a lock: choose another name"),
        ),
        Some(("KEPT", form)) => Error::new(
            ErrorKind::Incompatible,
            format!(
                "the Redis key {name} holds a {form}, which may be an application's data, so it \
                 was left alone: if it is a lock, delete it by hand with redis-cli DEL {name}"
            ),
        ),
        Some(("READER", _)) => Error::invalid(format!(
            "read lock {name} cannot be detached in Redisson's layout, where a Java reader's \
             renewal would cut its time short: use the plain layout, or the write lock"
        )),
        _ => error::of_reply(&text),
    })
}

fn rival_limit(result: &Value) -> Option<NonZeroU32> {
    let Value::BulkString(text) = result else { return None };
    str::from_utf8(text.strip_prefix(b"LIMIT ")?).ok()?.parse().ok()
}

/// The id's `Display` form, without an allocation.
fn id_text(id: TicketId) -> [u8; 32] {
    let mut text = [0; 32];
    let bytes = (u128::from(id.client) << 64 | u128::from(id.serial)).to_be_bytes();
    // The two lengths match.
    let _ = hex::encode_to_slice(bytes, &mut text);
    text
}

/// Rounded up, so that the server never keeps less than the client counts on. A thousand years is
/// as good as for ever, and Redis refuses an expiry that overflows.
pub(super) fn millis(time: Duration) -> u64 {
    const LONGEST: u64 = 1000 * 365 * 24 * 60 * 60 * 1000;
    u64::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(LONGEST).clamp(1, LONGEST)
}
