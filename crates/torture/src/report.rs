//! The tables that a run prints, in Markdown, and what it says of a failure.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::{self, Breach};
use crate::history::{Event, Id, Peer, Work};
use crate::round::Goal;
use crate::soak::Growth;

/// How many violations of one kind are shown for a store.
const SHOWN: usize = 3;

pub(crate) const TORTURE_COLUMNS: &[&str] = &[
    "Grants",
    "Faults",
    "Guards lost",
    "Fenced writes",
    "Stale writes refused",
    "Batched requests",
    "Run-once runs",
    "Places checked",
    "Breaks",
    "Interruptions",
    "Peers' grants",
    "Excused overlaps",
    "Excused reruns",
    "Resumed in",
    "Time",
    "Violations",
];
pub(crate) const SOAK_COLUMNS: &[&str] = &[
    "Names",
    "Memory (KiB)",
    "Tasks",
    "Open files",
    "Left in the store",
    "Token counters",
    "Time",
];

/// One store's line of a table, and what went wrong there.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub cells: Vec<String>,
    pub failures: Vec<String>,
}

/// A mild round has no goal.
pub(crate) fn torture(
    history: &[Event],
    peers: &[Peer],
    goal: Option<Goal>,
    fence: bool,
    took: Duration,
) -> Row {
    let verdict = if goal.is_some() { check::check(history) } else { check::check_mild(history) };
    let count = |matches: fn(&Event) -> bool| history.iter().filter(|it| matches(it)).count();
    let excused = |breach| verdict.excused.iter().filter(|it| **it == breach).count();
    let grants = count(|it| matches!(it, Event::Granted(_)));
    let faults = count(|it| matches!(it, Event::Fault(_)));
    let mut lost: Vec<_> = history.iter().filter_map(lost_guard).collect();
    lost.sort();
    lost.dedup();
    let places = count(|it| matches!(it, Event::Queued { .. }));
    let breaks = count(|it| matches!(it, Event::Breaking { now: false, .. }));
    let grants_of = |peer| {
        let is_its = |it: &&Event| matches!(it, Event::Granted(it) if it.work == Work::Peer(peer));
        history.iter().filter(is_its).count()
    };
    let numbers = [
        grants,
        faults,
        lost.len(),
        count(|it| matches!(it, Event::Credited { .. })),
        count(|it| matches!(it, Event::FencedOff)),
        count(|it| matches!(it, Event::Applied { .. })),
        count(|it| matches!(it, Event::Ran { .. } | Event::Effect { .. })),
        places,
        breaks,
        count(|it| matches!(it, Event::Answered { answer, .. } if answer.says_interrupted())),
        peers.iter().copied().map(grants_of).sum(),
        excused(Breach::Overlap),
        excused(Breach::RanTwice),
    ];
    let mut cells: Vec<_> = numbers.iter().map(ToString::to_string).collect();
    cells.push(check::resumed_after(history).map_or("never".to_owned(), seconds));
    cells.push(seconds(took));
    cells.push(verdict.violations.len().to_string());

    let (expected, mut others): (Vec<_>, Vec<_>) =
        verdict.violations.iter().partition(|it| !fence && it.breach == Breach::UpdateLost);
    others.sort_by_key(|violation| violation.breach as u8);
    let of_each_kind =
        others.chunk_by(|a, b| a.breach == b.breach).flat_map(|it| it.iter().take(SHOWN));
    let mut failures: Vec<_> = of_each_kind.map(ToString::to_string).collect();
    if !fence && expected.is_empty() {
        failures.push("no update was lost without `fence`, so this run proves nothing".to_owned());
    }
    if let Some(goal) = goal
        && (grants < goal.grants || faults < goal.faults)
    {
        failures.push(format!("only {grants} grants and {faults} faults in {:?}", goal.limit));
    }
    if goal.is_some() && !check::has_input(history) {
        failures.push("no waiter, break or batch was seen, so checks had no input".to_owned());
    }
    if !failures.is_empty() {
        failures.push(format!("the whole history is in {}", save(history).display()));
    }
    Row { cells, failures }
}

fn save(history: &[Event]) -> PathBuf {
    let file = tempfile::Builder::new().prefix("torture-").suffix(".jsonl").tempfile();
    let (file, path) = file.unwrap().keep().unwrap();
    let mut file = BufWriter::new(file);
    for event in history {
        writeln!(file, "{}", serde_json::to_string(event).unwrap()).unwrap();
    }
    path
}

fn lost_guard(event: &Event) -> Option<Id> {
    match event {
        Event::Lost { id, .. } => Some(*id),
        _ => None,
    }
}

pub(crate) fn soak(names: u64, growth: &Growth, took: Duration) -> Row {
    let Growth { warm, peak, counters } = growth;
    let cells = vec![
        names.to_string(),
        format!("{} → {}", warm.memory_kib, peak.memory_kib),
        format!("{} → {}", warm.tasks, peak.tasks),
        format!("{} → {}", warm.files, peak.files),
        warm.stored.max(peak.stored).to_string(),
        counters.to_string(),
        seconds(took),
    ];
    let failure = (!growth.is_within_limits(names))
        .then(|| format!("it grew from {warm:?} to {peak:?}, with {counters} token counters"));
    Row { cells, failures: failure.into_iter().collect() }
}

pub(crate) fn print_table(columns: &[&str], rows: &[(&str, Row)]) {
    println!("| Store | {} |", columns.join(" | "));
    println!("|---|{}", "--:|".repeat(columns.len()));
    for (store, row) in rows {
        println!("| {store} | {} |", row.cells.join(" | "));
    }
}

fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}
