//! Sorts the failures of servers, scripts and links by what the caller can do next.

use redis::{FromRedisValue, RedisError, ServerError, Value};

use crate::base::error::{Error, ErrorKind, Result};

/// The version of every stored format: tickets, queues and records.
pub(super) const FORMAT: u32 = 1;

const PASSING_CODES: [&str; 13] = [
    "ASK",
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOREPLICAS",
    "NOSCRIPT",
    "OOM",
    "READONLY",
    "TRYAGAIN",
    "UNBLOCKED",
];
/// These come under the code ERR, or from inside a script.
const PASSING_WORDS: [&str; 6] = [
    "non local key",
    "hash slot migration",
    "cluster is down",
    "max number of clients",
    "cannot be used with replica",
    "OOM command not allowed",
];
const REFUSING_CODES: [&str; 4] = ["DENIED", "NOAUTH", "NOPERM", "WRONGPASS"];
const REFUSING_WORDS: [&str; 4] =
    ["ACL failure", "user executing the script", "unknown command", "Unknown Redis command"];

const KEYS_NEEDED: &str = " (a lock needs its own name, and the keys fencepost:*)";

pub(super) fn text_of(error: &ServerError) -> String {
    format!("{} {}", error.code(), error.details().unwrap_or_default())
}

/// The error for the text of a server's error reply.
pub(super) fn of_reply(text: &str) -> Error {
    let code = text.split(' ').next().unwrap_or_default();
    let matches = |codes: &[&str], words: &[&str]| {
        codes.contains(&code) || words.iter().any(|words| text.contains(words))
    };
    let shown = printable(text);
    if matches(&REFUSING_CODES, &REFUSING_WORDS) {
        // The server does not say which key.
        let keys = if shown.contains("one of the keys") { KEYS_NEEDED } else { "" };
        Error::new(ErrorKind::Refused, format!("Redis refused: {shown}{keys}"))
    } else if matches(&PASSING_CODES, &PASSING_WORDS) {
        Error::unreachable(shown)
    } else {
        Error::new(ErrorKind::Store, format!("Redis answered: {shown}"))
    }
}

/// A server repeats the arguments of a command that it does not know, and one may be a password.
fn printable(text: &str) -> String {
    text.split(", with args").next().unwrap_or(text).replace(char::is_control, " ")
}

/// The error for stored data that starts with another format version than ours, or none.
pub(super) fn unreadable(what: &str, format: &str) -> Error {
    match format.parse() {
        Ok(found) if found > FORMAT => Error::newer_format(what, found, FORMAT),
        _ => Error::new(ErrorKind::Incompatible, format!("{what} is not in fencepost's format")),
    }
}

pub(super) fn of_link(error: &RedisError) -> Error {
    let text = printable(&error.to_string());
    if text.contains("max number of clients") {
        Error::unreachable(text)
    } else if error.kind() == redis::ErrorKind::AuthenticationFailed {
        Error::new(ErrorKind::Refused, "Redis refused the user name or password")
    } else if error.kind() == redis::ErrorKind::RESP3NotSupported {
        Error::new(ErrorKind::Refused, "Redis refused HELLO 3")
    } else if text.contains("received fatal alert") {
        // In TLS 1.3, a client hears that its certificate is refused only after the handshake.
        super::tls::refusal(text)
    } else {
        Error::unreachable(text)
    }
}

/// Reads a reply of a known shape.
pub(super) fn parse<T: FromRedisValue>(reply: Value) -> Result<T> {
    match reply {
        Value::ServerError(error) => Err(of_reply(&text_of(&error))),
        reply => T::from_redis_value(reply).map_err(|_| unexpected()),
    }
}

/// Reads the reply to a command that we can do without. `None` if it is refused or unknown.
pub(super) fn if_allowed<T: FromRedisValue>(reply: Value) -> Result<Option<T>> {
    let is_for_all = |code| matches!(code, "DENIED" | "NOAUTH");
    let is_for_all = matches!(&reply, Value::ServerError(error) if is_for_all(error.code()));
    match parse(reply) {
        Err(error) if error.is_outage() || is_for_all => Err(error),
        reply => Ok(reply.ok()),
    }
}

/// Whether the server serves nobody yet, as opposed to not taking one key or one write.
pub(super) fn is_starting(error: &Error) -> bool {
    let text = error.to_string();
    ["LOADING", "CLUSTERDOWN", "BUSY"].iter().any(|code| text.contains(code))
}

pub(super) fn unexpected() -> Error {
    Error::new(ErrorKind::Store, "Redis gave a reply of an unexpected shape")
}

pub(super) fn has_error(reply: &Value, words: &str) -> bool {
    matches!(reply, Value::ServerError(error) if text_of(error).contains(words))
}
