//! How the program ends. The codes follow sysexits(3) and the shell.

use std::io;
use std::time::Duration;

use fencepost::ErrorKind;
use rustix::process::Signal;

use crate::signals::{self, Target};
use crate::stderr;
use crate::stderr::say;

/// `break` found no such holder, or `doctor` found that locks do not work.
pub(crate) const NEGATIVE: u8 = 1;
pub(crate) const USAGE: u8 = 2;
/// `once --no-retry` found that an earlier run stopped midway.
pub(crate) const INTERRUPTED: u8 = 65;
pub(crate) const UNREACHABLE: u8 = 69;
pub(crate) const OTHER: u8 = 70;
pub(crate) const BUSY: u8 = 75;
pub(crate) const LOST: u8 = 76;
pub(crate) const REFUSED: u8 = 77;
pub(crate) const NOT_EXECUTABLE: u8 = 126;
pub(crate) const NOT_FOUND: u8 = 127;

/// How long the exit waits for a reader of stderr who has stalled.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Code(u8),
    /// Death by INT, which the shell above shows as 130.
    Interrupt(Target),
    /// Death by TERM, which systemd counts as a clean stop. To it, 143 is a failure.
    Terminated,
}

/// A reason of our own to end, as opposed to the command's.
#[derive(Debug)]
pub(crate) struct Failure {
    code: u8,
    message: String,
}

impl Exit {
    pub(crate) const SUCCESS: Self = Self::Code(0);

    pub(crate) fn of_status(status: Option<i32>) -> Self {
        Self::Code(status.and_then(|status| u8::try_from(status).ok()).unwrap_or(OTHER))
    }

    pub(crate) fn of_signal(signal: i32) -> Self {
        let is_main_process_of_a_unit =
            std::env::var("SYSTEMD_EXEC_PID").is_ok_and(|id| id == std::process::id().to_string());
        if signal == Signal::TERM.as_raw() && is_main_process_of_a_unit {
            return Self::Terminated;
        }
        Self::of_status(signal.checked_add(128))
    }

    pub(crate) fn end(self) -> ! {
        stderr::drain_within(FLUSH_TIMEOUT);
        let (signal, target) = match self {
            Self::Code(code) => std::process::exit(code.into()),
            Self::Interrupt(target) => (Signal::INT, target),
            Self::Terminated => (Signal::TERM, Target::OnlyUs),
        };
        signals::raise_default(signal, target);
        // PID 1 does not die of its own signals.
        std::process::exit(128 + signal.as_raw())
    }
}

impl Failure {
    pub(crate) fn new(code: u8, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(USAGE, message)
    }

    /// For `map_err`: the system would not let us do `what`.
    pub(crate) fn system(what: &str) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::new(OTHER, format!("cannot {what}: {error}"))
    }

    /// The same failure, with what it led to in front of its message.
    pub(crate) fn context(self, consequence: &str) -> Self {
        Self::new(self.code, format!("{consequence}: {}", self.message))
    }

    pub(crate) fn is_loss(&self) -> bool {
        self.code == LOST
    }

    pub(crate) fn report(self) -> Exit {
        say!("{}", self.message);
        Exit::Code(self.code)
    }
}

/// Whether the system is out of processes, memory or descriptors, so that no input is to blame.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

impl From<fencepost::Error> for Failure {
    fn from(error: fencepost::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Busy => BUSY,
            ErrorKind::Lost => LOST,
            ErrorKind::Unreachable => UNREACHABLE,
            ErrorKind::Refused => REFUSED,
            ErrorKind::Invalid => USAGE,
            _ => OTHER,
        };
        Self::new(code, error.to_string())
    }
}
