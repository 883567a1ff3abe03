//! The run-once records of `memory:`.

use std::collections::{BTreeSet, HashMap};

use super::SWEPT_PER_REQUEST;
use crate::base::clock::Moment;
use crate::base::name::Name;
use crate::store::{Record, RecordOp, RecordReply, RecordRequest};

#[derive(Default)]
pub(super) struct Records {
    by_name: HashMap<Name, (Record, Moment)>,
    by_expiry: BTreeSet<(Moment, Name)>,
}

impl Records {
    pub(super) fn apply(&mut self, request: &RecordRequest, now: Moment) -> RecordReply {
        self.sweep(now);
        let name = &request.name;
        let live = self.by_name.get(name).filter(|(_, expires)| *expires > now);
        let found = live.map(|(record, _)| record.clone());
        let RecordOp::Swap { expected, new } = &request.op else {
            return RecordReply::Found(found);
        };
        let version = found.as_ref().map(|record| record.version);
        if version != *expected && version != new.as_ref().map(|(record, _)| record.version) {
            return RecordReply::Found(found);
        }
        self.remove(name);
        if let Some((record, keep)) = new {
            self.by_name.insert(name.clone(), (record.clone(), now + *keep));
            self.by_expiry.insert((now + *keep, name.clone()));
        }
        RecordReply::Swapped
    }

    pub(super) fn under(&self, prefix: &str, now: Moment) -> Vec<(Name, Record)> {
        let live = self.by_name.iter().filter(|(_, (_, expires))| *expires > now);
        let named = live.filter(|(name, _)| name.as_str().starts_with(prefix));
        named.map(|(name, (record, _))| (name.clone(), record.clone())).collect()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Name> {
        self.by_name.keys()
    }

    fn sweep(&mut self, now: Moment) {
        for _ in 0..SWEPT_PER_REQUEST {
            match self.by_expiry.first() {
                Some((expires, name)) if *expires <= now => self.remove(&name.clone()),
                _ => break,
            }
        }
    }

    fn remove(&mut self, name: &Name) {
        if let Some((name, (_, expires))) = self.by_name.remove_entry(name) {
            self.by_expiry.remove(&(expires, name));
        }
    }
}
