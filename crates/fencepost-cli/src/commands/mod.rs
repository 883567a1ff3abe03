//! The subcommands, one to a file.

mod acquire;
mod break_lock;
mod completions;
mod doctor;
mod extend;
mod history;
mod interrupted;
mod man;
mod once;
mod participant;
mod release;
mod run;
mod schema;
mod status;

use clap::{ArgAction, Parser, Subcommand};

use crate::exit::{Exit, Failure};
use crate::options::StoreArgs;
use crate::store::Store;

const MORE: &str = "\
Examples:
  fencepost run backup -- ./backup.sh          # one at a time here
  export FENCEPOST_STORE=redis://cache         # and now across hosts
  fencepost run deploy -w 5m -- make deploy    # wait 5 minutes at most
  fencepost once report --every 1day -- ./mail # once a day, on one host
  fencepost status                             # who holds what

Settings:
  Flags come first, then variables, then ~/.config/fencepost.toml, else
  /etc/fencepost.toml, which cron and sudo find too. It is TOML:
  store = \"redis://cache\"  # also namespace and lease

Exit status:
  the command's own, or 128 + signal: it ran, with the lock throughout
  75   busy (see -E)
  76   the lock was lost, whatever the command returned
  65   once --no-retry: an earlier run stopped midway
  69   the store is unreachable
  77   the store refused the credentials or a permission
  70   another failure of the store or the system
  126  the command is not executable
  127  the command is not found
  2    bad usage, name, handle, URL or settings file";

/// Run a command under a fair, fenced lock, or only once, on one host or across many
#[derive(Parser)]
#[command(name = "fencepost", version, after_help = MORE, max_term_width = 100)]
#[command(args_override_self = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Log each step to stderr; twice for more
    #[arg(short, long, action = ArgAction::Count, global = true, display_order = 100)]
    pub verbose: u8,

    #[command(flatten)]
    store: StoreArgs,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Once(once::Once),
    Acquire(acquire::Acquire),
    Extend(extend::Extend),
    Release(release::Release),
    Status(status::Status),
    Break(break_lock::Break),
    Doctor(doctor::Doctor),
    Schema(schema::Schema),
    Completions(completions::Completions),
    Man(man::Man),
}

impl Cli {
    pub(crate) async fn execute(self) -> Result<Exit, Failure> {
        let store = || Store::choose(self.store);
        match self.command {
            Command::Run(run) => run.execute(&store()?).await,
            Command::Once(once) => once.execute(&store()?).await,
            Command::Acquire(acquire) => acquire.execute(&store()?).await,
            Command::Extend(extend) => extend.execute(store()?).await,
            Command::Release(release) => release.execute(store()?).await,
            Command::Status(status) => status.execute(&store()?).await,
            Command::Break(break_lock) => break_lock.execute(&store()?).await,
            Command::Doctor(doctor) => doctor.execute(&store()?).await,
            Command::Schema(schema) => schema.execute(store),
            Command::Completions(completions) => completions.execute(),
            Command::Man(man) => man.execute(),
        }
    }
}
