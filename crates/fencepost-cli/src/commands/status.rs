//! `fencepost status`

use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use fencepost::{Client, Participant};
use serde::Serialize;
use tabwriter::TabWriter;

use super::interrupted;
use super::once::note_on_key;
use crate::escape::{escaped, quoted};
use crate::exit::{Exit, Failure};
use crate::name;
use crate::stderr::say;
use crate::stdout::{print, print_json};
use crate::store::Store;

const EXAMPLES: &str = "\
Examples:
  fencepost status                  # every lock that is held or waited for
  fencepost status --prefix stock/  # those whose names start so
  fencepost status --interrupted    # keys of `once` that stopped midway
  fencepost status deploy --json | jq '.[].holders[].token'";

/// Show who holds locks and who waits for them
///
/// With a name, it also shows holders that use Redisson, Curator or a plain SET NX.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Status {
    /// One lock. Without it, all that fencepost clients hold or wait for
    name: Option<String>,

    /// Only the names that start with this
    #[arg(long, value_name = "TEXT", conflicts_with = "name")]
    prefix: Option<String>,

    /// List the run-once keys that stopped midway instead
    #[arg(long, conflicts_with_all = ["name", "prefix"])]
    interrupted: bool,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Lock<'a> {
    name: &'a str,
    holders: Vec<Entry<'a>>,
    waiters: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    mode: String,
    token: Option<u64>,
    host: Option<&'a str>,
    pid: Option<u32>,
    label: Option<&'a str>,
    age_ms: Option<u128>,
    foreign: bool,
    broken: bool,
}

impl Status {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        if self.interrupted {
            return interrupted::list(store, self.json).await;
        }
        let (locks, note) = store.with(async |client| self.look(client).await).await?;
        if self.json {
            print_json(&locks.iter().map(Lock::of).collect::<Vec<_>>())?;
        } else if !locks.is_empty() {
            print(|out| write_table(out, &locks))?;
        } else if let Some(note) = note {
            say!("{note}");
        } else {
            let news = match &self.name {
                // So that a stray character shows.
                Some(name) if name::check("name", name).is_err() => {
                    format!("the lock {} is free", quoted(name))
                }
                Some(_) => "the lock is free".to_owned(),
                None => "no lock is held".to_owned(),
            };
            say!("{news}{}", store.reminder());
        }
        Ok(Exit::SUCCESS)
    }

    /// The locks that are in use, or else a note on what the name may have meant.
    async fn look(
        &self,
        client: &Client,
    ) -> fencepost::Result<(Vec<fencepost::Status>, Option<String>)> {
        let mut locks = match &self.name {
            Some(name) => vec![client.status(name).await?],
            None => client.list(self.prefix.as_deref().unwrap_or_default()).await?,
        };
        locks.retain(|lock| !(lock.holders.is_empty() && lock.waiters.is_empty()));
        let note = match &self.name {
            Some(name) if locks.is_empty() && !self.json => note_on_key(client, name).await,
            _ => None,
        };
        Ok((locks, note))
    }
}

impl<'a> Lock<'a> {
    fn of(status: &'a fencepost::Status) -> Self {
        let entries = |all: &'a [Participant]| all.iter().map(Entry::of).collect();
        Self {
            name: &status.name,
            holders: entries(&status.holders),
            waiters: entries(&status.waiters),
        }
    }
}

impl<'a> Entry<'a> {
    fn of(participant: &'a Participant) -> Self {
        Self {
            mode: participant.mode.to_string(),
            token: participant.token.map(u64::from),
            host: participant.host.as_deref(),
            pid: participant.pid,
            label: participant.label.as_deref(),
            age_ms: participant.age.map(|age| age.as_millis()),
            foreign: participant.foreign,
            broken: participant.broken,
        }
    }
}

fn write_table(out: &mut dyn Write, locks: &[fencepost::Status]) -> io::Result<()> {
    let mut table = TabWriter::new(out);
    writeln!(table, "NAME\tSTATE\tMODE\tTOKEN\tHOST\tPID\tAGE\tLABEL")?;
    for lock in locks {
        let name = escaped(&lock.name);
        let holders = lock
            .holders
            .iter()
            .map(|holder| (if holder.broken { "broken" } else { "held" }.to_owned(), holder));
        let waiters = (1..).map(|place: u64| format!("waiting #{place}")).zip(&lock.waiters);
        for (state, one) in holders.chain(waiters) {
            let foreign = if one.foreign { " (foreign)" } else { "" };
            let known = [
                one.token.map(|token| token.to_string()),
                one.host.as_deref().map(escaped),
                one.pid.map(|pid| pid.to_string()),
                one.age.map(rounded),
                one.label.as_deref().map(escaped),
            ];
            let cells = known.map(|cell| cell.unwrap_or_else(|| "-".to_owned())).join("\t");
            writeln!(table, "{name}\t{state}{foreign}\t{}\t{cells}", one.mode)?;
        }
    }
    table.flush()
}

fn rounded(age: Duration) -> String {
    humantime::format_duration(Duration::from_secs(age.as_secs())).to_string().replace(' ', "")
}
