//! Run-once records: persistent nodes, each with an entry in an index by time of expiry.
//!
//! A node's own version restarts when it is deleted and created again, so it cannot guard a swap.
//! The index entry does: it is named after the record's version, and whatever replaces or
//! removes the record deletes that entry in the same transaction.

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use zookeeper_client::{self as zk, CreateMode, MultiWriteError};

use super::directories::{ATTEMPTS, Parents};
use super::failure::{Explain, translate, unless_unreadable};
use super::session::Session;
use super::{layout, server_clock};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::store::{RECORD_HEAD_BYTES, Record, RecordOp, RecordReply, RecordRequest};

const RECORDS: &str = "/fencepost/records";
/// Entries are `HOUR/SECOND/VERSION-NAME`, so that no directory grows large.
pub(super) const INDEX: &str = "/fencepost/expiry";
const FORMAT: u32 = 1;
/// Reads that a search has in flight. Each may bring a megabyte, and renewals wait behind them.
const SEARCH_WIDTH: usize = 32;

/// A record's node: a line of `FORMAT VERSION EXPIRES`, then the body.
pub(super) struct Stored {
    pub record: Record,
    /// In milliseconds since 1970, by the server's clock.
    pub expires: i64,
}

impl Stored {
    pub(super) fn encode(&self) -> Vec<u8> {
        let header = format!("{FORMAT} {} {}\n", self.record.version, self.expires);
        [header.as_bytes(), &self.record.body].concat()
    }

    pub(super) fn decode(data: &[u8], path: &str) -> Result<Self> {
        let mut parts = data.splitn(2, |byte| *byte == b'\n');
        let mut words =
            parts.next().and_then(|line| str::from_utf8(line).ok()).unwrap_or("").split(' ');
        let format = words.next().and_then(|word| word.parse().ok());
        let mut number = || words.next()?.parse().ok();
        match (format, number(), number(), parts.next()) {
            (Some(FORMAT), Some(version), Some(expires), Some(body)) => {
                Ok(Self { record: Record { version, body: body.into() }, expires })
            }
            (Some(format), ..) if format > FORMAT => {
                Err(Error::newer_format(format_args!("record {path:?}"), format, FORMAT))
            }
            _ => Err(Error::new(ErrorKind::Incompatible, format!("{path:?} is not a record"))),
        }
    }

    /// Its entry is filed under the first whole second at which it has expired.
    fn index_directory(&self) -> String {
        let second = self.expires / 1000 + 1;
        format!("{INDEX}/{}/{second}", second / 3600)
    }

    fn index_entry(&self, name: &Name) -> String {
        format!("{}/{}-{}", self.index_directory(), self.record.version, layout::escape(name))
    }
}

/// The record that an entry of the index stands for.
pub(super) fn indexed_by(entry: &str) -> Option<String> {
    layout::unescape(entry.split_once('-')?.1).map(|name| path_of(&name))
}

/// One of 256 directories, so that other tools can list them.
fn directory_of(name: &Name) -> String {
    format!("{RECORDS}/{}", hex::encode(&Sha256::digest(name.as_str())[..1]))
}

fn path_of(name: &Name) -> String {
    format!("{}/{}", directory_of(name), layout::escape(name))
}

pub(super) async fn apply(session: &Session, request: &RecordRequest) -> Result<RecordReply> {
    let (name, path) = (&request.name, path_of(&request.name));
    let RecordOp::Swap { expected, new } = &request.op else {
        let (time, stored) =
            tokio::join!(biased; session.clock.roughly(session), read(session, &path));
        return Ok(RecordReply::Found(live(stored?.as_ref(), time?)));
    };
    let mut unindexed = None;
    for attempt in 0..ATTEMPTS {
        // Behind a write, the read is not stale.
        let (time, old) =
            tokio::join!(biased; session.clock.exactly(session), read(session, &path));
        let (time, old) = (time?, old?);
        let found = live(old.as_ref(), time);
        let version = found.as_ref().map(|record| record.version);
        let is_kept_anew = version.is_some() && version == *expected;
        if version == new.as_ref().map(|(record, _)| record.version) && !is_kept_anew {
            return Ok(RecordReply::Swapped);
        }
        if version != *expected {
            return Ok(RecordReply::Found(found));
        }
        let new = new.as_ref().map(|(record, keep)| Stored {
            record: record.clone(),
            expires: time.saturating_add(server_clock::millis(*keep)),
        });
        let old_entry = old.as_ref().map(|old| old.index_entry(name));
        if let (Some(old), Some(entry)) = (&old, &old_entry)
            && unindexed.take().as_ref() == Some(entry)
        {
            // Its entry was missing although it has not changed: someone has pruned the index.
            drop(Parents::all(session, &old.index_directory()));
            drop(session.zk.create(entry, &[], &session.mode(CreateMode::Persistent)));
        }
        let directories = new.iter().flat_map(|new| [directory_of(name), new.index_directory()]);
        let parents: Vec<_> =
            directories.map(|path| session.directories.prepare(session, &path, attempt)).collect();
        match write(session, name, old_entry.as_deref(), new.as_ref()).await {
            Ok(()) => return Ok(RecordReply::Swapped),
            Err(MultiWriteError::OperationFailed { index, source: zk::Error::NoNode }) => {
                unindexed = old_entry.filter(|_| index == 0);
                try_join_all(parents.into_iter().map(Parents::check)).await?;
            }
            Err(MultiWriteError::OperationFailed { source: zk::Error::NodeExists, .. }) => {}
            Err(error) => return Err(translate(error.into(), "write", &path)),
        }
    }
    Err(Error::unreachable(format_args!("record {path:?} keeps changing")))
}

