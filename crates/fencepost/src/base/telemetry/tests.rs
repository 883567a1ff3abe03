use std::time::Duration;

use futures_util::FutureExt;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tokio::time::sleep;

use crate::{Client, MemoryStore};

/// Each series that `work` records, with its labels and its figure.
async fn recorded(work: impl AsyncFnOnce(MemoryStore, Client)) -> Vec<String> {
    let recorder = DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let store = MemoryStore::new();
    work(store.clone(), Client::connect(store.url()).await.unwrap()).await;

    let mut seen = Vec::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let figure = match value {
            DebugValue::Histogram(samples) => format!("{samples:.1?}"),
            DebugValue::Counter(count) if labels.len() == 1 => (count > 0).to_string(),
            other => format!("{other:?}"),
        };
        seen.push(format!("{} {} {figure}", key.key().name(), labels.join(",")));
    }
    seen.sort();
    seen
}

#[tokio::test(start_paused = true)]
async fn waits_holds_losses_and_failed_renewals_are_recorded_without_names() {
    let seen = recorded(async |store, client| {
        let guard = client.mutex("secret").lock().await.unwrap();
        client.mutex("secret").lock().timeout(Duration::from_secs(2)).await.unwrap_err();
        assert!(client.rwlock("secret").read().now_or_never().is_none());
        tokio::spawn(client.semaphore("secret", 2).acquire());
        store.set_reachable(false);
        guard.lost().await;
    });
    let expected = [
        "fencepost_failed_renewals_total memory true",
        "fencepost_hold_seconds memory,mutex [13.5]",
        "fencepost_losses_total memory,mutex,lapsed Counter(1)",
        "fencepost_wait_seconds memory,mutex,busy [2.0]",
        "fencepost_wait_seconds memory,mutex,granted [0.0]",
        "fencepost_wait_seconds memory,read,cancelled [0.0]",
        "fencepost_waiters memory,mutex Gauge(0.0)",
        "fencepost_waiters memory,read Gauge(0.0)",
        "fencepost_waiters memory,semaphore Gauge(1.0)",
    ];
    assert_eq!(seen.await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_loss_that_is_found_at_a_release_or_a_drop_is_counted_once() {
    let seen = recorded(async |store, client| {
        for (is_heard, is_dropped) in [(false, false), (false, true), (true, false), (true, true)] {
            let guard = client.mutex("a").lock().await.unwrap();
            assert_eq!(if is_heard { store.revoke("a") } else { store.revoke_unheard("a") }, 1);
            if !is_dropped {
                guard.release().await.unwrap_err();
            }
        }
        sleep(Duration::from_secs(1)).await;
    });
    let seen = seen.await;
    let expected = "fencepost_losses_total memory,mutex,removed Counter(4)".to_owned();
    assert!(seen.contains(&expected), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn a_slow_wait_is_logged_once_with_the_holder() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap());
    let _installed = tracing::subscriber::set_default(subscriber.finish());
    let mutex = Client::connect("memory:").await.unwrap().mutex("stock");
    let _guard = mutex.lock().label("stocktaking").await.unwrap();
    mutex.lock().timeout(Duration::from_secs(600)).await.unwrap_err();
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.lines().count() == 1 && log.contains("stocktaking"), "{log}");
}
