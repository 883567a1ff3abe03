//! What an onlooker can see of a lock.

use std::fmt;
use std::time::Duration;

use crate::base::token::Token;

/// Who holds a name and who waits for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The name, without the client's namespace.
    pub name: String,
    /// The holders. Empty if the name is free.
    pub holders: Vec<Participant>,
    /// The waiters, next in line first.
    pub waiters: Vec<Participant>,
}

/// How a name is held or asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// A mutex, or the write side of a read-write lock.
    Exclusive,
    /// The read side of a read-write lock.
    Shared,
    /// One permit of a semaphore.
    Permit,
}

/// `exclusive`, `shared` or `permit`.
impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Exclusive => "exclusive",
            Self::Shared => "shared",
            Self::Permit => "permit",
        })
    }
}

/// One holder or waiter. A field is `None` where the store does not know it.
///
/// `host` and `label` are as their writer gave them, so escape them before printing them.
/// [`Display`](fmt::Display) does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Participant {
    /// How it holds the name, or asks for it.
    pub mode: Mode,
    /// A holder's fencing token. Waiters have none.
    pub token: Option<Token>,
    /// The name of its host.
    pub host: Option<String>,
    /// Its process id on that host.
    pub pid: Option<u32>,
    /// The user that it runs as.
    pub user: Option<String>,
    /// The name of the program, or of the command that `fencepost run` started.
    pub command: Option<String>,
    /// A semaphore's limit, as this participant gave it.
    pub limit: Option<u32>,
    /// How long a holder has held. Until its first renewal, this may include its wait.
    pub held_for: Option<Duration>,
    /// The label that it gave.
    pub label: Option<String>,
    /// The time since it joined the queue, by the store's clock.
    pub age: Option<Duration>,
    /// Whether it is a client of another library: Redisson, Curator or a plain `SET NX`.
    pub foreign: bool,
    /// Whether its lock was [broken](crate::Client::break_lock), so that it only keeps its place
    /// until it has stopped or its lease has run out.
    pub broken: bool,
    /// How its store tells it from every other participant, in order to evict it.
    pub(crate) handle: Vec<u8>,
}

impl Participant {
    /// A participant of which only the mode is known so far.
    pub(crate) fn new(mode: Mode, handle: impl Into<Vec<u8>>) -> Self {
        Self {
            mode,
            token: None,
            host: None,
            pid: None,
            user: None,
            command: None,
            limit: None,
            held_for: None,
            label: None,
            age: None,
            foreign: false,
            broken: false,
            handle: handle.into(),
        }
    }
}

/// One line, such as `web-3 pid 4121 "checkout" (token 17)`, with control characters escaped.
impl fmt::Display for Participant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.foreign) {
            (Some(host), false) => write!(f, "{}", host.escape_debug())?,
            (Some(host), true) => write!(f, "a foreign client on {}", host.escape_debug())?,
            (None, true) => f.write_str("a foreign client")?,
            (None, false) => f.write_str("an unknown host")?,
        }
        if let Some(pid) = self.pid {
            write!(f, " pid {pid}")?;
        }
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        if let Some(token) = self.token {
            write!(f, " (token {token})")?;
        }
        Ok(())
    }
}
