//! A lock is not lost without need.

use std::collections::HashSet;

use super::spans::Spans;
use super::trouble::{RECOVERY, Troubles};
use super::{Breach, Clock, Judge};
use crate::history::{Event, Work};

/// Without `troubles`, nothing excuses a loss.
pub(super) fn check(
    history: &[Event],
    spans: &Spans<'_>,
    troubles: Option<&Troubles>,
    judge: &mut Judge<'_>,
) {
    let mut seen = HashSet::new();
    for event in history {
        let Event::Lost { id, at } = *event else { continue };
        let span = &spans.0[&id];
        let is_explained = troubles.is_some_and(|troubles| {
            // A loss before the promised time is judged as a ticket that vanished.
            at < span.promised
                || span.broken <= at
                // Some of these expire on purpose.
                || span.grant.work == Work::FencedWrite
                || troubles.touch(id.0, at.saturating_sub(RECOVERY), at)
        });
        if !is_explained && seen.insert(id) {
            let evidence = vec![span.to_string(), format!("{}: lost", Clock(at))];
            judge.convict(Breach::NeedlessLoss, Some(at), evidence);
        }
    }
}
