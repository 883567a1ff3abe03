//! The options that several subcommands share.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use clap::{Args, ValueHint};
use fencepost::ErrorKind;

use crate::duration;
use crate::escape::may_hold_password;
use crate::exit::{self, Exit, Failure};

pub(crate) const STORE_VARIABLE: &str = "FENCEPOST_STORE";
pub(crate) const NAMESPACE_VARIABLE: &str = "FENCEPOST_NAMESPACE";
pub(crate) const LEASE_VARIABLE: &str = "FENCEPOST_LEASE";

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreArgs {
    /// Where the locks are: local: (this host), redis://, zk://, postgres:// or mysql:// [default: local:]
    ///
    /// Other users can see arguments, so put a URL that has a password in the environment or
    /// in the settings file: ~/.config/fencepost.toml, else /etc/fencepost.toml.
    #[arg(long = "store", value_name = "URL", global = true)]
    #[arg(env = STORE_VARIABLE, hide_env_values = true)]
    pub url: Option<String>,

    /// Keep these names apart from others on the same store
    #[arg(long, value_name = "TEXT", global = true, value_parser = no_url)]
    #[arg(env = NAMESPACE_VARIABLE, hide_env_values = true)]
    pub namespace: Option<String>,

    /// How long a lock outlives a holder that has died or is cut off [default: 15s]
    ///
    /// It does not limit how long a command runs, since it is renewed. From 500ms to 24h.
    #[arg(long, value_name = "DURATION", global = true)]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    #[arg(env = LEASE_VARIABLE, hide_env_values = true)]
    pub lease: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// Fail rather than wait
    #[arg(short = 'n', long, aliases = ["nb", "nonblocking"], conflicts_with = "timeout")]
    nonblock: bool,

    /// Wait no longer than this: 500ms, 2s, "1h 30m", or seconds such as 2.5
    #[arg(short = 'w', long, visible_alias = "wait", value_name = "DURATION")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// The exit status when -n or -w gives up. With 0, nothing is printed either
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = exit::BUSY)]
    #[arg(allow_negative_numbers = true)]
    conflict_exit_code: u8,

    #[arg(skip = Instant::now())]
    started: Instant,
}

/// What `run` and `once` are to run.
#[derive(Args)]
pub(crate) struct Work {
    /// Release as soon as the command exits, and let what it left in the background run unlocked
    #[arg(short = 'o', long)]
    pub close: bool,

    /// The program and its arguments. No shell reads them
    #[arg(last = true, required = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// The library checks a namespace, but its error would repeat a URL's password.
fn no_url(text: &str) -> Result<String, &'static str> {
    if may_hold_password(text) { Err("that is a URL; see --store") } else { Ok(text.to_owned()) }
}

impl WaitArgs {
    /// What is left of it. Zero still allows one attempt.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        let whole = if self.nonblock { Duration::ZERO } else { self.timeout? };
        Some(whole.saturating_sub(self.started.elapsed()))
    }

    /// How to end when a wait has failed.
    pub(crate) fn give_up(&self, error: fencepost::Error) -> Result<Exit, Failure> {
        match (error.kind(), self.conflict_exit_code) {
            (ErrorKind::Busy, 0) => Ok(Exit::SUCCESS),
            (ErrorKind::Busy, code) => Err(Failure::new(code, error.to_string())),
            _ => Err(error.into()),
        }
    }
}
