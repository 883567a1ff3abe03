//! A ticket that was queued before another asked is not granted after it, unless it lapsed.
//!
//! A caller may hear of its grant late, so the order in which two hear proves nothing by itself.
//! What does is that later callers held so much of the lock that it left no room for this one.

use super::spans::{Span, Spans, leave_room};
use super::trouble::Troubles;
use super::{Breach, Clock, Judge};
use crate::history::{Event, Peer, Time, Work};

pub(super) fn check(
    history: &[Event],
    spans: &Spans<'_>,
    troubles: &Troubles,
    judge: &mut Judge<'_>,
) {
    let by_name = spans.by_name();
    for event in history {
        let Event::Queued { id, seen, joined_by } = *event else { continue };
        let waiter = &spans.0[&id];
        let (asked, granted) = (waiter.grant.asked, waiter.grant.at);
        // A caller whose ticket lapses queues afresh, and then only its last ticket has a place.
        let (queued, how) = match joined_by {
            _ if !troubles.touch(id.0, asked, granted) => (seen, "and nothing made it lapse"),
            Some(joined_by) => (seen.max(joined_by), "with the ticket that was granted"),
            None => continue,
        };
        let all = &by_name[&*waiter.grant.name];
        let since = |time| all.partition_point(|span| span.grant.at < time);
        let meanwhile = &all[since(queued.min(granted))..since(granted)];
        if let Some(later) = overtakers(waiter, queued, meanwhile) {
            let mut evidence = vec![format!("{}: {id} is in the queue, {how}", Clock(queued))];
            evidence.extend(later.iter().chain([&waiter]).map(ToString::to_string));
            judge.convict(Breach::Overtaken, Some(granted), evidence);
        }
    }
}

/// Those of `meanwhile` that asked after `queued`, and together left no room for the waiter.
fn overtakers<'a>(
    waiter: &Span<'_>,
    queued: Time,
    meanwhile: &[&'a Span<'a>],
) -> Option<Vec<&'a Span<'a>>> {
    let mut holders: Vec<&Span<'_>> = Vec::new();
    for span in meanwhile.iter().filter(|span| span.grant.asked > queued && keeps_order(span)) {
        holders.retain(|earlier| earlier.end() > span.grant.at);
        holders.push(span);
        if !leave_room(&holders, waiter.grant.mode) {
            return Some(holders);
        }
    }
    None
}

/// Other libraries get no place in our order.
fn keeps_order(span: &Span<'_>) -> bool {
    !matches!(span.grant.work, Work::Peer(peer) if peer != Peer::Released)
}
