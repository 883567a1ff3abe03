//! Run-once records: a whole batch in one message.

use std::collections::HashMap;

use super::dialect::{Dialect, Durability, joined, micros};
use super::lazy::LazyConnection;
use crate::base::error::Result;
use crate::base::name::Name;
use crate::store::{
    MAX_RECORD_BYTES, RECORD_HEAD_BYTES, Record, RecordOp, RecordReply, RecordRequest,
};

/// More than one, so that removal outpaces writing.
const SWEPT_PER_SWAP: usize = 8;

/// Records searched by one query, so that none takes long however few of them match.
const PAGE: usize = 5_000;

/// The first column of a row: a swap has taken effect; a live record; an expired one.
const IN_PLACE: i64 = 0;
const FOUND: i64 = 1;
const EXPIRED: i64 = 2;

/// What a request adds to a message besides its body: statements, and its name several times.
const REQUEST_BYTES: usize = 12_000;

/// The largest body that fits, in hexadecimal, in a message of this size.
pub(super) fn largest_body(message_bytes: usize) -> usize {
    (message_bytes.saturating_sub(REQUEST_BYTES) / 2).min(MAX_RECORD_BYTES)
}

/// Sends as many requests in each message as fit.
pub(super) async fn apply(
    connection: &LazyConnection,
    mut batch: &[RecordRequest],
    message_bytes: usize,
) -> Vec<Result<RecordReply>> {
    let mut results = Vec::with_capacity(batch.len());
    while !batch.is_empty() {
        let mut bytes = 0;
        let fitting = batch.iter().take_while(|request| {
            bytes += REQUEST_BYTES;
            if let RecordOp::Swap { new: Some((record, _)), .. } = &request.op {
                bytes += 2 * record.body.len();
            }
            bytes <= message_bytes
        });
        let (message, rest) = batch.split_at(fitting.count().max(1));
        match send(connection, message).await {
            Ok(replies) => results.extend(replies.into_iter().map(Ok)),
            Err(error) => results.extend(message.iter().map(|_| Err(error.clone()))),
        }
        batch = rest;
    }
    results
}

async fn send(connection: &LazyConnection, batch: &[RecordRequest]) -> Result<Vec<RecordReply>> {
    let dialect: &dyn Dialect = connection.connector();
    let rows = if batch.iter().all(|request| matches!(request.op, RecordOp::Read)) {
        connection.read(&statements(dialect, batch).1).await?
    } else {
        // Bodies are read after the commit, so that no lock is held while a slow client takes them.
        let script = || {
            let (writes, reads) = statements(dialect, batch);
            dialect.write(Durability::Always, &writes) + &dialect.read(&reads)
        };
        connection.run(script).await?
    };
    let (mut replies, mut expired) = (HashMap::new(), Vec::new());
    for row in rows {
        match row.int(0)? {
            IN_PLACE => drop(replies.insert(row.int(1)?, RecordReply::Swapped)),
            FOUND => {
                let record = Record { version: row.int(2)?, body: row.bytes(3)?.into() };
                replies.entry(row.int(1)?).or_insert(RecordReply::Found(Some(record)));
            }
            _ => expired.push(row.bytes(1)?),
        }
    }
    if !expired.is_empty()
        && let Err(error) =
            connection.write(Durability::WhileClientsRun, &sweep(dialect, &expired)).await
    {
        tracing::debug!(%error, "expired records were left for later");
    }
    let reply = |(place, request): (i64, &RecordRequest)| match (
        replies.remove(&place).unwrap_or(RecordReply::Found(None)),
        &request.op,
    ) {
        (RecordReply::Found(found), RecordOp::Swap { new, .. })
            if found.as_ref().map(|found| found.version)
                == new.as_ref().map(|(new, _)| new.version) =>
        {
            RecordReply::Swapped
        }
        (reply, _) => reply,
    };
    Ok((0..).zip(batch).map(reply).collect())
}

