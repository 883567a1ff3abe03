//! Exclusion, the margin and tokens.

use super::spans::{Span, Spans, leave_room};
use super::{Breach, Clock, Judge};
use crate::history::{Event, Excuse, Grant, LEASE, Mode, Time, Work};

pub(super) fn check_promises(history: &[Event], spans: &Spans<'_>, judge: &mut Judge<'_>) {
    for event in history {
        match *event {
            // A peer promises nothing: its span is what it turned out to have held.
            Event::Granted(Grant { work: Work::Peer(_), .. }) => {}
            Event::Granted(Grant { id, at, until, .. }) | Event::Extended { id, at, until } => {
                check_margin(&spans.0[&id], until.saturating_sub(at), judge);
            }
            Event::Lost { id, at } => check_loss(&spans.0[&id], at, judge),
            _ => {}
        }
    }
}

pub(super) fn check_names(spans: &Spans<'_>, judge: &mut Judge<'_>) {
    for spans in spans.by_name().values() {
        check_exclusion(spans, judge);
        check_tokens(spans, judge);
    }
}

/// All processes here share a clock, so a missing margin would never show as an overlap.
fn check_margin(span: &Span<'_>, validity: Time, judge: &mut Judge<'_>) {
    if validity > LEASE - LEASE / 10 {
        let promise = format!("it promised {validity:?} of a {LEASE:?} lease");
        judge.convict(Breach::NoMargin, None, vec![span.to_string(), promise]);
    }
}

fn check_loss(span: &Span<'_>, at: Time, judge: &mut Judge<'_>) {
    if at < span.promised && at < span.broken {
        let loss = format!("{}: lost, but promised until {}", Clock(at), Clock(span.promised));
        let during = (span.grant.asked.max(at.saturating_sub(LEASE)), at);
        let evidence = vec![span.to_string(), loss];
        judge.convict_unless(&[Excuse::TicketLost], Breach::TicketVanished, during, evidence);
    }
}

fn check_exclusion(spans: &[&Span<'_>], judge: &mut Judge<'_>) {
    let mut valid: Vec<&Span<'_>> = Vec::new();
    for span in spans.iter().filter(|span| !span.is_empty()) {
        let at = span.grant.at;
        valid.retain(|earlier| earlier.end() > at);
        let fits = leave_room(&valid, span.grant.mode);
        valid.push(span);
        if !fits {
            let evidence = valid.iter().map(ToString::to_string).collect();
            judge.convict_unless(excuses(&valid), Breach::Overlap, (at, at), evidence);
        }
    }
}

fn check_tokens(spans: &[&Span<'_>], judge: &mut Judge<'_>) {
    // The grants that raised the highest token so far, in order.
    let mut peaks: Vec<&Span<'_>> = Vec::new();
    for span in spans {
        let Grant { token: token @ Some(_), mode: Mode::Exclusive, asked, at, .. } = *span.grant
        else {
            continue;
        };
        let first_not_below = peaks.partition_point(|peak| peak.grant.token < token);
        let Some(peak) = peaks.get(first_not_below) else {
            peaks.push(span);
            continue;
        };
        let evidence = vec![peak.to_string(), span.to_string()];
        // Overlapping holders may hear of their grants in either order. Nothing else is excused.
        if asked >= peak.grant.at || token == peak.grant.token {
            judge.convict(Breach::TokenFell, Some(at), evidence);
        } else if span.evicted > peak.grant.at {
            judge.convict_unless(excuses(&[peak, span]), Breach::TokenFell, (at, at), evidence);
        }
    }
}

/// What could have let these hold together.
fn excuses(holders: &[&Span<'_>]) -> &'static [Excuse] {
    let has_peer = holders.iter().any(|holder| matches!(holder.grant.work, Work::Peer(_)));
    if has_peer { &[Excuse::PeerAdmitted] } else { &[] }
}
