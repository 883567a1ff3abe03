//! How the program ends. The codes follow sysexits(3) and the shell.

use std::time::Duration;
use std::{fmt, io};

use fencepost::ErrorKind;
use rustix::process::Signal;

use crate::signals::{self, Target};
use crate::stderr::say;
use crate::{shortage, stderr, systemd};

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
    /// Death by a signal, for a parent that tells it from the status 128 + signal: a shell after
    /// Ctrl-C, and systemd.
    Signal(Signal, Target),
}

/// A reason of our own to end, as opposed to the command's.
#[derive(Debug)]
pub(crate) struct Failure {
    exit: Exit,
    /// Empty if there is nothing to say.
    message: String,
}

impl Exit {
    pub(crate) const SUCCESS: Self = Self::Code(0);

    pub(crate) fn of_status(status: Option<i32>) -> Self {
        Self::Code(status.and_then(|status| u8::try_from(status).ok()).unwrap_or(OTHER))
    }

    pub(crate) fn of_signal(signal: i32) -> Self {
        if systemd::is_clean(signal)
            && systemd::is_main_process()
            && let Some(signal) = Signal::from_named_raw(signal)
        {
            return Self::Signal(signal, Target::OnlyUs);
        }
        Self::of_status(signal.checked_add(128))
    }

    pub(crate) fn end(self) -> ! {
        stderr::drain_within(FLUSH_TIMEOUT);
        let (signal, target) = match self {
            Self::Code(code) => std::process::exit(code.into()),
            Self::Signal(signal, target) => (signal, target),
        };
        signals::raise_default(signal, target);
        // PID 1 does not die of its own signals.
        std::process::exit(128 + signal.as_raw())
    }
}

impl Failure {
    pub(crate) fn new(code: u8, message: impl Into<String>) -> Self {
        Self { exit: Exit::Code(code), message: message.into() }
    }

    pub(crate) fn silent(exit: Exit) -> Self {
        Self { exit, message: String::new() }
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
        Self { message: format!("{consequence}: {self}"), ..self }
    }

    /// The same failure, with more words at the end of its message.
    pub(crate) fn adding(self, words: &str) -> Self {
        Self { message: format!("{self}{words}"), ..self }
    }

    pub(crate) fn has_code(&self, code: u8) -> bool {
        self.exit == Exit::Code(code)
    }

    pub(crate) fn report(self) -> Exit {
        if !self.message.is_empty() {
            say!("{self}");
        }
        self.exit
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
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
        if [UNREACHABLE, REFUSED, OTHER].contains(&code)
            && let Some(shortage) = shortage::find()
        {
            return Self::new(OTHER, format!("{shortage}; {error}"));
        }
        Self::new(code, error.to_string())
    }
}
