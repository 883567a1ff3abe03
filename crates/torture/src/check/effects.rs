//! Fenced updates and run-once.

use std::collections::{HashMap, HashSet};

use super::{Breach, Clock, Judge};
use crate::history::{Event, Excuse, Id, Time};

pub(super) fn check(history: &[Event], judge: &mut Judge<'_>) {
    check_ledger(history, judge);
    let mut keys = HashMap::<_, Key>::new();
    for event in history {
        match *event {
            Event::Ran { ref key, id, at, is_retry } => {
                keys.entry(key).or_default().runs.push(Run { at, id, is_retry });
            }
            Event::Recorded { ref key, id, at } => {
                keys.entry(key).or_default().records.push((at, id))
            }
            _ => {}
        }
    }
    for (name, key) in keys {
        key.check(name, judge);
    }
}

/// No fault of the lock's store excuses anything here.
fn check_ledger(history: &[Event], judge: &mut Judge<'_>) {
    let (mut balances, mut effects) = (HashMap::new(), HashSet::new());
    for event in history {
        match event {
            Event::Credited { account, balance, token } => {
                if let Some(other) = balances.insert((account, balance), token) {
                    let line =
                        format!("tokens {other} and {token} both raised {account} to {balance}");
                    judge.convict(Breach::UpdateLost, None, vec![line]);
                }
            }
            Event::Effect { key } if !effects.insert(key) => {
                judge.convict(Breach::EffectTwice, None, vec![format!("key {key}")]);
            }
            _ => {}
        }
    }
}

#[derive(Default)]
struct Key {
    runs: Vec<Run>,
    records: Vec<(Time, Id)>,
}

struct Run {
    at: Time,
    id: Id,
    is_retry: bool,
}

impl Key {
    /// That no two runs overlap is checked with the other guards.
    fn check(mut self, name: &str, judge: &mut Judge<'_>) {
        self.runs.sort_by_key(|run| run.at);
        self.records.sort();
        let mut convict = |what: [&str; 2], first: (Time, Id), second: (Time, Id)| {
            let line = |what, (at, id)| format!("{}: key {name}: {id} {what}", Clock(at));
            let evidence = vec![line(what[0], first), line(what[1], second)];
            // The record was written at some time after its run began.
            let from = self.runs.iter().find(|run| run.id == first.1).map_or(first.0, |run| run.at);
            judge.convict_unless(
                &[Excuse::RecordLost],
                Breach::RanTwice,
                (from, second.0),
                evidence,
            );
        };
        for [first, second] in self.runs.array_windows().filter(|[_, second]| !second.is_retry) {
            let what = ["ran", "ran, though it had not chosen to retry that"];
            convict(what, (first.at, first.id), (second.at, second.id));
        }
        let Some(&record) = self.records.first() else { return };
        if let Some(late) = self.runs.iter().find(|run| run.is_retry && run.at > record.0) {
            convict(["is on record", "ran"], record, (late.at, late.id));
        } else if let Some(&other) = self.records.iter().find(|other| other.1 != record.1) {
            convict(["is on record"; 2], record, other);
        }
    }
}
