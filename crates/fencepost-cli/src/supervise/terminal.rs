//! The controlling terminal, which serves one process group at a time: ours or the command's.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process_group};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use crate::signals::with_ttou_blocked;

#[derive(Clone)]
pub(super) struct Terminal {
    device: Arc<File>,
    /// As they were before the command first had it. `None` if it never has.
    modes: Option<Termios>,
}

impl Terminal {
    /// `None` under cron or a service manager.
    pub(super) fn open() -> Option<Self> {
        let device = Arc::new(File::open("/dev/tty").ok()?);
        Some(Self { device, modes: None })
    }

    pub(super) fn is_ours(&self) -> bool {
        our_group().is_some_and(|ours| self.serves(ours))
    }

    pub(super) fn serves(&self, group: Pid) -> bool {
        tcgetpgrp(&self.device) == Ok(group)
    }

    pub(super) fn remember_modes(&mut self) {
        self.modes = self.modes.take().or_else(|| tcgetattr(&self.device).ok());
    }

    /// Undoes a raw mode that the command had no chance to undo.
    pub(super) fn restore_modes(&self) {
        if let Some(modes) = self.modes.as_ref().filter(|_| self.is_ours()) {
            let _ = with_ttou_blocked(|| tcsetattr(&self.device, OptionalActions::Now, modes));
        }
    }

    /// Safe after a fork.
    pub(super) fn give_to(&self, group: Pid) {
        // It fails if the group has ended or the terminal has hung up, and then nobody needs it.
        let _ = with_ttou_blocked(|| tcsetpgrp(&self.device, group));
    }

    /// Takes it back from `group`, or from one that it was handed on to and that has ended.
    /// Answers whether it did.
    pub(super) fn take_from(&self, group: Option<Pid>) -> bool {
        let lent = tcgetpgrp(&self.device).is_ok_and(|served| {
            Some(served) == group
                || (self.modes.is_some() && test_kill_process_group(served) == Err(Errno::SRCH))
        });
        if lent && let Some(ours) = our_group() {
            self.give_to(ours);
        }
        lent
    }
}

/// `None` if its leader is outside our PID namespace, a case that rustix does not allow for.
#[allow(unsafe_code)]
pub(super) fn our_group() -> Option<Pid> {
    // SAFETY: it takes no argument and cannot fail.
    Pid::from_raw(unsafe { libc::getpgrp() })
}

/// As [`our_group`].
#[allow(unsafe_code)]
pub(super) fn our_session() -> Option<Pid> {
    // SAFETY: it takes no pointer, and cannot fail for this process.
    Pid::from_raw(unsafe { libc::getsid(0) })
}

/// Whether there is a terminal, and someone else leads its session.
pub(super) fn under_a_shell() -> bool {
    Terminal::open().is_some() && our_session() != Some(getpid())
}

/// Whether the terminal is our input and output, so that no other part of a pipeline can want it.
pub(super) fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}
