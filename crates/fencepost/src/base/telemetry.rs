//! Metrics. None is labelled by lock name, since names are unbounded.

#[cfg(feature = "metrics")]
pub(crate) use recorded::*;
#[cfg(not(feature = "metrics"))]
pub(crate) use unrecorded::*;

#[cfg(feature = "metrics")]
mod recorded {
    use std::time::Duration;

    use metrics::{counter, histogram};

    pub(crate) fn waited(store: &'static str, outcome: &'static str, time: Duration) {
        histogram!("fencepost_wait_seconds", "store" => store, "outcome" => outcome).record(time);
    }

    pub(crate) fn held(store: &'static str, time: Duration) {
        histogram!("fencepost_hold_seconds", "store" => store).record(time);
    }

    pub(crate) fn lost(store: &'static str, reason: &'static str) {
        counter!("fencepost_losses_total", "store" => store, "reason" => reason).increment(1);
    }

    pub(crate) fn renewal_failed(store: &'static str) {
        counter!("fencepost_failed_renewals_total", "store" => store).increment(1);
    }
}

#[cfg(not(feature = "metrics"))]
mod unrecorded {
    use std::time::Duration;

    pub(crate) fn waited(_store: &'static str, _outcome: &'static str, _time: Duration) {}
    pub(crate) fn held(_store: &'static str, _time: Duration) {}
    pub(crate) fn lost(_store: &'static str, _reason: &'static str) {}
    pub(crate) fn renewal_failed(_store: &'static str) {}
}

#[cfg(all(test, feature = "metrics"))]
mod tests {
    use std::time::Duration;

    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    use crate::{Client, MemoryStore};

    #[tokio::test(start_paused = true)]
    async fn waits_holds_losses_and_failed_renewals_are_recorded_without_names() {
        let recorder = DebuggingRecorder::new();
        let _installed = metrics::set_default_local_recorder(&recorder);
        let store = MemoryStore::new();
        let mutex = Client::connect(store.url()).await.unwrap().mutex("secret");

        let guard = mutex.lock().await.unwrap();
        mutex.lock().timeout(Duration::from_secs(2)).await.unwrap_err();
        store.set_reachable(false);
        guard.lost().await;

        let mut seen = Vec::new();
        for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
            let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
            let figure = match value {
                DebugValue::Histogram(samples) => format!("{samples:.1?}"),
                other => (other != DebugValue::Counter(0)).to_string(),
            };
            seen.push(format!("{} {} {figure}", key.key().name(), labels.join(",")));
        }
        seen.sort();
        let expected = [
            "fencepost_failed_renewals_total memory true",
            "fencepost_hold_seconds memory [13.5]",
            "fencepost_losses_total memory,lapsed true",
            "fencepost_wait_seconds memory,busy [2.0]",
            "fencepost_wait_seconds memory,granted [0.0]",
        ];
        assert_eq!(seen, expected);
    }
}
