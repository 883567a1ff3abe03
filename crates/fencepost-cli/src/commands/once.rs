//! `fencepost once`

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, ValueHint};
use fencepost::once::{self, Begun, Claim, IfInterrupted};
use fencepost::{Client, ErrorKind};

use super::history::{self, SCOPE};
use crate::escape::quoted;
use crate::exit::{self, Exit, Failure};
use crate::nesting::Demand;
use crate::options::WaitArgs;
use crate::stderr::say;
use crate::store::Store;
use crate::supervise::{Ended, shows_progress, supervise};
use crate::waiting::Caller;
use crate::work::Work;
use crate::{duration, name};

pub(super) const HOW_TO_SETTLE: &str = "Once you know what the run did, `fencepost once KEY --forget` lets it run again, and \
    `fencepost once KEY --keep DURATION -- true` counts it as done for that long";

const USAGE: &str = "\
fencepost once [OPTIONS] <KEY> -- <COMMAND>...
       fencepost once [OPTIONS] <KEY> --forget";

const EXAMPLES: &str = "\
Examples:
  fencepost once migrate-v42 --keep 1year -- ./migrate.sh
  fencepost once migrate-v42 --forget              # let it run again
  fencepost once migrate-v42 --keep 1year -- true  # count it as done

  # The same crontab line on every host, in any time zone.
  */10 * * * *  fencepost once report --every 1day -n -E 0 -- ./report.sh";

/// Run a command unless it has already succeeded under this key, or in this period
///
/// A command that exits 0 is recorded, and later callers exit 0 without running theirs. One that
/// fails or is told to stop is not, so the next caller runs it. Callers that arrive meanwhile wait
/// for the outcome. The command is supervised as by `fencepost run`.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = USAGE)]
pub(super) struct Once {
    /// Names one occasion, such as a job and a date, or with --every the job: 1 to 4096 bytes of UTF-8
    key: String,

    #[command(flatten)]
    wait: WaitArgs,

    /// Give one success in each period of this length, by the store's clock
    ///
    /// The first run starts the periods, even if it fails. A caller that is up to a tenth of one
    /// early counts as due. A new length applies from the next due time, or after --forget.
    #[arg(long, value_name = "DURATION")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    every: Option<Duration>,

    /// How long a success is remembered. Give more for a key that stands for more than a day
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    keep: Duration,

    /// If an earlier run stopped midway, exit 65 rather than run the command again
    #[arg(long)]
    no_retry: bool,

    /// Remove the key's record, so that the next caller runs its command
    #[arg(long, conflicts_with_all = ["command", "every", "keep", "no_retry", "close"])]
    forget: bool,

    /// Release as soon as the command exits, and let what it left in the background run unlocked
    #[arg(short = 'o', long)]
    close: bool,

