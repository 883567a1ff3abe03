//! Run-once records: strings of a format, a version and a body, which Redis expires itself.

use redis::Value;

use super::failure::{self, FORMAT};
use super::router::{Command, Errand};
use super::tickets::millis;
use super::topology::Duty;
use super::{Redis, keys, scripts};
use crate::error::Result;
use crate::store::{Record, RecordOp, RecordReply, RecordRequest};

/// The format, a version of 19 digits, and a space after each.
pub(super) const LONGEST_HEADER: usize = 22;

const RECORDS: Errand = Errand { duty: Duty::Other, needs_acks: is_swapped };

fn is_swapped(result: &Value) -> bool {
    matches!(result, Value::Int(_))
}

impl Redis {
    pub(super) async fn exchange_records(
        &self,
        batch: &[RecordRequest],
    ) -> Vec<Result<RecordReply>> {
        let keys: Vec<_> = batch.iter().map(|request| keys::record(&request.name)).collect();
        let slots: Vec<_> = keys.iter().map(|key| self.topology().slot(key)).collect();
        let build = |index: usize| command(&keys[index], &batch[index].op);
        let results = self.router.send_each(&RECORDS, &slots, &build).await;
        results.into_iter().map(|result| reply(result?)).collect()
    }
}

fn command(key: &str, op: &RecordOp) -> Command {
    let RecordOp::Swap { expected, new } = op else {
        return Command::Plain(redis::cmd("GET").arg(key).take());
    };
    let mut call = scripts::SWAP.call(1);
    call.arg(key)
        .arg(header(*expected))
        .arg(header(new.as_ref().map(|(record, _)| record.version)));
    if let Some((record, keep)) = new {
        call.arg(&*record.body).arg(millis(*keep));
    }
    Command::Script(&scripts::SWAP, call)
}

fn header(version: Option<i64>) -> String {
    version.map(|version| format!("{FORMAT} {version} ")).unwrap_or_default()
}

fn reply(result: Value) -> Result<RecordReply> {
    match result {
        Value::Int(_) => Ok(RecordReply::Swapped),
        Value::Nil => Ok(RecordReply::Found(None)),
        Value::BulkString(value) => Ok(RecordReply::Found(Some(parse(&value)?))),
        _ => Err(failure::unexpected()),
    }
}

pub(super) fn parse(value: &[u8]) -> Result<Record> {
    let mut parts = value.splitn(3, |byte| *byte == b' ');
    let mut word = || parts.next().and_then(|word| str::from_utf8(word).ok()).unwrap_or_default();
    let (format, version) = (word(), word());
    match (format.parse(), version.parse(), parts.next()) {
        (Ok(FORMAT), Ok(version), Some(body)) => Ok(Record { version, body: body.into() }),
        _ => Err(failure::unreadable("a run-once record", format)),
    }
}
