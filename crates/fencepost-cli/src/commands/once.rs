//! `fencepost once`

use std::time::Duration;

use clap::Args;
use fencepost::once::{self, Begun, Claim, IfInterrupted};
use fencepost::{Client, ErrorKind};

use crate::escape::quoted;
use crate::exit::{self, Exit, Failure};
use crate::options::{WaitArgs, Work};
use crate::signals::Signals;
use crate::stderr::say;
use crate::store::{Store, disconnect};
use crate::supervise::{Ended, shows_progress, supervise};
use crate::waiting::{Subject, wait};
use crate::{duration, name};

/// Part of every record's name, so it never changes. The recorded result is JSON's `null`.
pub(super) const SCOPE: &str = "fencepost once";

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

  # The same crontab line on every host; cron needs the backslash.
  0 6 * * *  fencepost once report-$(date -u +\\%F) -- ./report.sh";

/// Run a command unless it has already succeeded under this key
///
/// A command that exits 0 is recorded, and later callers exit 0 without running theirs. One that
/// fails or is told to stop is not, so the next caller runs it. Callers that arrive meanwhile wait
/// for the outcome. The command is supervised as by `fencepost run`.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = USAGE)]
#[command(mut_arg("command", |command| command.required(false).required_unless_present("forget")))]
pub(super) struct Once {
    /// Names this one occasion, such as a job and a date: 1 to 4096 bytes of UTF-8
    key: String,

    #[command(flatten)]
    wait: WaitArgs,

    /// How long a success is remembered. Give more for a key that stands for more than a day
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    keep: Duration,

    /// If an earlier run stopped midway, exit 65 rather than run the command again
    #[arg(long)]
    no_retry: bool,

    /// Remove the key's record, so that the next caller runs its command
    #[arg(long, conflicts_with_all = ["command", "keep", "no_retry", "close"])]
    forget: bool,

    #[command(flatten)]
    work: Work,
}

impl Once {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        // A record that an odd key already has can still be removed.
        if !self.forget {
            name::check("key", &self.key)?;
        }
        let client = store.connect_shared(&self.key, &self.wait).await?;
        let outcome = match self.forget {
            true => self.forget_on(&client, store).await,
            false => self.run_on(&client).await,
        };
        disconnect(&client).await;
        outcome
    }

    fn call(&self, client: &Client) -> once::Once {
        let choice = if self.no_retry { IfInterrupted::Refuse } else { IfInterrupted::Retry };
        let once = client.once(SCOPE, &self.key).keep(self.keep).if_interrupted(choice);
        self.wait.timeout().into_iter().fold(once, once::Once::timeout)
    }

    async fn forget_on(&self, client: &Client, store: &Store) -> Result<Exit, Failure> {
        let (key, once) = (self.key.as_str(), self.call(client));
        let mut signals = Signals::ending().map_err(Failure::system("catch signals"))?;
        let subject = Subject { name: &once.lock_name()?, title: key };
        match wait(client, subject, &mut signals, once.forget()).await {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => say!("{} has no record{}", quoted(key), store.reminder()),
            Ok(Err(error)) => return self.wait.give_up(error),
            Err(interrupted) => return Ok(interrupted),
        }
        Ok(Exit::SUCCESS)
    }

    async fn run_on(&self, client: &Client) -> Result<Exit, Failure> {
        let (key, once) = (self.key.as_str(), self.call(client));
        let mut signals = Signals::ending().map_err(Failure::system("catch signals"))?;
        let subject = Subject { name: &once.lock_name()?, title: key };
        let claim = match wait(client, subject, &mut signals, once.begin::<()>()).await {
            Ok(Ok(Begun::Claimed(claim))) => claim,
            Ok(Ok(Begun::Replayed(()))) => {
                tracing::debug!(key, "already done");
                if shows_progress() {
                    say!("{key:?} is already done, so the command was not run");
                }
                return Ok(Exit::SUCCESS);
            }
            Ok(Err(error)) if error.kind() == ErrorKind::OutcomeUnknown => {
                let message = format!(
                    "an earlier run of {} stopped midway, so the command was not run. {HOW_TO_SETTLE}",
                    quoted(key)
                );
                return Err(Failure::new(exit::INTERRUPTED, message));
            }
            Ok(Err(error)) => return self.wait.give_up(error),
            Err(interrupted) => return Ok(interrupted),
        };
        if claim.after_interruption() {
            say!("an earlier run of {key:?} stopped midway, so the command runs again");
        }
        match supervise(client, &claim, key, key, &self.work, &mut signals).await {
            Ok(ended) => record(claim, ended).await,
            Err(failure) if failure.is_loss() => Err(failure),
            Err(failure) => {
                // It never started. If this fails, the next caller only gets a needless warning.
                let _ = claim.fail().await;
                Err(failure)
            }
        }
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
