//! How long a caller waits for its turn.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::error::{Error, ErrorKind, Result};

/// How far a timeout may be overrun to hear from a slow store. Without it, a timeout shorter than
/// a round trip could neither get a free lock nor tell a busy lock from a dead store.
pub(crate) const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    Forever,
    Until(Instant),
    /// `explain`: a `Busy` error should name the holders, which costs a round trip.
    Never {
        explain: bool,
    },
}

impl Wait {
    /// The meaning of a builder's `timeout`, counted from now.
    pub(crate) fn of(timeout: Option<Duration>) -> Self {
        // A timeout that overflows, with or without the grace, is as good as none.
        let representable = |timeout: &Duration| {
            Instant::now().checked_add(timeout.saturating_add(GRACE)).is_some()
        };
        match timeout.filter(representable) {
            None => Self::Forever,
            Some(Duration::ZERO) => Self::Never { explain: true },
            Some(timeout) => Self::Until(Instant::now() + timeout),
        }
    }

    /// Whether the deadline has passed, so that only the grace is left.
    pub(crate) fn is_overdue(self) -> bool {
        matches!(self, Self::Until(deadline) if deadline <= Instant::now())
    }

    /// Holds another call to the store to the same deadline and grace as the acquire.
    pub(crate) async fn bound<T>(self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let Self::Until(deadline) = self else { return call.await };
        timeout_at(deadline + GRACE, call).await.unwrap_or_else(|_| Err(too_late()))
    }
}

pub(crate) fn too_late() -> Error {
    Error::unreachable("no answer before the timeout")
}

/// Turns `Busy` into `None`, for the `try_` forms.
pub(crate) fn unless_busy<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
        outcome => outcome.map(Some),
    }
}