    /// The program and its arguments. No shell reads them
    #[arg(last = true, required_unless_present = "forget")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Once {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        let Some(work) = Work::of_words(&self.command) else {
            // A record that an odd key already has can still be removed.
            let forget = async |caller: &mut Caller<'_>| self.forget(caller, store).await;
            return Caller::with(store, &self.wait, &self.key, None, forget).await;
        };
        name::check("key", &self.key)?;
        let work = Work { close: self.close, ..work };
        let run = async |caller: &mut Caller<'_>| self.run(caller, &work).await;
        Caller::with(store, &self.wait, &self.key, Some(work.name.clone()), run).await
    }

    fn call(&self, client: &Client, timeout: Option<Duration>) -> once::Once {
        let choice = if self.no_retry { IfInterrupted::Refuse } else { IfInterrupted::Retry };
        let once = client.once(SCOPE, &self.key).keep(self.keep).if_interrupted(choice);
        let once = self.every.into_iter().fold(once.with_history(), once::Once::every);
        // Only with a timeout does the library wait through an outage.
        once.timeout(timeout.unwrap_or(Duration::MAX))
    }

    async fn forget(&self, caller: &mut Caller<'_>, store: &Store) -> Result<Exit, Failure> {
        let client = caller.client.clone();
        let lock = self.call(&client, None).lock_name()?;
        let turn = async |left| self.call(&client, left).forget().await;
        if !caller.wait(&lock, Demand::EXCLUSIVE, turn).await? {
            say!("{} has no record{}", quoted(&self.key), store.reminder());
        }
        Ok(Exit::SUCCESS)
    }

    async fn run(&self, caller: &mut Caller<'_>, work: &Work) -> Result<Exit, Failure> {
        let (key, client) = (self.key.as_str(), caller.client.clone());
        let lock = self.call(&client, None).lock_name()?;
        let turn = async |left| match self.call(&client, left).begin::<()>().await {
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Ok(None),
            begun => begun.map(Some),
        };
        let claim = match caller.wait(&lock, Demand::EXCLUSIVE, turn).await? {
            Some(Begun::Claimed(claim)) => claim,
            Some(Begun::Replayed(())) => {
                tracing::debug!(key, "already done");
                if shows_progress() {
                    let last = self.last_success(&client).await.unwrap_or_default();
                    say!("{key:?} is already done, so the command was not run{last}");
                }
                return Ok(Exit::SUCCESS);
            }
            None => return Err(self.stopped_midway()),
        };
        if claim.after_interruption() {
            say!("an earlier run of {key:?} stopped midway, so the command runs again");
        }
        match supervise(&client, &claim, key, key, work, &mut caller.signals).await {
            Ok(ended) => record(claim, ended).await,
            Err(failure) if failure.has_code(exit::LOST) => Err(failure),
            Err(failure) => {
                // It never started. If this fails, the next caller only gets a needless warning.
                let _ = claim.fail().await;
                Err(failure)
            }
        }
    }

    async fn last_success(&self, client: &Client) -> Option<String> {
        let history = client.once(SCOPE, &self.key).history().await.ok()?;
        Some(format!("; it ran at {}", history::describe(&history.last_success?, history.now)))
    }

    fn stopped_midway(&self) -> Failure {
        let key = quoted(&self.key);
        let message = format!(
            "an earlier run of {key} stopped midway, so the command was not run. {HOW_TO_SETTLE}"
        );
        Failure::new(exit::INTERRUPTED, message)
    }
}

/// For an operator who gave a running key where its lock's name is wanted.
pub(super) async fn note_if_running(client: &Client, key: &str) -> Option<String> {
    let name = client.once(SCOPE, key).lock_name().ok()?;
    let status = client.status(&name).await.ok()?;
    let runner = status.holders.first()?;
    Some(format!("`fencepost once` runs that key under the lock {name}, held by {runner}"))
}

/// The same, or else how the key's last run ended.
pub(super) async fn note_on_key(client: &Client, key: &str) -> Option<String> {
    let news = match client.once(SCOPE, key).record().await.ok()??.state() {
        once::State::Finished => "is done",
        once::State::Interrupted => "stopped midway",
        _ => return note_if_running(client, key).await,
    };
    Some(format!("the lock is free, and the run of `fencepost once` with that key {news}"))
}

/// A claim that is only dropped tells the next caller that this run stopped midway.
async fn record(claim: Claim<()>, Ended { exit, cut_short_by }: Ended) -> Result<Exit, Failure> {
    if let Some(signal) = cut_short_by {
        if exit != Exit::SUCCESS {
            return Ok(exit);
        }
        say!("the command exited 0 after it was told to stop, so the run counts as interrupted");
        return Ok(Exit::of_signal(signal));
    }
    if exit == Exit::SUCCESS {
        let unrecorded = "the command succeeded, but that may not be recorded, so it may run again";
        claim.finish(&()).await.map_err(|error| Failure::from(error).context(unrecorded))?;
    } else if let Err(error) = claim.fail().await {
        if error.kind() == ErrorKind::Lost {
            return Err(error.into());
        }
        say!("the key was not released, and is free again after its lease: {error}");
    }
    Ok(exit)
}
