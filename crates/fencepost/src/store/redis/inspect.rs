//! Looks at one name's queue, or at all the queues or records that a scan finds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{Cmd, Value};

use super::node::{Node, Role};
use super::router::{self, Purpose};
use super::scripts::Script;
use super::tickets::{script_result, write_keys};
use super::{Redis, error, keys, records, scripts};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::status::{Mode, Participant};
use crate::base::ticket::{Kind, TicketId};
use crate::base::token::Token;
use crate::store::{Extent, Queue, RECORD_HEAD_BYTES, Record};

/// Keys for each step of a scan, and names for each script. Either keeps the server a few
/// milliseconds.
const SCAN_STEP: usize = 2000;
const NAMES_PER_CALL: usize = 500;
/// Fewer, since a script has to load each record whole.
const RECORDS_PER_CALL: usize = 100;

impl Redis {
    pub(super) async fn inspect_one(&self, name: &Name, extent: Extent) -> Result<Queue> {
        let queue = self.inspect_all(std::slice::from_ref(name), extent).await.pop();
        queue.ok_or_else(error::unexpected)?
    }

    pub(super) async fn list_queues(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        let names = self.scan(keys::TICKETS_PATTERN, keys::name_of, prefix).await?;
        let mut listed = Vec::with_capacity(names.len());
        for names in names.chunks(NAMES_PER_CALL) {
            for (name, queue) in names.iter().zip(self.inspect_all(names, Extent::Everyone).await) {
                listed.extend(readable(name, queue)?.filter(has_ours).map(|it| (name.clone(), it)));
            }
        }
        Ok(listed)
    }

    pub(super) async fn list_records(
        &self,
        prefix: &str,
        marker: &str,
    ) -> Result<Vec<(Name, Record)>> {
        let names = self.scan(keys::RECORDS_PATTERN, keys::name_of_record, prefix).await?;
        let mut listed = Vec::new();
        for names in names.chunks(RECORDS_PER_CALL) {
            let keys: Vec<_> = names.iter().map(keys::record).collect();
            let write = |call: &mut Cmd, indices: &[usize]| {
                indices.iter().for_each(|&index| _ = call.arg(&keys[index]));
                call.arg(marker).arg(records::LONGEST_HEADER + RECORD_HEAD_BYTES);
            };
            let requests = keys.iter().map(|key| Ok(key.as_str())).collect();
            let results = self.read(&scripts::FIND, 1, requests, &write).await;
            for (name, result) in names.iter().zip(results) {
                if let Value::BulkString(value) = result? {
                    let record = readable(name, records::parse(&value))?;
                    listed.extend(record.map(|record| (name.clone(), record)));
                }
            }
        }
        Ok(listed)
    }

    /// The names with this prefix that have a key of the pattern, on any primary.
    async fn scan(
        &self,
        pattern: &str,
        name_of: fn(&[u8]) -> Option<Name>,
        prefix: &str,
    ) -> Result<Vec<Name>> {
        let scan_node = |node: Arc<Node>| async move {
            let (connection, _) = node.connection_or_spare(Role::Other).await?;
            let (mut names, mut cursor) = (Vec::new(), 0);
            loop {
                let mut step = redis::cmd("SCAN");
                step.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(SCAN_STEP);
                let (next, found): (u64, Vec<Vec<u8>>) = connection.query(&step).await?;
                let found = found.iter().filter_map(|key| name_of(key));
                names.extend(found.filter(|name| name.as_str().starts_with(prefix)));
                if next == 0 {
                    return Ok::<_, Error>(names);
                }
                cursor = next;
            }
        };
        let found = try_join_all(self.topology.nodes().into_iter().map(scan_node)).await?;
        // A scan may give a key twice.
        let names: HashSet<Name> = found.into_iter().flatten().collect();
        let mut names: Vec<Name> = names.into_iter().collect();
        // A script covers one slot, so a slot's names have to be in one chunk to share it.
        names.sort_by_cached_key(|name| self.topology.slot(name.as_str()));
        Ok(names)
    }

    async fn inspect_all(&self, names: &[Name], extent: Extent) -> Vec<Result<Queue>> {
        let write = |call: &mut Cmd, indices: &[usize]| {
            write_keys(call, indices.iter().map(|&index| &names[index]));
            call.arg(if extent == Extent::Everyone { "everyone" } else { "holders" });
        };
        let requests = names.iter().map(|it| keys::check_not_redissons(it).map(|()| it.as_str()));
        let requests = requests.collect();
        let results = self.read(&scripts::INSPECT, 2, requests, &write).await;
        let queue = |(name, result): (&Name, Result<Value>)| {
            parse_queue(script_result(name, result?)?)
                .map_err(|_| error::unreadable(&format!("the queue of lock {name}"), ""))
        };
        names.iter().zip(results).map(queue).collect()
    }

