//! Requests about tickets, as the scripts take and answer them.

use std::num::NonZeroU32;
use std::time::Duration;

use redis::{Cmd, Value};

use super::node::{Duty, Node};
use super::router::{Command, Errand, Purpose};
use super::settings::{Layout, Replicas};
use super::{Redis, error, keys, monitor, scripts};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lease;
use crate::base::name::Name;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::base::token::Token;
use crate::store::{Op, Renewal, Request, Standing};

/// How often the first waiter looks at a foreign holder that announces no release.
const SILENT_HOLDER_POLL: Duration = Duration::from_millis(100);
/// The same behind Redisson, which announces most: not those of RFairLock and RSpinLock.
const REDISSON_POLL: Duration = Duration::from_secs(1);
/// Without pub/sub, how long a waiter sleeps for each place that it is from the front.
const DEAF_POLL: Duration = Duration::from_millis(20);

const GONE: i64 = 0;
const LEFT: i64 = -1;
const BUSY: i64 = -2;

/// A token, or the yes to a renewal or a revocation.
fn is_positive(result: &Value) -> bool {
    matches!(result, Value::Int(1..))
}

/// Like a release, an eviction is safe to lose: the grant that follows waits for the replicas itself.
const BREAK: Errand =
    Errand { duty: Duty::Other, purpose: Purpose::Change(&|_| false), needs_acks: is_positive };
/// A renewal that only a cut-off primary has would let its holder overlap the next primary's.
const RENEWAL: Errand =
    Errand { duty: Duty::Renew, purpose: Purpose::Renewal, needs_acks: is_positive };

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
            Command::Batch(&scripts::APPLY, call)
        };
        let asks = |index: usize| matches!(sorted[index].1.op, Op::Join { .. } | Op::Poll);
        let slots = sorted.iter().enumerate().map(|(index, (_, request))| {
            let slot = self.slot_of(&request.ticket.name)?;
            if asks(index) { self.check_before_asking(slot) } else { Ok(slot) }
        });
        let work =
            Errand { duty: Duty::Work, purpose: Purpose::Change(&asks), needs_acks: is_positive };
        let results = self.router.send_batched(&work, slots, &build).await;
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
            for Renewal { ticket, lease, token, .. } in renewals {
                call.arg(id_text(ticket.id).as_slice()).arg(millis(*lease));
                match token {
                    Some(token) => call.arg(i64::from(*token)),
                    None => call.arg(""),
                };
            }
            Command::Batch(&scripts::RENEW, call)
        };
        let slots =
            batch.iter().map(|renewal| Ok(self.topology().slot(renewal.ticket.name.as_str())));
        let results = self.router.send_batched(&RENEWAL, slots, &build).await;
        let results = batch.iter().zip(results);
        results
            .map(|(renewal, result)| {
                Ok(is_positive(&script_result(&renewal.ticket.name, result?)?))
            })
            .collect()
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
            Command::Batch(&scripts::APPLY, call)
        };
        let slots = [self.slot_of(name)].into_iter();
        let result = self.router.send_batched(&BREAK, slots, &build).await.pop();
        Ok(script_result(name, result.ok_or_else(error::unexpected)??)? != Value::Int(GONE))
    }

    /// Keeps tickets out of a server whose grants would not count.
    fn check_before_asking(&self, slot: u16) -> Result<u16> {
        let node = self.topology().node_for(slot)?;
        node.check_before_asking().inspect_err(|_| monitor::keep(&self.router.topology, &node))?;
        Ok(slot)
    }

    /// The slot of a name that may be locked here.
    pub(super) fn slot_of(&self, name: &Name) -> Result<u16> {
        keys::check_not_redissons(name)?;
        if self.topology().is_cluster() && self.layout_of(name) == Layout::Redisson {
            keys::check_redisson_slot(name)?;
        }
        Ok(self.topology().slot(name.as_str()))
    }

    /// Java never takes a run-once lock, and each would leave a token counter behind.
    fn layout_of(&self, name: &Name) -> Layout {
        match self.topology().settings().layout {
            Layout::Redisson if !name.is_run_once() => Layout::Redisson,
            _ => Layout::Plain,
        }
    }

    /// A call of apply.lua, up to its first request.
    fn apply_call<'a>(&self, slot: u16, names: impl ExactSizeIterator<Item = &'a Name>) -> Cmd {
        let topology = self.topology();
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

    fn write_request(&self, call: &mut Cmd, Request { ticket, op, .. }: &Request) {
        call.arg(match op {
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
                let poll = match foreign_type.as_str() {
                    "" if hears => Duration::MAX,
                    "" => DEAF_POLL * ahead.saturating_add(1),
                    "hash" if hears && self.layout_of(&ticket.name) == Layout::Redisson => {
                        self.listener.watch(ticket);
                        REDISSON_POLL
                    }
                    _ => SILENT_HOLDER_POLL,
                };
                Ok(Standing::Waiting {
                    recheck: lease::recheck(ticket.lease, expiry).min(poll),
                    place: None,
                })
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
