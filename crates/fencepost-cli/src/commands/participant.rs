//! How `status` shows one holder or waiter.

use fencepost::Participant;
use serde::Serialize;

use crate::duration::rounded;
use crate::escape::escaped;

/// Scripts read these fields, so they are only ever added to.
#[derive(Serialize)]
pub(super) struct Entry<'a> {
    mode: String,
    token: Option<u64>,
    host: Option<&'a str>,
    pid: Option<u32>,
    label: Option<&'a str>,
    age_ms: Option<u128>,
    foreign: bool,
    broken: bool,
    user: Option<&'a str>,
    command: Option<&'a str>,
    limit: Option<u32>,
    held_ms: Option<u128>,
}

impl<'a> Entry<'a> {
    pub(super) fn of(one: &'a Participant) -> Self {
        Self {
            mode: one.mode.to_string(),
            token: one.token.map(u64::from),
            host: one.host.as_deref(),
            pid: one.pid,
            label: one.label.as_deref(),
            age_ms: one.age.map(|age| age.as_millis()),
            foreign: one.foreign,
            broken: one.broken,
            user: one.user.as_deref(),
            command: one.command.as_deref(),
            limit: one.limit,
            held_ms: one.held_for.map(|time| time.as_millis()),
        }
    }
}

/// As in `web-1 pid 4121 (token 17), user ana, running deploy.sh, for 2m14s`.
pub(super) fn describe(holder: &Participant) -> String {
    let known = [
        Some(holder.to_string()),
        holder.user.as_deref().map(|user| format!("user {}", escaped(user))),
        holder.command.as_deref().map(|command| format!("running {}", escaped(command))),
        holder.held_for.map(|time| format!("for {}", rounded(time))),
    ];
    known.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
