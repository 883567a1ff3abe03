//! Work resumes once the faults end, nobody starves, and work leaves no ticket behind.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Breach, Clock, Judge};
use crate::history::{Event, Time, Work, WorkerId};

/// How long after the last fault every task of every worker has to be granted a lock.
pub(crate) const RESUME_BOUND: Duration = Duration::from_secs(40);

pub(super) fn check(history: &[Event], judge: &mut Judge<'_>) {
    let Some((calm, waits)) = waits_after_calm(history) else {
        return judge.convict(Breach::Stalled, None, vec!["the faults never ended".to_owned()]);
    };
    let (served, idle): (Vec<_>, Vec<_>) =
        waits.iter().partition(|(_, (_, wait))| wait.is_some_and(|wait| wait <= RESUME_BOUND));
    for ((worker, task), (work, _)) in idle {
        let others_were = served.iter().any(|(_, (other, _))| other == work);
        let line = format!(
            "task {task} of worker {worker} had no {work:?} within {RESUME_BOUND:?} of {}",
            Clock(calm)
        );
        let breach = if others_were { Breach::Starved } else { Breach::Stalled };
        judge.convict(breach, Some(calm), vec![line]);
    }
    for event in history {
        match event {
            Event::Left { names, .. } if !names.is_empty() => {
                judge.convict(Breach::TicketLeft, None, names.iter().take(5).cloned().collect());
            }
            Event::Failed { worker, at, error } => {
                let line = format!("{}: worker {worker}: {error}", Clock(*at));
                judge.convict(Breach::UnexpectedError, Some(*at), vec![line]);
            }
            _ => {}
        }
    }
}

/// How long it took after the last fault until all work was going on again, if it is.
pub(crate) fn resumed_after(history: &[Event]) -> Option<Duration> {
    let waits: Option<Vec<_>> = waits_after_calm(history)?.1.into_values().map(|it| it.1).collect();
    waits?.into_iter().max()
}

/// For each task of each living worker, its work and how long it waited.
type Waits = BTreeMap<(WorkerId, usize), (Work, Option<Duration>)>;

fn waits_after_calm(history: &[Event]) -> Option<(Time, Waits)> {
    let mut calm = None;
    let mut waits = Waits::new();
    for event in history {
        match *event {
            Event::Started { worker, ref tasks } => {
                waits.extend(
                    tasks.iter().zip(0..).map(|(work, task)| ((worker, task), (*work, None))),
                );
            }
            Event::Killed { worker, .. } => waits.retain(|(other, _), _| *other != worker),
            Event::Calm { at } => calm = Some(at),
            Event::Granted(ref grant) => {
                if let Some((_, wait)) = waits.get_mut(&(grant.id.0, grant.task)) {
                    *wait = wait.or(calm.and_then(|calm| grant.at.checked_sub(calm)));
                }
            }
            _ => {}
        }
    }
    Some((calm?, waits))
}
