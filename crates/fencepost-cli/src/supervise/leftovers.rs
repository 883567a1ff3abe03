//! The processes that outlive the command. The lock is held while they are waited for or ended.

use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::deadline::now;
use super::tree::ProcessTree;
use super::watchdog::{KILL_TIMEOUT, POLL_INTERVAL};
use crate::stderr::say;

/// Between TERM and KILL.
const GRACE: Duration = Duration::from_secs(10);
/// A wait that is over by then is not worth a line.
const QUIET_WAIT: Duration = Duration::from_millis(500);

pub(super) const UNKILLABLE: &str =
    "some of the command's processes could not be killed, and still run";

#[derive(Clone, Copy)]
pub(super) enum Leftovers {
    NoneYet,
    Awaited { since: Duration, is_announced: bool },
    Terminated { kill_at: Duration },
}

/// Who has had TERM already. A second could cut short the clean-up that the first began.
#[derive(Clone, Copy)]
pub(super) enum Told {
    Nobody,
    Group(Pid),
    Everyone,
}

impl Leftovers {
    /// As under flock(1), work in the background keeps the lock. Answers whether it is done.
    pub(super) fn wait(&mut self, tree: &mut ProcessTree, name: &str) -> bool {
        let Some(worker) = tree.worker() else { return true };
        match self {
            Self::Awaited { since, is_announced } => {
                if !*is_announced && now() >= *since + QUIET_WAIT {
                    *is_announced = true;
                    say!(
                        "waiting for {worker}, which the command left running, before {name:?} is \
                         released; see --close"
                    );
                }
            }
            _ => *self = Self::Awaited { since: now(), is_announced: false },
        }
        false
    }

    /// A shell that a signal ends does not wait for its children, so we do, and end them too.
    /// Answers whether that is done.
    pub(super) fn terminate(&mut self, tree: &mut ProcessTree, told: Told) -> bool {
        if !tree.is_alive() {
            return true;
        }
        let Self::Terminated { kill_at } = *self else {
            match told {
                Told::Nobody => tree.signal(Signal::TERM),
                Told::Group(group) => tree.signal_all_but(Some(group), Signal::TERM),
                Told::Everyone => {}
            }
            // A stopped process cannot act on TERM.
            tree.signal(Signal::CONT);
            *self = Self::Terminated { kill_at: now() + GRACE };
            return false;
        };
        if now() >= kill_at {
            tree.signal(Signal::KILL);
        }
        let gives_up = now() >= kill_at + KILL_TIMEOUT;
        if gives_up {
            say!("{UNKILLABLE}");
        }
        gives_up
    }

    /// When to look at them again, if no signal comes first.
    pub(super) fn next_check(self) -> Duration {
        match self {
            Self::NoneYet => Duration::MAX,
            // Nothing tells us when a process makes itself a daemon, which most do early.
            Self::Awaited { since, .. } => (now().saturating_sub(since) / 4).max(POLL_INTERVAL),
            Self::Terminated { .. } => POLL_INTERVAL,
        }
    }
}
