//! docs/monitoring.md

use std::time::Duration;

use metrics_util::debugging::DebuggingRecorder;

#[tokio::test(start_paused = true)]
async fn the_metrics_keep_their_names_and_labels() -> fencepost::Result<()> {
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install().unwrap();

    let store = fencepost::MemoryStore::new();
    let mutex = fencepost::Client::connect(store.url()).await?.mutex("x");
    mutex.lock().await?.release().await?;
    mutex.lock().expire_after(Duration::from_secs(1)).await?.lost().await;
    let guard = mutex.lock().await?;
    store.revoke("x");
    guard.lost().await;
    let guard = mutex.lock().await?;
    assert!(mutex.try_lock().await?.is_none());
    store.set_reachable(false);
    assert!(mutex.try_lock().await.is_err());
    guard.lost().await;
    tokio::time::sleep(Duration::from_secs(60)).await;

    let series = snapshots.snapshot().into_vec();
    for (name, label) in [
        ("fencepost_wait_seconds", ("outcome", "granted")),
        ("fencepost_wait_seconds", ("outcome", "busy")),
        ("fencepost_wait_seconds", ("outcome", "failed")),
        ("fencepost_hold_seconds", ("store", "memory")),
        ("fencepost_losses_total", ("reason", "lapsed")),
        ("fencepost_losses_total", ("reason", "removed")),
        ("fencepost_losses_total", ("reason", "expired")),
        ("fencepost_failed_renewals_total", ("store", "memory")),
    ] {
        let found = series.iter().map(|(key, ..)| key.key()).any(|key| {
            let has = |wanted| key.labels().any(|it| (it.key(), it.value()) == wanted);
            key.name() == name && has(label) && has(("store", "memory"))
        });
        assert!(found, "no {name} with {label:?}");
    }
    Ok(())
}
