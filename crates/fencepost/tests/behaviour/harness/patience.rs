//! Steps that only set a case's scene.

use fencepost::ErrorKind;
use testkit::wait::PATIENCE;
use tokio::time::{Duration, Instant, sleep};

/// Repeats a step for as long as the store is too slow for it, as a busy machine can make it.
pub(crate) async fn patiently<T, F>(mut step: impl FnMut() -> F) -> T
where
    F: IntoFuture<Output = fencepost::Result<T>>,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        match step().await {
            Err(error) if error.kind() == ErrorKind::Unreachable && Instant::now() < deadline => {}
            outcome => return outcome.unwrap(),
        }
        sleep(Duration::from_millis(250)).await;
    }
}
