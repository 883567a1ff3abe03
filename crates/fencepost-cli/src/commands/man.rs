//! `fencepost man`

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Command, CommandFactory, ValueHint};
use clap_mangen::roff::{Roff, roman};

use super::Cli;
use crate::exit::{Exit, Failure};
use crate::stdout::print;

const EXAMPLES: &str = "\
Examples:
  fencepost man | man -l -
  fencepost man --dir ~/.local/share/man/man1 && man fencepost-run";

/// Print the man page, or write one for each subcommand too
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Man {
    /// Write fencepost.1, fencepost-run.1 and the rest into this directory
    #[arg(long, value_hint = ValueHint::DirPath)]
    dir: Option<PathBuf>,
}

impl Man {
    pub(super) fn execute(self) -> Result<Exit, Failure> {
        let mut command = Cli::command().disable_help_subcommand(true);
        command.build();
        match self.dir {
            None => print(|out| write_page(out, &command))?,
            Some(dir) => {
                write_all(&dir, &command).map_err(Failure::system("write the man pages"))?
            }
        }
        Ok(Exit::SUCCESS)
    }
}

fn write_all(dir: &Path, top: &Command) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    top.get_subcommands().chain([top]).try_for_each(|command| {
        let name = clap_mangen::Man::new(command.clone()).get_filename();
        write_page(&mut File::create(dir.join(name))?, command)
    })
}

/// The generator would reflow the examples and exit codes, under the one heading EXTRA.
fn write_page(out: &mut dyn Write, command: &Command) -> io::Result<()> {
    clap_mangen::Man::new(command.clone().after_help(None::<&str>)).render(out)?;
    let mut sections = Roff::new();
    for line in command.get_after_help().map(ToString::to_string).unwrap_or_default().lines() {
        match line.strip_suffix(':').filter(|_| !line.starts_with(' ')) {
            Some(title) => sections.control("SH", [&*title.to_uppercase()]).control("nf", []),
            None => sections.text([roman(line.trim_start())]),
        };
    }
    sections.to_writer(out)
}
