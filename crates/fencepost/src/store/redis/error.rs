//! Sorts the failures of servers, scripts and connections by what the caller can do next.

use std::fmt::Display;

use redis::{FromRedisValue, RedisError, ServerError, Value};

use crate::base::error::{Error, ErrorKind, Result};
use crate::store::tls;

/// The version of every stored format: tickets, queues and records.
pub(super) const FORMAT: u32 = 1;

const PASSING_CODES: [&str; 11] = [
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
    "UNBLOCKED",
];
/// These come under the code ERR, or from inside a script. Each version words them its own way.
const PASSING_WORDS: [&str; 9] = [
    "being trimmed",
    "cannot be used with replica",
    "cluster is down",
    "during rehashing",
    "hash slot migration",
    AT_LIMIT,
    "non local key",
    "oom command not allowed",
    "slot not served",
];
const AT_LIMIT: &str = "max number of clients";
const REFUSING_CODES: [&str; 4] = ["DENIED", "NOAUTH", "NOPERM", "WRONGPASS"];
const REFUSING_WORDS: [&str; 4] =
    ["acl failure", "user executing the script", "unknown command", "unknown redis command"];

/// What the server leaves unsaid, by the words of its error.
const HINTS: [(&str, &str); 3] = [
    (
        "one of the keys",
        "a lock needs its name with its namespace, the keys fencepost:*, and in Redisson's layout \
         redisson_* and its name in braces",
    ),
    (AT_LIMIT, "raise maxclients, or close other connections"),
    (
        "cluster is down",
        "unless cluster-require-full-coverage is no, one dead shard stops all the others",
    ),
];

pub(super) fn text_of(error: &ServerError) -> String {
    format!("{} {}", error.code(), error.details().unwrap_or_default())
}

/// An error reply without what the server adds when it comes from a script: Redis 6 puts
/// `... @user_script: 12: -` before it, and later versions ` script: DIGEST, on ...` after it.
fn reason(text: &str) -> &str {
    let inner = text.rsplit_once("@user_script: ").and_then(|(_, rest)| rest.split_once(": "));
    let text = inner.map_or(text, |(_, inner)| inner).trim_start_matches('-');
    text.rsplit_once(" script: ").filter(|it| it.1.contains(", on ")).map_or(text, |it| it.0)
}

/// The first word of an error reply, such as `READONLY`.
pub(super) fn code(text: &str) -> &str {
    reason(text).split(' ').next().unwrap_or_default()
}

/// The error for the text of a server's error reply.
pub(super) fn of_reply(text: &str) -> Error {
    let shown = printable(reason(text));
    let lower = shown.to_ascii_lowercase();
    let matches = |codes: &[&str], words: &[&str]| {
        codes.contains(&code(text)) || words.iter().any(|words| lower.contains(words))
    };
    let error = if matches(&REFUSING_CODES, &REFUSING_WORDS) {
        Error::new(ErrorKind::Refused, format!("Redis refused: {shown}"))
    } else if matches(&["ASK", "TRYAGAIN"], &[]) {
        Error::unreachable(format_args!("a slot is being migrated: {shown}")).answered()
    } else if matches(&PASSING_CODES, &PASSING_WORDS) {
        Error::unreachable(&shown).answered()
    } else {
        Error::new(ErrorKind::Store, format!("Redis answered: {shown}"))
    };
    let hints = HINTS.iter().filter(|(words, _)| lower.contains(words));
    hints.fold(error, |error, (_, hint)| error.noting(hint)).caused_by(shown)
}

/// Whether this is what a server says to each new connection before it hangs up.
pub(super) fn is_for_every_client(text: &str) -> bool {
    text.contains(AT_LIMIT) || code(text) == "DENIED"
}

pub(super) fn part_of_a_cluster(address: impl Display) -> Error {
    Error::invalid(format!("{address} is part of a cluster: use redis+cluster://"))
}

/// A server repeats the arguments of a command that it does not know, and one may be a password.
fn printable(text: &str) -> String {
    text.split(", with args").next().unwrap_or(text).trim_end().replace(char::is_control, " ")
}

/// The error for stored data that starts with another format version than ours, or none.
pub(super) fn unreadable(what: &str, format: &str) -> Error {
    match format.parse() {
        Ok(found) if found > FORMAT => Error::newer_format(what, found, FORMAT),
        _ => Error::new(ErrorKind::Incompatible, format!("{what} is not in fencepost's format")),
    }
}

pub(super) fn bad_login() -> Error {
    Error::new(ErrorKind::Refused, "Redis refused the user name or password")
}

pub(super) fn of_connection(cause: RedisError) -> Error {
    let text = cause.to_string();
    let error = if text.contains(AT_LIMIT) {
        of_reply(&format!("ERR {AT_LIMIT} reached"))
    } else if cause.kind() == redis::ErrorKind::AuthenticationFailed {
        bad_login()
    } else if cause.kind() == redis::ErrorKind::RESP3NotSupported {
        Error::new(ErrorKind::Refused, "Redis refused HELLO 3")
    } else if text.contains("received fatal alert") {
        // In TLS 1.3, a client hears that its certificate is refused only after the handshake.
        tls::turned_away()
    } else if cause.is_connection_dropped() {
        Error::unreachable("Redis closed the connection")
    } else {
        Error::unreachable(printable(&text))
    };
    if printable(&text) == text { error.caused_by(cause) } else { error }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_s_error_is_sorted_alike_in_each_version_s_words() {
        let wrapped = "ERR Error running script (call to f_1): @user_script:9: @user_script: 9: ";
        for (kind, text) in [
            (ErrorKind::Unreachable, "-READONLY You can't write against a read only replica."),
            (ErrorKind::Unreachable, "-MISCONF Errors writing to the AOF file"),
            (ErrorKind::Unreachable, "ERR Attempted to access a non local key in a cluster node"),
            (ErrorKind::Unreachable, "ERR Script attempted to access a slot not served"),
            (ErrorKind::Unreachable, "ERR undeclared keys were accessed during rehashing of"),
            (ErrorKind::Refused, "ERR Unknown command called from script"),
            (ErrorKind::Refused, "ERR ACL failure in script: No permissions to access a key"),
            (ErrorKind::Store, "WRONGTYPE Operation against a key named READONLY"),
        ] {
            let trailed = format!("{text} script: 1f, on @user_script:9.");
            for text in [text, &format!("{wrapped}{text}"), &trailed] {
                let error = of_reply(text);
                assert_eq!(error.kind(), kind, "{text}");
                assert!(!error.to_string().contains("user_script"), "{error}");
            }
        }
    }
}
