//! Metrics. None is labelled by lock name, since names are unbounded.

#![cfg_attr(not(feature = "metrics"), allow(unused_variables))]

#[cfg(all(test, feature = "metrics"))]
mod tests;

use std::time::Duration;

#[cfg(feature = "metrics")]
use metrics::{counter, gauge, histogram};

use super::ticket::Kind;

type Label = &'static str;

#[cfg(feature = "metrics")]
fn label(kind: Kind) -> Label {
    match kind {
        Kind::Mutex => "mutex",
        Kind::Write => "write",
        Kind::Read => "read",
        Kind::Permit(_) => "semaphore",
    }
}

pub(crate) fn waiters(store: Label, kind: Kind, change: f64) {
    #[cfg(feature = "metrics")]
    gauge!("fencepost_waiters", "store" => store, "kind" => label(kind)).increment(change);
}

pub(crate) fn waited(store: Label, kind: Kind, outcome: Label, time: Duration) {
    #[cfg(feature = "metrics")]
    histogram!(
        "fencepost_wait_seconds", "store" => store, "kind" => label(kind), "outcome" => outcome
    )
    .record(time);
}

pub(crate) fn held(store: Label, kind: Kind, time: Duration) {
    #[cfg(feature = "metrics")]
    histogram!("fencepost_hold_seconds", "store" => store, "kind" => label(kind)).record(time);
}

pub(crate) fn lost(store: Label, kind: Kind, reason: Label) {
    #[cfg(feature = "metrics")]
    counter!("fencepost_losses_total", "store" => store, "kind" => label(kind), "reason" => reason)
        .increment(1);
}

pub(crate) fn renewal_failed(store: Label) {
    #[cfg(feature = "metrics")]
    counter!("fencepost_failed_renewals_total", "store" => store).increment(1);
}

pub(crate) fn run_once(store: Label, outcome: Label) {
    #[cfg(feature = "metrics")]
    counter!("fencepost_run_once_total", "store" => store, "outcome" => outcome).increment(1);
}

pub(crate) fn fence_refused(reason: Label) {
    #[cfg(feature = "metrics")]
    counter!("fencepost_fence_refusals_total", "reason" => reason).increment(1);
}