pub(super) async fn find(
    session: &Session,
    prefix: &str,
    marker: &str,
) -> Result<Vec<(Name, Record)>> {
    let (pulse, directories) = tokio::join!(session.pulse(), session.zk.list_children(RECORDS));
    pulse?;
    let directories = directories.if_there("list", RECORDS)?.unwrap_or_default();
    let names_in = |directory: String| async move {
        let path = format!("{RECORDS}/{directory}");
        let children = session.zk.list_children(&path).await.if_there("list", &path)?;
        let names = children.iter().flatten().filter_map(|child| layout::unescape(child));
        Ok::<Vec<_>, Error>(names.filter(|name| name.as_str().starts_with(prefix)).collect())
    };
    let listings = stream::iter(directories).map(names_in).buffer_unordered(SEARCH_WIDTH);
    let names = listings.try_concat().await?;
    let if_marked = |name: Name| async move {
        let stored = unless_unreadable(read(session, &path_of(&name)).await)?.flatten();
        Ok(stored.filter(|it| is_marked(&it.record.body, marker)).map(|it| (name, it)))
    };
    let reads = stream::iter(names).map(if_marked).buffer_unordered(SEARCH_WIDTH);
    let marked = reads.try_filter_map(|marked| std::future::ready(Ok::<_, Error>(marked)));
    let marked: Vec<(Name, Stored)> = marked.try_collect().await?;
    // Reading the clock takes the right to write. An onlooker without it sees expired ones too.
    let time = match session.clock.roughly(session).await {
        Err(error) if error.kind() == ErrorKind::Refused => i64::MIN,
        time => time?,
    };
    Ok(marked.into_iter().filter_map(|(name, it)| Some((name, live(Some(&it), time)?))).collect())
}

fn is_marked(body: &[u8], marker: &str) -> bool {
    String::from_utf8_lossy(body.get(..RECORD_HEAD_BYTES).unwrap_or(body)).contains(marker)
}

fn live(stored: Option<&Stored>, time: i64) -> Option<Record> {
    stored.filter(|stored| stored.expires > time).map(|stored| stored.record.clone())
}

async fn read(session: &Session, path: &str) -> Result<Option<Stored>> {
    let node = session.zk.get_data(path).await.if_there("read", path)?;
    node.map(|(data, _)| Stored::decode(&data, path)).transpose()
}

async fn write(
    session: &Session,
    name: &Name,
    old_entry: Option<&str>,
    new: Option<&Stored>,
) -> Result<(), MultiWriteError> {
    let (path, mode) = (path_of(name), session.mode(CreateMode::Persistent));
    let mut writer = session.zk.new_multi_writer();
    if let Some(entry) = old_entry {
        writer.add_delete(entry, None)?;
        writer.add_delete(&path, None)?;
    }
    if let Some(new) = new {
        writer.add_create(&path, &new.encode(), &mode)?;
        writer.add_create(&new.index_entry(name), &[], &mode)?;
    }
    writer.commit().await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use testkit::deployment::Deployment;
    use testkit::zookeeper::{Options, Server};

    use super::*;
    use crate::store::{Context, Events, Identity, StoreUrl};

    /// A client does this once an hour, which is too seldom for a test of the public API.
    #[tokio::test]
    #[ignore = "needs zookeeper: run scripts/test"]
    async fn a_record_that_is_swapped_for_itself_is_kept_and_indexed_anew() {
        const HOUR: Duration = Duration::from_secs(3600);
        let server = Server::launch(Options::new()).await;
        let (identity, (events, _)) = (Identity::new().unwrap(), Events::channel());
        let (url, context) = (
            StoreUrl::parse(&server.url()),
            Context { identity, lease: HOUR, events, access: Default::default() },
        );
        let store = super::super::open(url.unwrap(), context).unwrap();
        let name = Name::stored("run:1");
        let record = Record { version: 7, body: b"started".as_slice().into() };

        let mut expiries = Vec::new();
        for (expected, keep) in [(None, HOUR), (Some(7), 3 * HOUR), (Some(7), 3 * HOUR)] {
            let op = RecordOp::Swap { expected, new: Some((record.clone(), keep)) };
            let replies = store.records(&[RecordRequest { name: name.clone(), op }]).await.unwrap();
            assert!(matches!(replies[..], [Ok(RecordReply::Swapped)]), "{replies:?}");
            let (data, _) = server.session().await.get_data(&path_of(&name)).await.unwrap();
            let stored = Stored::decode(&data, "").unwrap();
            let mut entries = server.nodes().await;
            entries.retain(|node| node.ends_with("/7-run:1"));
            assert_eq!(entries, [stored.index_entry(&name)]);
            expiries.push(stored.expires);
        }
        assert!(expiries[1] - expiries[0] >= server_clock::millis(2 * HOUR), "{expiries:?}");

        assert_eq!(store.find_records("run:", "start").await.unwrap(), [(name, record)]);
        assert_eq!(store.find_records("run:", "finish").await.unwrap(), []);
        assert_eq!(store.find_records("job:", "start").await.unwrap(), []);
    }
}
