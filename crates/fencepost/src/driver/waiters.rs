//! This client's waiting tickets, by name and in the order of their queue.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use crate::base::clock::Moment;
use crate::base::name::Name;
use crate::base::token::Token;

#[derive(Default)]
pub(super) struct Waiters(HashMap<Name, OfName>);

struct OfName {
    /// Each one's place and key.
    order: BTreeSet<(Token, u64)>,
    first_since: Moment,
}

impl Waiters {
    pub(super) fn count(&self, name: &Name) -> usize {
        self.0.get(name).map_or(0, |waiters| waiters.order.len())
    }

    /// How long this waiter has been the first for its name, if it is.
    pub(super) fn first_for(&self, name: &Name, key: u64, now: Moment) -> Option<Duration> {
        let waiters = self.0.get(name).filter(|waiters| waiters.first() == Some(key))?;
        Some(now.since(waiters.first_since))
    }

    /// Moves a waiter from one place to another, where `None` is outside the queue. Gives the keys
    /// of the first waiter before and after.
    pub(super) fn relocate(
        &mut self,
        name: &Name,
        key: u64,
        [from, to]: [Option<Token>; 2],
        now: Moment,
    ) -> [Option<u64>; 2] {
        let empty = || OfName { order: BTreeSet::new(), first_since: now };
        let waiters = self.0.entry(name.clone()).or_insert_with(empty);
        let before = waiters.first();
        if let Some(place) = from {
            waiters.order.remove(&(place, key));
        }
        waiters.order.extend(to.map(|place| (place, key)));
        let after = waiters.first();
        if after.is_none() {
            self.0.remove(name);
        } else if after != before {
            waiters.first_since = now;
        }
        [before, after]
    }
}

impl OfName {
    fn first(&self) -> Option<u64> {
        self.order.first().map(|(_, key)| *key)
    }
}
