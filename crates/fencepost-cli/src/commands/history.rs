//! `fencepost status --once`

use std::io::{self, Write};
use std::time::SystemTime;

use fencepost::once::{History, PastRun};
use fencepost::{Client, Participant};
use serde_json::{Value, json};

use super::participant::{self, Entry};
use crate::connect;
use crate::duration::rounded;
use crate::escape::escaped;
use crate::exit::{Exit, Failure};
use crate::stdout::{print, print_json};
use crate::store::Store;

/// Part of every record's name, so it never changes. The recorded result is JSON's `null`.
pub(super) const SCOPE: &str = "fencepost once";

pub(super) async fn show(store: &Store, key: &str, as_json: bool) -> Result<Exit, Failure> {
    let look = async |client: &Client| {
        let once = client.once(SCOPE, key);
        let lock = once.lock_name()?;
        Ok((once.history().await?, client.status(&lock).await?))
    };
    let (history, lock) = connect::with(store, look).await?;
    let runner = lock.holders.first();
    if as_json {
        let past = |run: &Option<PastRun>| run.as_ref().map(|run| to_json(run, history.now));
        print_json(&json!({
            "key": key,
            "state": history.state.to_string(),
            "lock": lock.name,
            "runner": runner.map(Entry::of),
            "last_success": past(&history.last_success),
            "last_failure": past(&history.last_failure),
            "next_due": history.next_due.map(timestamp),
        }))?;
    } else {
        print(|out| write_report(out, &history, runner, store))?;
    }
    Ok(Exit::SUCCESS)
}

/// As in `2027-01-05T06:00:02Z (3h2m ago) on web-1, took 14s`.
pub(super) fn describe(run: &PastRun, now: SystemTime) -> String {
    let age = rounded(now.duration_since(run.started).unwrap_or_default());
    let (started, host) = (timestamp(run.started), escaped(&run.host));
    format!("{started} ({age} ago) on {host}, took {}", rounded(run.duration))
}

fn to_json(run: &PastRun, now: SystemTime) -> Value {
    json!({
        "host": run.host,
        "pid": run.pid,
        "started": timestamp(run.started),
        "age_ms": now.duration_since(run.started).unwrap_or_default().as_millis(),
        "duration_ms": run.duration.as_millis(),
    })
}

fn write_report(
    out: &mut dyn Write,
    history: &History,
    runner: Option<&Participant>,
    store: &Store,
) -> io::Result<()> {
    writeln!(out, "state:         {}", history.state)?;
    if let Some(runner) = runner {
        writeln!(out, "held by:       {}", participant::describe(runner))?;
    }
    match &history.last_success {
        Some(run) => writeln!(out, "last success:  {}", describe(run, history.now))?,
        None => writeln!(out, "last success:  none on record{}", store.reminder())?,
    }
    if let Some(run) = &history.last_failure {
        writeln!(out, "last failure:  {}", describe(run, history.now))?;
    }
    if let Some(due) = history.next_due {
        writeln!(out, "next due:      {}", timestamp(due))?;
    }
    Ok(())
}

/// In UTC. The formatter panics before 1970 and fails after 9999, and the time is the store's.
fn timestamp(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}
