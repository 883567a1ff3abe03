//! The options that several subcommands share.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{Args, ValueHint, value_parser};
use fencepost::{Acquire, Client, ErrorKind, Handle, Mode};

use crate::duration;
use crate::escape::may_hold_password;
use crate::exit::{self, Exit, Failure};
use crate::nesting::Demand;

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

    /// How long a lock outlives a holder that has died or is cut off [default: 15s, or 40s on ZooKeeper]
    ///
    /// It does not limit how long a command runs, since it is renewed. From 500ms to 24h.
    #[arg(long, value_name = "DURATION", global = true)]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    #[arg(env = LEASE_VARIABLE, hide_env_values = true)]
    pub lease: Option<Duration>,

    /// A file that holds the store's password. It is read at each new connection
    #[arg(long, value_name = "FILE", global = true, value_hint = ValueHint::FilePath)]
    #[arg(env = "FENCEPOST_PASSWORD_FILE", hide_env_values = true)]
    pub password_file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// Fail rather than wait
    #[arg(short = 'n', long, aliases = ["nb", "nonblocking"], conflicts_with = "timeout")]
    nonblock: bool,

    /// Wait no longer than this: 500ms, 2s, "1h 30m", or seconds such as 2.5
    ///
    /// The time to connect counts, so --wait also outlasts a store that is down at the start.
    #[arg(short = 'w', long, visible_alias = "wait", value_name = "DURATION")]
    #[arg(value_parser = duration::parse, allow_negative_numbers = true)]
    timeout: Option<Duration>,

    /// The exit status when -n or -w gives up. With 0, nothing is printed either
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = exit::BUSY)]
    #[arg(allow_negative_numbers = true)]
    conflict_exit_code: u8,

    #[arg(skip = Instant::now())]
    started: Instant,
}

/// How `run` and `acquire` take their lock.
#[derive(Args)]
pub(crate) struct LockArgs {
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

    /// Take K of those permits, all at once
    #[arg(long, value_name = "K", requires = "limit", conflicts_with_all = ["shared", "exclusive"])]
    #[arg(value_parser = value_parser!(u32).range(1..=100), allow_negative_numbers = true)]
    permits: Option<u32>,

    /// Queue behind those who gave another --limit, rather than fail
    #[arg(long, requires = "limit", conflicts_with_all = ["shared", "exclusive"])]
    changing_limit: bool,

    /// What the lock is for, as status and waiters will show it
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
}

#[derive(Args)]
pub(crate) struct HandleArg {
    /// What acquire printed
    handle: String,
}

/// The library checks a namespace, but its error would repeat a URL's password.
fn no_url(text: &str) -> Result<String, &'static str> {
    if may_hold_password(text) { Err("that is a URL; see --store") } else { Ok(text.to_owned()) }
}

/// How long the caller would wait for a lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    No,
    For(Duration),
    Forever,
}

impl WaitArgs {
    pub(crate) fn wait(&self) -> Wait {
        match self.timeout {
            _ if self.nonblock => Wait::No,
            Some(Duration::ZERO) => Wait::No,
            Some(timeout) => Wait::For(timeout),
            None => Wait::Forever,
        }
    }

    /// Zero still allows one attempt.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let whole = if self.nonblock { Duration::ZERO } else { self.timeout? };
        Some(whole.saturating_sub(self.started.elapsed()))
    }

    /// How to end when a wait has failed.
    pub(crate) fn give_up(&self, error: fencepost::Error) -> Failure {
        match (error.kind(), self.conflict_exit_code) {
            (ErrorKind::Busy, 0) => Failure::silent(Exit::SUCCESS),
            (ErrorKind::Busy, _) => self.busy(error.to_string()),
            _ => error.into(),
        }
    }

    /// A busy lock that is a failure even with `-E 0`.
    pub(crate) fn busy(&self, message: String) -> Failure {
        let code = self.conflict_exit_code;
        Failure::new(if code == 0 { exit::BUSY } else { code }, message)
    }
}

impl LockArgs {
    pub(crate) fn demand(&self) -> Demand {
        let mode = match self.limit {
            Some(_) => Mode::Permit,
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        };
        Demand { mode, limit: self.limit, permits: self.permits.unwrap_or(1) }
    }

    pub(crate) fn acquire(
        &self,
        client: &Client,
        name: &str,
        timeout: Option<Duration>,
    ) -> Acquire {
        let acquire = match self.limit.map(|limit| client.semaphore(name, limit)) {
            Some(semaphore) => {
                let semaphore =
                    if self.changing_limit { semaphore.changing_limit() } else { semaphore };
                semaphore.acquire_many(self.demand().permits)
            }
            None if self.shared => client.rwlock(name).read(),
            None => client.mutex(name).lock(),
        };
        let acquire = timeout.into_iter().fold(acquire, Acquire::timeout);
        self.label.iter().fold(acquire, Acquire::label)
    }
}

impl HandleArg {
    /// Not left to clap, whose error would repeat the handle. Whoever has it can release the lock.
    pub(crate) fn parse(&self) -> Result<Handle, Failure> {
        self.handle.parse::<Handle>().map_err(|error| Failure::usage(error.to_string()))
    }
}
