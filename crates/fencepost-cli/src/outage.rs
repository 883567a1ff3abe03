//! Why the store is failing. The library waits through an outage, and tells only its log.

use std::fmt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

/// The library logs this at the first of a series of failures.
const WARNING: &str = "a request to the store failed";

static LATEST: LazyLock<watch::Sender<Option<(Instant, String)>>> = LazyLock::new(Default::default);

/// Picks that warning out of the log.
pub(crate) struct Listener;

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut is_it, mut cause) = (false, None);
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => is_it = format!("{value:?}") == WARNING,
            "error" => cause = Some(format!("{value:?}")),
            _ => {}
        });
        if let Some(cause) = cause.filter(|_| is_it) {
            begin(cause);
        }
    }
}

pub(crate) fn begin(cause: String) {
    LATEST.send_replace(Some((Instant::now(), cause)));
}

pub(crate) fn end() {
    LATEST.send_replace(None);
}

/// The cause of an outage that began no longer ago than this.
pub(crate) fn within(time: Duration) -> Option<String> {
    let (since, cause) = LATEST.borrow().clone()?;
    (since.elapsed() <= time).then_some(cause)
}

/// Waits for an outage to begin or end.
pub(crate) async fn changed() {
    // The sender is never dropped.
    let _ = LATEST.subscribe().changed().await;
}
