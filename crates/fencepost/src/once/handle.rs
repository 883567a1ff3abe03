//! One key's record in the store.

use std::time::Duration;

use super::body::Entry;
use super::key::Key;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::client::Client;
use crate::store::{Record, RecordOp, RecordReply, RecordRequest};

#[derive(Clone, Debug)]
pub(super) struct Ledger {
    pub client: Client,
    pub key: Key,
    /// Of both the record and the lock.
    pub name: Name,
}

/// A record that has been read.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub version: i64,
    pub entry: Entry,
}

impl Ledger {
    pub(super) fn new(client: &Client, key: Key) -> Self {
        Self { client: client.clone(), name: client.namespace().run_once_name(key.digest()), key }
    }

    /// The name as the caller would give it.
    pub(super) fn lock_name(&self) -> String {
        self.client.namespace().strip(&self.name).to_owned()
    }

    /// The cheapest look, which may be out of date.
    pub(super) async fn glance(&self) -> Result<Option<Seen>> {
        self.decode(found(self.send(RecordOp::Read).await?))
    }

    pub(super) async fn read(&self) -> Result<Option<Seen>> {
        self.decode(self.read_raw().await?)
    }

    /// `seen`, unless it is a mark that arrived after it was withdrawn. That one is removed.
    pub(super) async fn unless_withdrawn(&self, mut seen: Option<Seen>) -> Result<Option<Seen>> {
        while let Some(mark) = &seen
            && self.is_withdrawn(mark).await?
        {
            seen = self.decode(found(self.swap(Some(mark.version), None).await?))?;
        }
        Ok(seen)
    }

    pub(super) async fn is_withdrawn(&self, seen: &Seen) -> Result<bool> {
        Ok(seen.entry.runner().is_some()
            && self.withdrawal_of(seen.version).read_raw().await?.is_some())
    }

    /// The record that says, by being there, that the mark of this version counts for nothing.
    pub(super) fn withdrawal_of(&self, version: i64) -> Self {
        let name = Name::stored(&format!("{}:withdrawn:{version}", self.name.as_str()));
        Self { name, ..self.clone() }
    }

    /// Swapping nothing for nothing changes no record, and is never answered from a stale copy.
    pub(super) async fn read_raw(&self) -> Result<Option<Record>> {
        self.swap(None, None).await.map(found)
    }

    pub(super) async fn swap(
        &self,
        expected: Option<i64>,
        new: Option<(Record, Duration)>,
    ) -> Result<RecordReply> {
        self.send(RecordOp::Swap { expected, new }).await
    }

    pub(super) fn decode(&self, record: Option<Record>) -> Result<Option<Seen>> {
        let Some(Record { version, body }) = record else { return Ok(None) };
        Ok(Some(Seen { version, entry: Entry::decode(&self.key, &body)? }))
    }

    async fn send(&self, op: RecordOp) -> Result<RecordReply> {
        self.client.driver().record(RecordRequest { name: self.name.clone(), op }).await
    }
}

/// An entry, ready to be written under a version of its own.
pub(super) fn new_record(entry: &Entry) -> Result<Record> {
    let random = getrandom::u64().map_err(|error| {
        Error::new(ErrorKind::Store, format!("cannot draw a version for a record: {error}"))
    })?;
    Ok(Record { version: (random >> 1).cast_signed().max(1), body: entry.encode().into() })
}

fn found(reply: RecordReply) -> Option<Record> {
    match reply {
        RecordReply::Found(record) => record,
        RecordReply::Swapped => None,
    }
}
