//! The wait for a lock: a signal ends it, and a person at a terminal sees how it is going.

use std::convert::Infallible;
use std::time::Duration;

use fencepost::{Client, Participant, Status};
use tokio::time::sleep;

use crate::exit::Exit;
use crate::signals::Signals;
use crate::stderr::say;
use crate::supervise::{interrupted_by, shows_progress};

/// A wait that is over by then is not worth a line.
const FIRST_LOOK: Duration = Duration::from_millis(300);
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

/// What is waited for.
pub(crate) struct Subject<'a> {
    /// The lock.
    pub name: &'a str,
    /// What the user calls it.
    pub title: &'a str,
}

/// Awaits `turn`, unless a signal comes first.
pub(crate) async fn wait<T>(
    client: &Client,
    subject: Subject<'_>,
    signals: &mut Signals,
    turn: impl Future<Output = T>,
) -> Result<T, Exit> {
    tokio::select! {
        biased;
        signal = signals.next() => Err(interrupted_by(signal)),
        outcome = turn => Ok(outcome),
        never = narrate(client, subject) => match never {},
    }
}

/// Prints a line whenever the holder or our place has changed.
async fn narrate(client: &Client, Subject { name, title }: Subject<'_>) -> Infallible {
    let mut told = None;
    sleep(FIRST_LOOK).await;
    loop {
        if shows_progress() {
            let news = match client.status(name).await {
                Ok(status) => describe(&status),
                Err(error) => Some(error.to_string()),
            };
            if let Some(line) = news.as_ref().filter(|_| news != told) {
                say!("waiting for {title:?}: {line}");
                told = news;
            }
        }
        sleep(BETWEEN_LOOKS).await;
    }
}

fn describe(Status { holders, waiters, .. }: &Status) -> Option<String> {
    let host = gethostname::gethostname();
    let is_us = |one: &Participant| {
        one.pid == Some(std::process::id()) && one.host.as_deref() == Some(&host.to_string_lossy())
    };
    let held_by = match holders.as_slice() {
        [] => return None,
        _ if holders.iter().any(is_us) => return None,
        [only] => format!("held by {only}"),
        [first, rest @ ..] => format!("held by {first} and {} more", rest.len()),
    };
    Some(match waiters.iter().position(is_us) {
        Some(0) => format!("{held_by}; you are next"),
        Some(ahead) => format!("{held_by}; you are number {} in line", ahead + 1),
        None => held_by,
    })
}
