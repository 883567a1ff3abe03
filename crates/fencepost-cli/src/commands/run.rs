//! `fencepost run`

use clap::{Args, value_parser};
use fencepost::{Acquire, Client, ErrorKind};

use crate::exit::{Exit, Failure};
use crate::name;
use crate::options::{WaitArgs, Work};
use crate::signals::Signals;
use crate::stderr::say;
use crate::store::{Store, disconnect};
use crate::supervise::supervise;
use crate::waiting::{Subject, wait};

const EXAMPLES: &str = "\
Examples:
  fencepost run backup -- ./backup.sh                # wait for our turn
  fencepost run sync -n -E 0 -- ./sync.sh            # cron: skip if it runs
  fencepost run exports --limit 4 -- ./export.sh     # four at a time
  fencepost run db -- sh -c 'echo $FENCEPOST_TOKEN'  # the fencing token";

/// Run a command while holding a lock
///
/// Waits its turn, runs the command with FENCEPOST_NAME, FENCEPOST_ISSUER and FENCEPOST_TOKEN set,
/// and releases the lock when the command and what it started have ended, daemons aside. If the
/// lock cannot be renewed, they all get TERM and then KILL before anyone else is granted it, and
/// the exit status is 76.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = "fencepost run [OPTIONS] <NAME> -- <COMMAND>...")]
pub(super) struct Run {
    /// The lock: 1 to 512 bytes of UTF-8
    name: String,

    #[command(flatten)]
    wait: WaitArgs,

    /// Share the lock with other users of -s
    #[arg(short, long, group = "mode")]
    shared: bool,

    /// Share it with nobody, which is the default
    #[arg(short = 'x', short_alias = 'e', long, group = "mode")]
    exclusive: bool,

    /// Take one of N permits
    #[arg(long, value_name = "N", group = "mode", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    limit: Option<u32>,

    /// What the lock is for, as status and waiters will show it
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,

    #[command(flatten)]
    work: Work,
}

impl Run {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        name::check("lock name", &self.name)?;
        let client = store.connect_shared(&self.name, &self.wait).await?;
        let outcome = self.run_on(&client).await;
        disconnect(&client).await;
        outcome
    }

    async fn run_on(&self, client: &Client) -> Result<Exit, Failure> {
        let mut signals = Signals::ending().map_err(Failure::system("catch signals"))?;
        let subject = Subject { name: &self.name, title: &self.name };
        let guard = match wait(client, subject, &mut signals, self.acquire(client)).await {
            Ok(Ok(guard)) => guard,
            Ok(Err(error)) => return self.wait.give_up(error),
            Err(interrupted) => return Ok(interrupted),
        };
        let ended =
            supervise(client, &guard, &self.name, guard.fence_name(), &self.work, &mut signals)
                .await?;
        match guard.release().await {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Lost => return Err(error.into()),
            Err(error) => say!("the lock was not released, and ends with its lease: {error}"),
        }
        Ok(ended.exit)
    }

    fn acquire(&self, client: &Client) -> Acquire {
        let mut acquire = match self.limit {
            Some(limit) => client.semaphore(&self.name, limit).acquire(),
            None if self.shared => client.rwlock(&self.name).read(),
            None => client.mutex(&self.name).lock(),
        };
        if let Some(timeout) = self.wait.timeout() {
            acquire = acquire.timeout(timeout);
        }
        if let Some(label) = &self.label {
            acquire = acquire.label(label);
        }
        acquire
    }
}
