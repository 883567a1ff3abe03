//! Both versions of the command on one store, with a lock name that no other check has.

use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use crate::host::{Finished, Host, Running, until};

#[derive(Clone, Copy, Debug)]
pub(super) enum Version {
    Old,
    New,
}

/// Each is run twice, so that either version is `one`.
pub(super) type Check = fn(&Site, one: Version, other: Version);

pub(super) struct Site {
    pub host: Host,
    name: String,
    lease: String,
}

/// A command that waits for its grant, and then runs until it is released.
pub(super) struct Turn<'a> {
    host: &'a Host,
    token_file: String,
    pub running: Running,
}

fn unique(prefix: &str) -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", MADE.fetch_add(1, Ordering::Relaxed))
}

impl Site {
    /// A waiter that hears nothing asks again after a third of its lease. With an hour's, that is
    /// long after the test has given up.
    pub(super) fn new(url: &str) -> Self {
        Self { host: Host::on(url), name: unique("name"), lease: "1h".into() }
    }

    pub(super) fn with_lease(self, lease: String) -> Self {
        Self { lease, ..self }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// `NAME` in `arguments` stands for this site's.
    pub(super) fn start(&self, version: Version, arguments: &str) -> Running {
        let program = match version {
            Version::Old => testkit::released::program(),
            Version::New => env!("CARGO_BIN_EXE_fencepost").into(),
        };
        let arguments = arguments.replace("NAME", &self.name);
        self.host.shell(&format!("exec '{}' --lease {} {arguments}", program.display(), self.lease))
    }

    pub(super) fn call(&self, version: Version, arguments: &str) -> Finished {
        self.start(version, arguments).finish()
    }

    pub(super) fn ask(&self, version: Version, arguments: &str) -> Turn<'_> {
        let token_file = unique(&format!("token-of-{version:?}"));
        let command = format!("sh -c 'echo $FENCEPOST_TOKEN > {token_file}; exec cat'");
        let running = self.start(version, &format!("{arguments} -- {command}"));
        Turn { host: &self.host, token_file, running }
    }

    pub(super) fn hold(&self, version: Version, arguments: &str) -> Turn<'_> {
        let turn = self.ask(version, arguments);
        turn.granted();
        turn
    }

    /// Returns once it is the last of the waiters for `NAME`.
    pub(super) fn queue(&self, version: Version, arguments: &str) -> Turn<'_> {
        let turn = self.ask(version, arguments);
        until(&format!("{version:?} has queued: {arguments}"), || {
            assert!(!turn.is_granted(), "{version:?} did not wait: {arguments}");
            self.pids(version, "waiters").last() == Some(&turn.pid())
        });
        turn
    }

    pub(super) fn status(&self, version: Version) -> Value {
        self.call(version, "status NAME --json").exits(0).json()[0].take()
    }

    /// Of the `holders` or the `waiters` of `NAME`.
    pub(super) fn pids(&self, version: Version, role: &str) -> Vec<u64> {
        let status = self.status(version);
        let entries = status[role].as_array().into_iter().flatten();
        entries.map(|entry| entry["pid"].as_u64().unwrap_or_else(|| panic!("{status}"))).collect()
    }
}

impl Turn<'_> {
    pub(super) fn pid(&self) -> u64 {
        self.running.id().into()
    }

    pub(super) fn is_granted(&self) -> bool {
        self.host.has(&self.token_file)
    }

    /// Waits for the grant, and gives its token.
    #[track_caller]
    pub(super) fn granted(&self) -> u64 {
        let token = || self.host.read(&self.token_file);
        until(&format!("there is a {}", self.token_file), || {
            self.is_granted() && token().ends_with('\n')
        });
        token().trim().parse().unwrap()
    }

    #[track_caller]
    pub(super) fn release(self) {
        self.running.finish().exits(0);
    }
}
