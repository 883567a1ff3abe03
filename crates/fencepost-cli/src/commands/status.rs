//! `fencepost status`

use std::io::{self, Write};

use clap::Args;
use fencepost::{Client, ErrorKind, Participant};
use serde::Serialize;
use tabwriter::TabWriter;

use super::once::note_on_key;
use super::participant::{self, Entry};
use super::{history, interrupted};
use crate::duration::rounded;
use crate::escape::{escaped, quoted};
use crate::exit::{Exit, Failure};
use crate::stderr::say;
use crate::stdout::{print, print_json};
use crate::store::Store;
use crate::{connect, name};

/// Anything longer can only be a key of `once`.
const LONGEST_NAME: usize = 512;

const EXAMPLES: &str = "\
Examples:
  fencepost status                  # every lock that is held or waited for
  fencepost status --prefix stock/  # those whose names start so
  fencepost status deploy -l        # with users, commands and the time held
  fencepost status --once report    # how that key of `once` last ran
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

    /// Show a key of `once` instead: done, running, failed, interrupted or unknown, and its last
    /// success
    #[arg(long, value_name = "KEY", conflicts_with_all = ["name", "prefix", "interrupted"])]
    once: Option<String>,

    /// Add the columns HELD, LIMIT, USER and COMMAND
    #[arg(short, long, conflicts_with_all = ["interrupted", "once"])]
    long: bool,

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

impl Status {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        if self.interrupted {
            return interrupted::list(store, self.json).await;
        }
        if let Some(key) = &self.once {
            return history::show(store, key, self.json).await;
        }
        let (locks, note) = connect::with(store, async |client| self.look(client).await).await?;
        if self.json {
            print_json(&locks.iter().map(Lock::of).collect::<Vec<_>>())?;
        } else if !locks.is_empty() {
            print(|out| write_table(out, &locks, self.long))?;
            // Scripts read the table, so what it has no column for goes to stderr.
            if let (Some(_), [lock], false) = (&self.name, locks.as_slice(), self.long)
                && let [holder] = lock.holders.as_slice()
            {
                say!("held by {}", participant::describe(holder));
            }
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
            Some(name) => match client.status(name).await {
                Err(error) if error.kind() == ErrorKind::Invalid && name.len() > LONGEST_NAME => {
                    client.once(history::SCOPE, name).lock_name().map(|_| Vec::new())?
                }
                status => vec![status?],
            },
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

fn write_table(out: &mut dyn Write, locks: &[fencepost::Status], long: bool) -> io::Result<()> {
    let mut table = TabWriter::new(out);
    let more = if long { "HELD\tLIMIT\tUSER\tCOMMAND\t" } else { "" };
    writeln!(table, "NAME\tSTATE\tMODE\tTOKEN\tHOST\tPID\tAGE\t{more}LABEL")?;
    for lock in locks {
        let name = escaped(&lock.name);
        let holders = lock
            .holders
            .iter()
            .map(|holder| (if holder.broken { "broken" } else { "held" }.to_owned(), holder));
        let waiters = (1..).map(|place: u64| format!("waiting #{place}")).zip(&lock.waiters);
        for (state, one) in holders.chain(waiters) {
            let foreign = if one.foreign { " (foreign)" } else { "" };
            let mut known = vec![
                one.token.map(|token| token.to_string()),
                one.host.as_deref().map(escaped),
                one.pid.map(|pid| pid.to_string()),
                one.age.map(rounded),
            ];
            if long {
                known.extend([
                    one.held_for.map(rounded),
                    one.limit.map(|limit| limit.to_string()),
                    one.user.as_deref().map(escaped),
                    one.command.as_deref().map(escaped),
                ]);
            }
            known.push(one.label.as_deref().map(escaped));
            let cells = known.iter().map(|cell| cell.as_deref().unwrap_or("-"));
            let cells = cells.collect::<Vec<_>>().join("\t");
            writeln!(table, "{name}\t{state}{foreign}\t{}\t{cells}", one.mode)?;
        }
    }
    table.flush()
}
