//! Who a ticket belongs to, and how stores write that down for onlookers.

use std::borrow::Cow;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::status::Participant;
use crate::base::ticket::Ticket;

/// Where a user's or a command's name is cut off, since every join sends them.
const NAME_BYTES: usize = 64;

/// One client.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    /// The `client` of each of its ticket ids.
    pub client: u64,
    /// The name of what it runs, by default this program's. Never arguments: they may be secret.
    pub command: Option<String>,
    host: String,
    pid: u32,
    user: Option<String>,
    /// The description of a ticket with no label, from when it was first asked for.
    unlabelled: OnceLock<String>,
}

/// It decides nothing, so later versions may add fields, and readers ignore those they do not know.
#[derive(Serialize, Deserialize)]
struct Description<'a> {
    host: Cow<'a, str>,
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cmd: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waited_ms: Option<u64>,
}

impl Identity {
    pub(crate) fn new() -> Result<Self> {
        let client = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Store, format!("the system gives no random numbers: {error}"))
        })?;
        let host = gethostname::gethostname().to_string_lossy().into_owned();
        let (pid, user) = (std::process::id(), USER.clone());
        Ok(Self { client, command: program(), host, pid, user, unlabelled: OnceLock::new() })
    }

    /// A JSON object with the host, process id, label, user and command, to keep with the ticket.
    pub(crate) fn describe(&self, ticket: &Ticket) -> String {
        let fresh = || self.describe_after(ticket, Duration::ZERO);
        if ticket.label.is_some() { fresh() } else { self.unlabelled.get_or_init(fresh).clone() }
    }

    /// The same, for a holder that was granted this long after it joined.
    pub(crate) fn describe_after(&self, ticket: &Ticket, waited: Duration) -> String {
        let description = Description {
            host: Cow::Borrowed(&self.host),
            pid: self.pid,
            label: ticket.label.as_deref().map(Cow::Borrowed),
            user: self.user.as_deref().map(shortened),
            cmd: self.command.as_deref().map(shortened),
            waited_ms: u64::try_from(waited.as_millis()).ok().filter(|&millis| millis > 0),
        };
        serde_json::to_string(&description).unwrap_or_default()
    }
}

impl Participant {
    /// Fills in what [`Identity::describe`] wrote. Anything else leaves the fields unknown.
    /// `age` must be set by now, since `held_for` is that less the wait.
    pub(crate) fn described_by(mut self, json: &[u8]) -> Self {
        if let Ok(description) = serde_json::from_slice::<Description<'_>>(json) {
            self.host = Some(description.host.into_owned());
            self.pid = Some(description.pid);
            self.label = description.label.map(Cow::into_owned);
            self.user = description.user.map(Cow::into_owned);
            self.command = description.cmd.map(Cow::into_owned);
            let waited = Duration::from_millis(description.waited_ms.unwrap_or(0));
            // A client that names no user is too old to tell how long it waited.
            let age = self.age.filter(|_| self.user.is_some());
            self.held_for = age.map(|age| age.saturating_sub(waited));
        }
        self
    }
}

fn shortened(name: &str) -> Cow<'_, str> {
    Cow::Borrowed(&name[..name.floor_char_boundary(NAME_BYTES)])
}

fn program() -> Option<String> {
    // Not the first argument, which a process may rewrite to show all of them.
    let path = std::env::current_exe().ok()?;
    path.file_name().map(|name| name.to_string_lossy().into_owned())
}

/// The user's name, else its number. The system's own look-up is not used, as it may ask a
/// directory server, and block for as long as that is down.
static USER: LazyLock<Option<String>> = LazyLock::new(|| {
    let inherited =
        || ["LOGNAME", "USER", "USERNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    #[cfg(unix)]
    {
        let uid = rustix::process::geteuid().as_raw().to_string();
        let accounts = std::fs::read("/etc/passwd").unwrap_or_default();
        account(&String::from_utf8_lossy(&accounts), &uid).or_else(inherited).or(Some(uid))
    }
    #[cfg(not(unix))]
    inherited()
});

#[cfg(unix)]
fn account(accounts: &str, uid: &str) -> Option<String> {
    let line = accounts.lines().find(|line| line.split(':').nth(2) == Some(uid))?;
    line.split(':').next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::status::Mode;

    fn read(json: &str) -> Participant {
        let age = Some(Duration::from_secs(10));
        Participant { age, ..Participant::new(Mode::Exclusive, []) }.described_by(json.as_bytes())
    }

    #[test]
    fn the_time_held_is_the_age_less_the_wait() {
        let held = |rest: &str| read(&format!(r#"{{"host":"h","pid":1{rest}}}"#)).held_for;
        assert_eq!(held(r#","user":"u""#), Some(Duration::from_secs(10)));
        assert_eq!(held(r#","user":"u","waited_ms":4000"#), Some(Duration::from_secs(6)));
        assert_eq!(held(r#","user":"u","waited_ms":11000"#), Some(Duration::ZERO));
        assert_eq!(held(""), None);
    }

    #[test]
    fn long_names_are_cut_between_characters() {
        assert_eq!(shortened("backup.sh"), "backup.sh");
        assert_eq!(shortened(&"€".repeat(40)), "€".repeat(21));
    }

    #[cfg(unix)]
    #[test]
    fn a_user_is_found_by_number() {
        let accounts = "# note\nroot:x:0:10::/root:/bin/sh\nweb:x:10:0::/srv:/bin/sh\n";
        assert_eq!(account(accounts, "10").as_deref(), Some("web"));
        assert_eq!(account(accounts, "1"), None);
    }
}
