//! Run-once records: strings of a format, a version and a body, which Redis expires itself.

use redis::Value;

use super::error::{self, FORMAT};
use super::info::Info;
use super::node::Node;
use super::router::{self, Command, Purpose};
use super::tickets::millis;
use super::{Redis, keys, scripts};
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::{Record, RecordOp, RecordReply, RecordRequest};

/// The format, a version of 19 digits, and a space after each.
pub(super) const LONGEST_HEADER: usize = 22;

const SWAPPED: i64 = 1;
const UNKNOWN: i64 = 0;

impl Redis {
    pub(super) async fn exchange_records(
        &self,
        batch: &[RecordRequest],
    ) -> Vec<Result<RecordReply>> {
        let keys: Vec<_> = batch.iter().map(|request| keys::record(&request.name)).collect();
        let build = |node: &Node, slot, indices: &[usize]| {
            self.record_command(node, &keys[indices[0]], slot, &batch[indices[0]].op)
        };
        let requests = keys.iter().map(|key| Ok(key.as_str())).collect();
        let results = router::send(&self.topology, Purpose::Records, requests, &build).await;
        results.into_iter().map(|result| reply(result?)).collect()
    }

    fn record_command(&self, node: &Node, key: &str, slot: u16, op: &RecordOp) -> Command {
        let (is_read, waits) = (matches!(op, RecordOp::Read), node.acks() > 0);
        let (has_copies, evicts_any) = {
            let health = &node.state().health;
            let evicts_any = |info: &Info| info.policy.starts_with("allkeys");
            (health.may_lack_records(), health.info.as_ref().is_some_and(evicts_any))
        };
        if is_read && !waits && !has_copies {
            return (redis::cmd("GET").arg(key).take(), None);
        }
        let mut call = scripts::SWAP.call(if has_copies { 3 } else { 1 });
        call.arg(key);
        if has_copies && self.topology.is_cluster() {
            call.arg(&keys::COPIES.map(|key| keys::in_slot(key, slot)));
        } else if has_copies {
            call.arg(&keys::COPIES);
        }
        let flags = [('r', is_read), ('w', waits), ('a', evicts_any)];
        call.arg(flags.iter().filter(|flag| flag.1).map(|flag| flag.0).collect::<String>());
        if let RecordOp::Swap { expected, new } = op {
            call.arg(header(*expected)).arg(header(new.as_ref().map(|(record, _)| record.version)));
            if let Some((record, keep)) = new {
                call.arg(&*record.body).arg(millis(*keep));
            }
        }
        (call, Some(&*scripts::SWAP))
    }
}

fn header(version: Option<i64>) -> String {
    version.map(|version| format!("{FORMAT} {version} ")).unwrap_or_default()
}

fn reply(result: Value) -> Result<RecordReply> {
    match result {
        Value::Int(SWAPPED) => Ok(RecordReply::Swapped),
        Value::Int(UNKNOWN) => Err(Error::new(
            ErrorKind::Refused,
            "Redis has evicted keys under an allkeys policy, so a key that has no record may have \
             run before: set maxmemory-policy to noeviction or a volatile one, or, for a throwaway \
             server, add ignore_data_loss=true to the URL",
        )),
        Value::Nil => Ok(RecordReply::Found(None)),
        Value::BulkString(value) => Ok(RecordReply::Found(Some(parse(&value)?))),
        _ => Err(error::unexpected()),
    }
}

pub(super) fn parse(value: &[u8]) -> Result<Record> {
    let mut parts = value.splitn(3, |byte| *byte == b' ');
    let mut word = || parts.next().and_then(|word| str::from_utf8(word).ok()).unwrap_or_default();
    let (format, version) = (word(), word());
    match (format.parse(), version.parse(), parts.next()) {
        (Ok(FORMAT), Ok(version), Some(body)) => Ok(Record { version, body: body.into() }),
        _ => Err(error::unreadable("a run-once record", format)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_record_is_read_back(version in 1_i64.., body: Vec<u8>) {
            let header = header(Some(version));
            prop_assert!(header.len() <= LONGEST_HEADER);
            let read = parse(&[header.as_bytes(), &body].concat()).unwrap();
            prop_assert_eq!(read, Record { version, body: body.into() });
        }

        #[test]
        fn any_other_value_is_refused(start in "([02-9x][0-9]{0,12}|1 x|1 [0-9]{20})", rest: Vec<u8>) {
            let error = parse(&[start.as_bytes(), b"x", &rest].concat()).unwrap_err();
            prop_assert_eq!(error.kind(), ErrorKind::Incompatible);
        }
    }
}
