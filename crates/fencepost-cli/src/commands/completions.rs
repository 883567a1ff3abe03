//! `fencepost completions`

use clap::{Args, CommandFactory};
use clap_complete::{Shell, generate};

use super::Cli;
use crate::exit::{Exit, Failure};
use crate::stdout::print;

const EXAMPLES: &str = "\
Examples:
  source <(fencepost completions bash)
  fencepost completions zsh > ~/.zfunc/_fencepost
  fencepost completions fish > ~/.config/fish/completions/fencepost.fish";

/// Print a completion script for a shell
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(super) fn execute(self) -> Result<Exit, Failure> {
        // The generator panics if a write fails, so it gets memory to write to.
        let mut script = Vec::new();
        generate(self.shell, &mut Cli::command(), "fencepost", &mut script);
        print(|out| out.write_all(&script))?;
        Ok(Exit::SUCCESS)
    }
}
