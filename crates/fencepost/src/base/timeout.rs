//! How long a call waits for the store, and how long it pauses before the next attempt.

use std::time::Duration;

use backon::ExponentialBuilder;

use super::error::{Error, Result};

/// How long a call that does not wait for a lock waits for the store.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// How long a connection may take to open. A login is several round trips to a slow server.
pub(crate) const OPENING: Duration = Duration::from_secs(30);

/// Gives up on a call that the store has not answered in time.
pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

pub(crate) fn no_answer(limit: Duration) -> Error {
    Error::unreachable(format_args!("no answer within {limit:?}")).timed_out()
}

/// Pauses that grow to `longest`, without end. Jitter makes each up to twice as long.
pub(crate) fn backoff(longest: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(10))
        .with_max_delay(longest)
        .with_jitter()
        .without_max_times()
}
