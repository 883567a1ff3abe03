//! `fencepost acquire`

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use clap::Args;
use fencepost::Handle;

use crate::exit::{Exit, Failure};
use crate::options::{LockArgs, WaitArgs};
use crate::store::Store;
use crate::supervise::interrupted_by;
use crate::waiting::Caller;
use crate::{duration, name};

const EXAMPLES: &str = "\
Examples:
  handle=$(fencepost acquire deploy --for 30m -w 10m)
  fencepost extend \"$handle\" --for 30m && ./deploy.sh
  fencepost release \"$handle\"";

/// Take a lock for a fixed time, and print a handle for extend and release
///
/// The lock outlives this process, so it can span the steps of a pipeline. Nothing renews it, and
/// nothing stops your work when the time is up. ZooKeeper cannot do this.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Acquire {
    /// The lock: 1 to 512 bytes of UTF-8
    name: String,

    /// How long it is held unless it is released or extended
    #[arg(long = "for", value_name = "DURATION")]
    #[arg(value_parser = duration::parse_hold, allow_negative_numbers = true)]
    duration: Duration,

    #[command(flatten)]
    wait: WaitArgs,

    #[command(flatten)]
    lock: LockArgs,
}

impl Acquire {
    pub(super) async fn execute(self, store: &Store) -> Result<Exit, Failure> {
        name::check("lock name", &self.name)?;
        let command = Some("fencepost acquire".to_owned());
        Caller::with(store, &self.wait, &self.name, command, async |caller| {
            let client = caller.client.clone();
            client.check_detachable()?;
            self.lock.acquire(&client, &self.name, None).validate()?;
            let turn = async |left| self.lock.acquire(&client, &self.name, left).await;
            let guard = caller.wait(&self.name, self.lock.demand(), turn).await?;
            let handle = guard.detach(self.duration).await?;
            let outcome = match caller.signals.pending().await {
                Some(signal) => Err(Failure::silent(interrupted_by(signal))),
                None => print(&handle).map_err(Failure::system("write the handle to stdout")),
            };
            // Nobody has the handle, so nobody else could release the lock.
            if outcome.is_err() {
                client.release(&handle).await?;
            }
            outcome.map(|()| Exit::SUCCESS)
        })
        .await
    }
}

/// Unbuffered, so that no handle is written after its lock was given back.
fn print(handle: &Handle) -> io::Result<()> {
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(format!("{handle}\n").as_bytes())
}