    /// Runs a script that only reads. A user who may only read the keys needs `EVALSHA_RO`, which
    /// others may lack, so that comes second.
    async fn read(
        &self,
        script: &'static Script,
        keys_each: usize,
        requests: Vec<Result<&str>>,
        write: &(dyn Fn(&mut Cmd, &[usize]) + Sync),
    ) -> Vec<Result<Value>> {
        let send = |verb: &'static str| {
            let requests = requests.clone();
            async move {
                let build = |_: &Node, _, indices: &[usize]| {
                    let mut call = script.call_by(verb, keys_each * indices.len());
                    write(&mut call, indices);
                    (call, Some(script))
                };
                router::send(&self.topology, Purpose::Read, requests, &build).await
            }
        };
        let is_refused =
            |it: &Result<Value>| matches!(it, Err(it) if it.kind() == ErrorKind::Refused);
        let results = send("EVALSHA").await;
        if !results.iter().any(is_refused) {
            return results;
        }
        let both = results.into_iter().zip(send("EVALSHA_RO").await);
        both.map(|(first, second)| if is_refused(&second) { first } else { second }).collect()
    }
}

/// A listing leaves out a name that it cannot read, so that it still shows the others.
fn readable<T>(name: &Name, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::Incompatible | ErrorKind::Invalid) => {
            tracing::warn!(%name, %error, "a name is left out of the listing");
            Ok(None)
        }
        // Another user's name.
        Err(error) if error.kind() == ErrorKind::Refused && is_about_keys(&error) => Ok(None),
        result => result.map(Some),
    }
}

fn has_ours(queue: &Queue) -> bool {
    queue.holders.iter().chain(&queue.waiters).any(|participant| !participant.foreign)
}

fn is_about_keys(error: &Error) -> bool {
    let text = error.to_string();
    text.contains("NOPERM") && text.contains("key")
}

fn parse_queue(result: Value) -> Result<Queue> {
    let (now_ms, tickets, foreign): (u64, Vec<String>, Vec<Value>) = error::parse(result)?;
    let mut queue = Queue::default();
    for text in &tickets {
        let participant = parse_ticket(text, now_ms).ok_or_else(error::unexpected)?;
        let side =
            if participant.token.is_some() { &mut queue.holders } else { &mut queue.waiters };
        side.push(participant);
    }
    for holder in foreign {
        let (handle, shares, broken): (Vec<u8>, bool, bool) = error::parse(holder)?;
        let mode = if shares { Mode::Shared } else { Mode::Exclusive };
        queue.holders.push(Participant { foreign: true, broken, ..Participant::new(mode, handle) });
    }
    Ok(queue)
}

/// The script has checked the format, which is the first word.
fn parse_ticket(text: &str, now_ms: u64) -> Option<Participant> {
    let mut words = text.splitn(6, ' ').skip(1);
    let id = words.next()?;
    let kind = match words.next()?.to_ascii_lowercase().split_at_checked(1)? {
        ("r", _) => Kind::Read,
        ("p", limit) => Kind::Permit(limit.parse().ok()?),
        _ => Kind::Mutex,
    };
    let joined = Duration::from_micros(words.next()?.parse().ok()?);
    let token: Token = words.next()?.parse().ok()?;
    let participant = Participant {
        token: Some(token).filter(|token| *token != Token::ZERO),
        broken: TicketId::parse(id).is_some_and(TicketId::is_revoked),
        age: Some(Duration::from_millis(now_ms).saturating_sub(joined)),
        ..Participant::of(kind, id)
    };
    Some(participant.described_by(words.next()?.as_bytes()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Replies of any shape, whose texts are near to what the scripts give.
    fn reply() -> impl Strategy<Value = Value> {
        let text =
            "(1 [0-9a-f]{32} [mrp3é]{0,2} [0-9]{0,21} -?[0-9]{0,20} |KEPT |FORMAT )?\\PC{0,9}";
        let leaf = prop_oneof![
            Just(Value::Nil),
            any::<i64>().prop_map(Value::Int),
            text.prop_map(|text| Value::BulkString(text.into_bytes())),
            any::<Vec<u8>>().prop_map(Value::BulkString),
        ];
        leaf.prop_recursive(2, 8, 3, |it| prop::collection::vec(it, 0..4).prop_map(Value::Array))
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_stored_ticket_is_read_back(
            client: u64, serial: u64, token in 0_i64.., age: u32, label in "\\PC{1,9}",
            (kind, mode) in prop::sample::select(
                vec![("m", Mode::Exclusive), ("R", Mode::Shared), ("p3", Mode::Permit)]
            ),
        ) {
            let id = TicketId { client, serial };
            let description = serde_json::json!({ "host": "web-1", "pid": 41, "label": label });
            let text = format!("1 {id} {kind} 5000 {token} {description}");
            let read = parse_ticket(&text, 5 + u64::from(age)).unwrap();
            prop_assert_eq!((read.mode, read.broken, read.label), (mode, id.is_revoked(), Some(label)));
            prop_assert_eq!(read.token.map_or(0, i64::from), token);
            prop_assert_eq!(read.age, Some(Duration::from_millis(age.into())));
        }

        #[test]
        fn no_reply_causes_a_panic(now: i64, ticket in reply(), foreign in reply()) {
            let name = Name::stored("job");
            let lists = [ticket.clone(), foreign].map(|it| Value::Array(vec![it]));
            for reply in [ticket, Value::Array([&[Value::Int(now)], &lists[..]].concat())] {
                if let Ok(queue) = script_result(&name, reply).and_then(parse_queue) {
                    prop_assert!(queue.waiters.iter().all(|it| it.token.is_none() && !it.foreign));
                }
            }
        }
    }
}
