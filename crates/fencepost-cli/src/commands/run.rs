//! `fencepost run`

use std::ffi::OsString;

use clap::{Args, ValueHint};
use fencepost::ErrorKind;

use crate::exit::{Exit, Failure};
use crate::name;
use crate::options::{LockArgs, WaitArgs};
use crate::stderr::say;
use crate::store::Store;
use crate::supervise::supervise;
use crate::waiting::Caller;
use crate::work::Work;

const USAGE: &str = "\
fencepost run [OPTIONS] <NAME> [--] <COMMAND>...
       fencepost run [OPTIONS] <NAME> -c <STRING>";

const NO_DESCRIPTORS: &str = "a lock cannot be tied to a file descriptor. To hold one across \
    several commands, use `fencepost acquire` and `fencepost release`";

const EXAMPLES: &str = "\
Examples:
  fencepost run backup -- ./backup.sh                # wait for our turn
  fencepost run sync -n -E 0 -- ./sync.sh            # cron: skip if it runs
  fencepost run exports --limit 4 -- ./export.sh     # four at a time
  fencepost run db -- sh -c 'echo $FENCEPOST_TOKEN'  # the fencing token
  fencepost run -n /var/lock/sync -c 'a | b'         # as with flock(1)
  fencepost run gpu --limit 80 --permits 24 ./train  # 24 of 80 permits";

/// Run a command while holding a lock
///
/// Waits its turn, runs the command with FENCEPOST_NAME, FENCEPOST_TOKEN and, if the lock is
/// exclusive, FENCEPOST_STAMP set, and releases the lock when the command and what it started have
/// ended, daemons aside. If the lock cannot be renewed, they all get TERM and then KILL before
/// anyone else is granted it, and the exit status is 76.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = USAGE)]
pub(super) struct Run {
    /// The lock: 1 to 512 bytes of UTF-8
    name: String,

    #[command(flatten)]
    wait: WaitArgs,

    #[command(flatten)]
    lock: LockArgs,

    /// Release as soon as the command exits, and let what it left in the background run unlocked
    #[arg(short = 'o', long)]
    close: bool,

    /// The command is a daemon: HUP goes to it alone, a standby ignores HUP, and its workers are
    /// stopped when it exits
    #[arg(long, conflicts_with = "close")]
    service: bool,

    /// Run this line with $SHELL, else /bin/sh
    #[arg(short = 'c', long = "command", value_name = "STRING", conflicts_with = "command")]
    #[arg(value_hint = ValueHint::CommandString)]
    line: Option<OsString>,

    /// flock(1) has it. Signals are passed on anyway
    #[arg(short = 'F', long, hide = true)]
    no_fork: bool,

    /// flock(1) has it, for descriptors
    #[arg(short, long, hide = true)]
    unlock: bool,

    /// The program and its arguments. No shell reads them
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Run {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        let (name, work) = (self.name.as_str(), self.work()?);
        name::check("lock name", name)?;
        Caller::with(store, &self.wait, name, Some(work.name.clone()), async |caller| {
            caller.ignores_hangup = self.service;
            let client = caller.client.clone();
            self.lock.acquire(&client, name, None).validate()?;
            let turn = async |left| self.lock.acquire(&client, name, left).await;
            let guard = caller.wait(name, self.lock.demand(), turn).await?;
            let signals = &mut caller.signals;
            let ended =
                supervise(&client, &guard, name, guard.fence_name(), &work, signals).await?;
            match guard.release().await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Lost => return Err(error.into()),
                Err(error) => say!("the lock was not released, and ends with its lease: {error}"),
            }
            Ok(ended.exit)
        })
        .await
    }

    fn work(&self) -> Result<Work, Failure> {
        // In `run $UNSET -- sudo reboot`, clap would take `sudo` for the name.
        let mut after_dashes = std::env::args_os().skip_while(|word| word != "--").skip(1);
        if after_dashes.nth(self.command.len()).is_some() {
            return Err(Failure::usage("the lock's <NAME> is missing: it goes before '--'"));
        }
        let work = match &self.line {
            Some(line) => Work::of_shell_line(line),
            None => Work::of_words(&self.command),
        };
        match work {
            _ if self.unlock => Err(Failure::usage(NO_DESCRIPTORS)),
            Some(work) => Ok(Work { close: self.close, is_service: self.service, ..work }),
            None if self.name.parse::<u32>().is_ok() => Err(Failure::usage(NO_DESCRIPTORS)),
            None => Err(Failure::usage("give a <COMMAND> after the name, or -c <STRING>")),
        }
    }
}