pub(super) async fn find(
    connection: &LazyConnection,
    prefix: &str,
    marker: &str,
) -> Result<Vec<(Name, Record)>> {
    let backend = connection.connector();
    let head = format!("SUBSTR(body, 1, {RECORD_HEAD_BYTES})");
    let is_marked = backend.contains(&head, &backend.bytes(marker.as_bytes()));
    let (mut found, mut rest) = (Vec::new(), backend.name_starts_with(prefix));
    loop {
        let last = format!(
            "SELECT name FROM fencepost_records WHERE {rest} ORDER BY name LIMIT 1 OFFSET {PAGE};"
        );
        let last = connection.read(&last).await?.first().map(|row| row.bytes(0)).transpose()?;
        let last = last.map(|name| backend.bytes(&name));
        let page = format!(
            "SELECT name, version, body FROM fencepost_records \
             WHERE {rest}{} AND expires > {} AND {is_marked};",
            last.as_ref().map(|last| format!(" AND name <= {last}")).unwrap_or_default(),
            backend.now(),
        );
        for row in connection.read(&page).await? {
            let record = Record { version: row.int(1)?, body: row.bytes(2)?.into() };
            found.extend(str::from_utf8(&row.bytes(0)?).map(|name| (Name::stored(name), record)));
        }
        let Some(last) = last else { return Ok(found) };
        rest = format!("name > {last} AND {}", backend.name_starts_with(prefix));
    }
}

/// The writes, and the reads that follow them.
fn statements(dialect: &dyn Dialect, batch: &[RecordRequest]) -> (String, String) {
    let now = dialect.now();
    let mut by_name: Vec<_> = batch.iter().enumerate().collect();
    // One order of locking for all clients.
    by_name.sort_by_key(|(_, request)| &request.name);
    let (mut writes, mut reads, mut swaps) = (String::new(), String::new(), 0);
    for (place, request) in by_name {
        let name = dialect.bytes(request.name.as_str().as_bytes());
        let row = format!("FROM fencepost_records WHERE name = {name}");
        let mut body = "body".to_owned();
        if let RecordOp::Swap { expected, new } = &request.op {
            swaps += 1;
            writes += &swap(dialect, &name, *expected, new.as_ref());
            let in_place = match new {
                Some((Record { version, .. }, _)) => {
                    let nothing = dialect.bytes(&[]);
                    body = format!("CASE version WHEN {version} THEN {nothing} ELSE body END");
                    // Swapped for itself, a record would have its version even if it had expired.
                    let live =
                        (*expected == Some(*version)).then(|| format!(" AND expires > {now}"));
                    format!("{row} AND version = {version}{}", live.unwrap_or_default())
                }
                None => format!(
                    "FROM (SELECT COUNT(*) AS live {row} AND expires > {now}) AS n WHERE live = 0"
                ),
            };
            writes += &format!("SELECT {IN_PLACE}, {place} {in_place};");
        }
        reads += &format!("SELECT {FOUND}, {place}, version, {body} {row} AND expires > {now};");
    }
    if swaps > 0 {
        reads += &format!(
            "SELECT {EXPIRED}, name FROM fencepost_records WHERE expires <= {now} \
             ORDER BY expires LIMIT {};",
            swaps * SWEPT_PER_SWAP
        );
    }
    (writes, reads)
}

fn swap(
    dialect: &dyn Dialect,
    name: &str,
    expected: Option<i64>,
    new: Option<&(Record, std::time::Duration)>,
) -> String {
    let now = dialect.now();
    let replaced = match expected {
        Some(version) => format!("name = {name} AND version = {version} AND expires > {now}"),
        None => format!("name = {name} AND expires <= {now}"),
    };
    let delete = format!("DELETE FROM fencepost_records WHERE {replaced};");
    let Some((Record { version, body }, keep)) = new else { return delete };
    let (expires, body) = (format!("{now} + {}", micros(*keep)), dialect.bytes(body));
    match expected {
        Some(_) => format!(
            "UPDATE fencepost_records SET version = {version}, expires = {expires}, body = {body} \
             WHERE {replaced};"
        ),
        None => format!(
            "{delete}INSERT INTO fencepost_records (name, version, expires, body) \
             VALUES ({name}, {version}, {expires}, {body}) {};",
            dialect.or_skip("fencepost_records")
        ),
    }
}

/// Deletes those of the records that are still expired, one by one in the order of locking.
fn sweep(dialect: &dyn Dialect, names: &[Vec<u8>]) -> String {
    let mut names: Vec<_> = names.iter().collect();
    names.sort();
    let deletes = names.iter().map(|name| swap(dialect, &dialect.bytes(name), None, None));
    joined(deletes, "")
}
