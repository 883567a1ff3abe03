//! Keeps a stray character, as files and clipboards add them, from making a name another lock.
//!
//! The library takes any text. Here a name has come through a shell, and maybe out of a file with
//! CRLF line ends on one host only.

use crate::escape::{may_hold_password, quoted};
use crate::exit::Failure;

/// How the URLs of the stores on servers start.
const SERVER_SCHEMES: [&str; 5] = ["redis", "zk", "postgres", "mysql", "mariadb"];

/// Refuses a lock name or a key that looks like another, or has a password. `what` says which it is.
pub(crate) fn check(what: &str, name: &str) -> Result<(), Failure> {
    if is_server_url(name)
        && name.split_once("://").is_some_and(|(_, rest)| may_hold_password(rest))
    {
        return Err(Failure::usage(format!(
            "the {what} is a URL with a password, which status and logs would show: give the \
             store with --store, and leave the password out of the {what}"
        )));
    }
    let at_an_end = [name.chars().next(), name.chars().next_back()].into_iter().flatten();
    let stray = at_an_end
        .filter(|one| one.is_whitespace() || is_invisible(*one))
        // "$JOB-$DATE" moves them to the middle, where other invisible characters can be meant.
        .chain(name.chars().filter(|one| ['\r', '\u{200b}', '\u{feff}'].contains(one)))
        .next();
    let Some(stray) = stray else { return Ok(()) };
    let origin = match stray {
        '\r' => ", as a file with CRLF line ends leaves it",
        '\u{feff}' => ", as a file with a byte order mark leaves it",
        _ => "",
    };
    Err(Failure::usage(format!(
        "the {what} {} has a stray {stray:?}{origin}: remove it, or callers without it are not kept out",
        quoted(name)
    )))
}

/// Control characters, the soft hyphen, those of no width, and marks of direction.
pub(crate) fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

pub(crate) fn is_server_url(word: &str) -> bool {
    let scheme = word.trim().split_once("://").unwrap_or_default().0.to_ascii_lowercase();
    SERVER_SCHEMES.iter().any(|known| scheme.starts_with(known))
}
