//! A request applies at most once, and as its caller was told. No fault excuses anything here.

use std::collections::HashMap;

use super::{Breach, Judge};
use crate::history::Event;

pub(super) fn check(history: &[Event], judge: &mut Judge<'_>) {
    let mut applied = HashMap::new();
    for event in history {
        if let Event::Applied { id, token } = event
            && let Some(other) = applied.insert(id, token)
        {
            let line = format!("{id} was committed under tokens {other} and {token}");
            judge.convict(Breach::AppliedTwice, None, vec![line]);
        }
    }
    for event in history {
        let (id, told) = match event {
            Event::Served { id, token } => (id, Some(token)),
            Event::LeftOut { id } => (id, None),
            _ => continue,
        };
        let truth = applied.get(id).copied();
        if told != truth {
            let line = format!("{id} was told of a commit under {told:?}, and had {truth:?}");
            judge.convict(Breach::FalseAnswer, None, vec![line]);
        }
    }
}
