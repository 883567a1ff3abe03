//! The clock that decides how long a guard is valid.

use std::ops::Add;
use std::time::Duration;

use tokio::runtime::Handle;

/// A reading of one [`Clock`], in nanoseconds. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// The time from `earlier` to this moment, or zero.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// Up to `slack` earlier, on a grid. Timers that are set near each other then fire together,
    /// and their requests share a batch.
    pub(crate) fn aligned(self, slack: Duration) -> Self {
        let grid = 1 << nanos(slack).max(1).ilog2();
        Self(self.0 - self.0 % grid)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    /// Never steps, and counts the time that the machine spends suspended.
    System,
    /// A runtime's clock, which tests can pause.
    Runtime { runtime: Handle, origin: tokio::time::Instant },
}

impl Clock {
    pub(crate) fn of_runtime(runtime: Handle) -> Self {
        let origin = runtime_now(&runtime);
        Self::Runtime { runtime, origin }
    }

    pub(crate) fn now(&self) -> Moment {
        Moment::ZERO
            + match self {
                Self::System => system_uptime(),
                Self::Runtime { runtime, origin } => runtime_now(runtime) - *origin,
            }
    }
}

fn runtime_now(runtime: &Handle) -> tokio::time::Instant {
    // Entering a runtime panics while a thread's locals are being destroyed, and guards are
    // dropped there too.
    let exiting = Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed());
    let _context = (!exiting).then(|| runtime.enter());
    tokio::time::Instant::now()
}

#[cfg(unix)]
fn system_uptime() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let reading = clock_gettime(ClockId::Boottime);
    // Unlike `Instant`'s clock there, this one counts sleep on macOS.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let reading = clock_gettime(ClockId::Monotonic);
    Duration::try_from(reading).unwrap_or_default()
}

#[cfg(not(unix))]
fn system_uptime() -> Duration {
    static ORIGIN: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    ORIGIN.elapsed()
}
