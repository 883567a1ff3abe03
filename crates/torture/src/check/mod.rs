//! Holds a history against the promises of docs/manual/guarantees.md and docs/manual/run-once.md.
//!
//! It knows nothing of stores or processes, and shares no code with the library.

mod batches;
mod effects;
mod guards;
mod interruptions;
mod losses;
mod order;
mod progress;
mod spans;
#[cfg(test)]
mod tests;
mod trouble;

use std::fmt;
use std::time::Duration;

pub(crate) use self::progress::{RESUME_BOUND, resumed_after};
use self::spans::Spans;
pub(crate) use self::trouble::RECOVERY;
use self::trouble::Troubles;
use crate::history::{Event, Excuse, Fault, LEASE, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Breach {
    /// Conflicting guards were valid at once.
    Overlap,
    /// A guard promised more than its lease less the margin.
    NoMargin,
    /// A guard was lost before the time that it had promised.
    TicketVanished,
    /// A guard ran out, though its renewals could have reached the store.
    NeedlessLoss,
    TokenFell,
    /// A waiter was passed by a caller that asked after it was queued.
    Overtaken,
    UpdateLost,
    /// A request of a batch was committed twice.
    AppliedTwice,
    /// A request got a result and was not committed, or was said to be left out and was.
    FalseAnswer,
    RanTwice,
    /// A transaction's run-once effect was committed twice.
    EffectTwice,
    /// Run-once reported an interruption, though no work had begun.
    FalselyInterrupted,
    /// Nobody was granted some kind of work after the faults.
    Stalled,
    /// Others were, but one task was not.
    Starved,
    TicketLeft,
    UnexpectedError,
}

#[derive(Debug)]
pub(crate) struct Violation {
    pub breach: Breach,
    /// The few events that show it, a line each.
    pub evidence: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Verdict {
    pub violations: Vec<Violation>,
    /// Breaches that the docs allow a fault of that time to cause.
    pub excused: Vec<Breach>,
}

pub(crate) fn check(history: &[Event]) -> Verdict {
    let mut judge = Judge::of(history);
    let (spans, troubles) = (Spans::of(history), Troubles::of(history, &judge.faults));
    guards::check_promises(history, &spans, &mut judge);
    guards::check_names(&spans, &mut judge);
    losses::check(history, &spans, Some(&troubles), &mut judge);
    order::check(history, &spans, &troubles, &mut judge);
    interruptions::check(history, &troubles, &mut judge);
    effects::check(history, &mut judge);
    batches::check(history, &mut judge);
    progress::check(history, &mut judge);
    judge.verdict
}

/// For a round whose faults excuse no loss at all.
pub(crate) fn check_mild(history: &[Event]) -> Verdict {
    let (mut judge, spans) = (Judge::of(history), Spans::of(history));
    guards::check_names(&spans, &mut judge);
    losses::check(history, &spans, None, &mut judge);
    progress::check(history, &mut judge);
    judge.verdict
}

/// Whether a waiter has been listed, a holder broken and a request served, which some of the checks need.
pub(crate) fn has_input(history: &[Event]) -> bool {
    history.iter().any(|event| matches!(event, Event::Queued { .. }))
        && history.iter().any(|event| matches!(event, Event::Breaking { now: false, .. }))
        && history.iter().any(|event| matches!(event, Event::Served { .. }))
}

pub(crate) fn has_lost_update(ledger: &[Event]) -> bool {
    check(ledger).violations.iter().any(|violation| violation.breach == Breach::UpdateLost)
}

struct Judge<'a> {
    faults: Vec<&'a Fault>,
    verdict: Verdict,
}

impl<'a> Judge<'a> {
    fn of(history: &'a [Event]) -> Self {
        let faults = history.iter().filter_map(|event| match event {
            Event::Fault(fault) => Some(fault),
            _ => None,
        });
        Self { faults: faults.collect(), verdict: Verdict::default() }
    }

    /// Reports a breach, with the faults that may have led to it.
    fn convict(&mut self, breach: Breach, at: Option<Time>, mut evidence: Vec<String>) {
        let near =
            |fault: &&&Fault| at.is_some_and(|at| fault.from <= at && at <= fault.to + 2 * LEASE);
        evidence.extend(self.faults.iter().filter(near).map(|fault| {
            format!("{} to {}: fault: {}", Clock(fault.from), Clock(fault.to), fault.what)
        }));
        self.verdict.violations.push(Violation { breach, evidence });
    }

    /// The same, unless a fault with one of these excuses happened at some time in `from..=to`.
    /// A holder whose ticket it took may go on for a lease.
    fn convict_unless(
        &mut self,
        excuses: &[Excuse],
        breach: Breach,
        (from, to): (Time, Time),
        evidence: Vec<String>,
    ) {
        let explains = |fault: &&Fault| {
            fault.excuses.iter().any(|excuse| excuses.contains(excuse))
                && fault.from <= to
                && from <= fault.to + LEASE
        };
        if self.faults.iter().any(explains) {
            self.verdict.excused.push(breach);
        } else {
            self.convict(breach, Some(to), evidence);
        }
    }
}

/// A time, in seconds to the microsecond.
struct Clock(Duration);

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.6}", self.0.as_secs_f64())
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.breach)?;
        self.evidence.iter().try_for_each(|line| write!(f, "\n    {line}"))
    }
}
