//! Run-once says "interrupted" only if some work may have begun.
//!
//! A caller marks its key before its work begins. If it is killed in between, or cannot reach the
//! store to take the mark back, no other client can tell. That excuses the answer, but only until
//! the caller has had its chance.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use super::trouble::Troubles;
use super::{Breach, Clock, Judge};
use crate::history::{Answer, Event, Id, LEASE, Time};

/// A call that is cancelled takes its mark back in the background, within this long.
const TAKING_BACK: Duration = LEASE.checked_div(4).unwrap();

struct Call<'a> {
    id: Id,
    key: &'a str,
    retries: bool,
    from: Time,
    /// `Time::MAX` if its process was killed first.
    to: Time,
    answer: Answer,
    /// When its work was on record as failed, which does not count as an interruption.
    withdrawn: Time,
}

pub(super) fn check(history: &[Event], troubles: &Troubles, judge: &mut Judge<'_>) {
    let mut calls = HashMap::new();
    for event in history {
        match *event {
            Event::Called { id, ref key, at, retries } => {
                let (to, answer, withdrawn) = (Time::MAX, Answer::None, Time::MAX);
                let call = Call { id, key, retries, from: at, to, answer, withdrawn };
                calls.insert(id, call);
            }
            Event::Answered { id, at, answer } => {
                let call = calls.get_mut(&id).expect("a call comes first");
                (call.to, call.answer) = (at, answer);
            }
            Event::Withdrawn { id, at } => {
                let call = calls.get_mut(&id).expect("a call comes first");
                call.withdrawn = at;
            }
            _ => {}
        }
    }
    let mut calls: Vec<_> = calls.into_values().collect();
    calls.sort_by_key(|call| (call.key, call.from));
    for calls in calls.chunk_by(|a, b| a.key == b.key) {
        let told = calls.iter().filter(|call| call.answer.says_interrupted());
        let earlier = |told: &Call<'_>| -> Vec<_> {
            calls.iter().filter(|call| call.id != told.id && call.from < told.to).collect()
        };
        let mut unexplained =
            told.filter(|told| !earlier(told).iter().any(|call| call.explains(told, troubles)));
        if let Some(told) = unexplained.next() {
            let shown = earlier(told).into_iter().take(5).chain([told]);
            let evidence = shown.map(ToString::to_string).collect();
            judge.convict(Breach::FalselyInterrupted, Some(calls[0].from), evidence);
        }
    }
}

impl Call<'_> {
    fn explains(&self, told: &Self, troubles: &Troubles) -> bool {
        let worker = self.id.0;
        if let Answer::Claimed { .. } = self.answer {
            return told.from < self.withdrawn;
        }
        // A caller that retries puts its own mark over a false one, and so makes it last.
        troubles.touch(worker, self.from, self.to.saturating_add(TAKING_BACK))
            && (told.retries || told.from < troubles.caught_up(worker, self.to))
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, key, from, to, answer, .. } = *self;
        write!(f, "{} to {}: {id} asks for key {key:?}: {answer:?}", Clock(from), Clock(to))?;
        if self.withdrawn != Time::MAX {
            write!(f, ", and withdrawn at {}", Clock(self.withdrawn))?;
        }
        Ok(())
    }
}
