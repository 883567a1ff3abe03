//! Reading and writing one key's record, and the small records beside it.

use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::body::{FORMAT, RecordBody, check_format};
use super::key::Key;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::client::Client;
use crate::store::{Record, RecordOp, RecordReply, RecordRequest};

#[derive(Clone, Debug)]
pub(super) struct RecordHandle {
    pub client: Client,
    pub key: Key,
    /// Of both the record and the lock.
    pub name: Name,
}

/// A record that has been read.
#[derive(Clone, Debug)]
pub(super) struct Versioned {
    pub version: i64,
    pub body: RecordBody,
}

/// What to write, and how long to keep it. `None` deletes.
type Write = Option<(Record, Duration)>;

/// A JSON object that is kept under the key's name and a suffix.
pub(super) trait SideRecord: Default + Serialize + DeserializeOwned {
    const SUFFIX: &'static str;
}

#[derive(Serialize, Deserialize)]
struct WithFormat<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl RecordHandle {
    pub(super) fn new(client: &Client, key: Key) -> Self {
        Self { client: client.clone(), name: client.namespace().run_once_name(key.digest()), key }
    }

    /// The name as the caller would give it.
    pub(super) fn lock_name(&self) -> String {
        self.client.namespace().strip(&self.name).to_owned()
    }

    /// In milliseconds since 1970.
    pub(super) async fn store_time(&self) -> Result<u64> {
        let time = self.client.driver().time().await?;
        let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Ok(u64::try_from(elapsed.as_millis()).unwrap_or(u64::MAX))
    }

    /// The cheapest read, which may be out of date.
    pub(super) async fn read_cached(&self) -> Result<Option<Versioned>> {
        self.decode(self.read_cached_raw().await?)
    }

    async fn read_cached_raw(&self) -> Result<Option<Record>> {
        self.client.driver().record(self.request(RecordOp::Read)).await.map(found)
    }

    pub(super) async fn read(&self) -> Result<Option<Versioned>> {
        self.decode(self.read_raw().await?)
    }

    /// Swapping nothing for nothing changes no record, and is never answered from a stale copy.
    pub(super) async fn read_raw(&self) -> Result<Option<Record>> {
        self.swap(None, None).await.map(found)
    }

    pub(super) async fn swap(&self, expected: Option<i64>, new: Write) -> Result<RecordReply> {
        self.client.driver().record(self.request(RecordOp::Swap { expected, new })).await
    }

    /// Is sent again through an outage. Even after the lock is lost, the write may arrive before
    /// the next caller does, and save a second run.
    pub(super) async fn swap_persistently(
        &self,
        expected: Option<i64>,
        new: Write,
    ) -> Result<RecordReply> {
        let request = self.request(RecordOp::Swap { expected, new });
        self.client.driver().record_persistently(request).await
    }

    pub(super) fn decode(&self, record: Option<Record>) -> Result<Option<Versioned>> {
        let Some(Record { version, body }) = record else { return Ok(None) };
        Ok(Some(Versioned { version, body: RecordBody::decode(&self.key, &body)? }))
    }

    /// `seen`, unless it is a mark that arrived after it was withdrawn. That one is removed.
    pub(super) async fn unless_withdrawn(
        &self,
        mut seen: Option<Versioned>,
    ) -> Result<Option<Versioned>> {
        while let Some(mark) = &seen
            && self.is_withdrawn(mark).await?
        {
            seen = self.decode(found(self.swap(Some(mark.version), None).await?))?;
        }
        Ok(seen)
    }

    pub(super) async fn is_withdrawn(&self, seen: &Versioned) -> Result<bool> {
        Ok(!seen.body.is_finished() && self.withdrawal_of(seen.version).read_raw().await?.is_some())
    }

    /// The record that says, by being there, that the mark of this version counts for nothing.
    pub(super) fn withdrawal_of(&self, version: i64) -> Self {
        self.beside(&format!("withdrawn:{version}"))
    }

    pub(super) fn beside(&self, suffix: &str) -> Self {
        Self { name: Name::stored(&format!("{}:{suffix}", self.name.as_str())), ..self.clone() }
    }

    pub(super) async fn read_side<T: SideRecord>(&self) -> Result<T> {
        self.decode_side(self.beside(T::SUFFIX).read_raw().await?.as_ref())
    }

    /// `change` is called again if another write comes between.
    pub(super) async fn update_side<T: SideRecord>(
        &self,
        keep: Duration,
        mut change: impl FnMut(&mut T),
    ) -> Result<()> {
        let side = self.beside(T::SUFFIX);
        let mut old = side.read_cached_raw().await?;
        loop {
            let mut content = self.decode_side(old.as_ref())?;
            change(&mut content);
            let json = serde_json::to_vec(&WithFormat { format: FORMAT, content });
            let new = Some((new_record(json.unwrap_or_default())?, keep));
            match side.swap(old.map(|old| old.version), new).await? {
                RecordReply::Swapped => return Ok(()),
                RecordReply::Found(record) => old = record,
            }
        }
    }

    /// A damaged one counts as absent, since no promise rests on it.
    fn decode_side<T: SideRecord>(&self, record: Option<&Record>) -> Result<T> {
        let body = record.map_or(&[][..], |record| &record.body);
        check_format(format_args!("the {} of {}", T::SUFFIX, self.key), body)?;
        Ok(serde_json::from_slice(body).map(|it: WithFormat<T>| it.content).unwrap_or_default())
    }

    fn request(&self, op: RecordOp) -> RecordRequest {
        RecordRequest { name: self.name.clone(), op }
    }
}

/// A body, ready to be written under a version of its own.
pub(super) fn new_record(body: Vec<u8>) -> Result<Record> {
    let random = getrandom::u64().map_err(|error| {
        Error::new(ErrorKind::Store, format!("cannot draw a version for a record: {error}"))
    })?;
    Ok(Record { version: (random >> 1).cast_signed().max(1), body: body.into() })
}

fn found(reply: RecordReply) -> Option<Record> {
    match reply {
        RecordReply::Found(record) => record,
        RecordReply::Swapped => None,
    }
}
