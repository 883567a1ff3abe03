//! Waiting for a condition, with a bound that only a real failure reaches.

use std::fmt::Display;
use std::time::Duration;

/// How long a test waits for something that should happen soon.
pub const PATIENCE: Duration = Duration::from_secs(60);

const POLL: Duration = Duration::from_millis(25);

/// Awaits `future`, or panics with `what` after [`PATIENCE`].
pub async fn within<T>(what: &(impl Display + ?Sized), future: impl IntoFuture<Output = T>) -> T {
    match tokio::time::timeout(PATIENCE, future).await {
        Ok(value) => value,
        Err(_) => panic!("waited {PATIENCE:?} in vain: {what}"),
    }
}

/// Asks `probe` again and again until it has a value.
pub async fn until_some<T, F>(what: &(impl Display + ?Sized), mut probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    within(what, async move {
        loop {
            if let Some(value) = probe().await {
                return value;
            }
            tokio::time::sleep(POLL).await;
        }
    })
    .await
}

/// Asks `condition` again and again until it is true.
pub async fn until<F>(what: &(impl Display + ?Sized), mut condition: impl FnMut() -> F)
where
    F: Future<Output = bool>,
{
    until_some(what, move || {
        let answer = condition();
        async move { answer.await.then_some(()) }
    })
    .await;
}
