//! The front pages of the crates' rustdoc.

use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use axum::{Router, routing::post};
use fencepost_http::IdempotencyLayer;
use tower::ServiceExt;

#[tokio::test]
async fn of_fencepost() -> fencepost::Result<()> {
    let client = fencepost::Client::connect("memory:").await?;

    // One at a time, in the order of arrival.
    let guard = client.mutex("stock/42").lock().timeout(Duration::from_secs(2)).await?;
    println!("selling under token {}", guard.token());
    guard.release().await?;

    // Once for each key, however often the callback arrives.
    for callback in 0..3 {
        let once = client.once("recharge", "payment-7");
        let outcome = once.run(async |_| Ok::<_, fencepost::Error>(100)).await?;
        assert_eq!(outcome.is_replayed(), callback > 0);
    }

    client.close().await
}

#[tokio::test]
async fn what_to_use() -> fencepost::Result<()> {
    let store = fencepost::MemoryStore::new();
    let client = fencepost::Client::connect(store.url()).await?;

    let permit = client.semaphore("exports", 1).acquire().await?;
    assert!(client.semaphore("exports", 1).try_acquire().await?.is_none());
    permit.release().await?;

    let both = client.lock_all(["a", "b"]).await?;
    assert_eq!(client.status("b").await?.holders[0].token, both.token("b"));
    assert_eq!(client.list("a").await?[0].name, "a");
    both.release().await?;

    let election = client.election("leader");
    let leadership = election.campaign("web-1").await?;
    assert_eq!(election.leader().await?.unwrap().value, "web-1");
    leadership.resign().await?;

    let guard = client.mutex("broken").lock().await?;
    assert!(client.break_lock("broken", guard.token()).await?.is_some());
    assert_eq!(guard.lost().await.kind(), fencepost::ErrorKind::Lost);
    let guard = client.mutex("revoked").lock().await?;
    assert_eq!(store.revoke("revoked"), 1);
    assert_eq!(guard.lost().await.kind(), fencepost::ErrorKind::Lost);
    Ok(())
}

/// stores.md: `memory:` obeys Tokio's paused time, and a test can start an outage.
#[tokio::test(start_paused = true)]
async fn memory_under_paused_time() -> fencepost::Result<()> {
    let store = fencepost::MemoryStore::new();
    let client = fencepost::Client::connect(store.url()).await?;
    let (mutex, hour) = (client.mutex("stock/42"), Duration::from_secs(3600));

    let guard = mutex.lock().await?;
    let busy = mutex.lock().timeout(hour).await.unwrap_err();
    assert_eq!(busy.kind(), fencepost::ErrorKind::Busy);
    guard.check()?;

    store.set_reachable(false);
    assert_eq!(guard.lost().await.kind(), fencepost::ErrorKind::Lost);
    assert_eq!(mutex.try_lock().await.unwrap_err().kind(), fencepost::ErrorKind::Unreachable);
    Ok(())
}

#[test]
fn without_a_runtime() -> fencepost::Result<()> {
    let client = fencepost::blocking::Client::connect("memory:")?;
    let guard = client.mutex("stock/42").lock().wait()?;
    assert_eq!(client.status("stock/42")?.holders[0].token, Some(guard.token()));
    guard.release()?;
    client.close()
}

#[tokio::test]
async fn of_fencepost_http() -> fencepost::Result<()> {
    /// Put into the request by your authentication layer.
    #[derive(Clone)]
    struct User(String);

    let client = fencepost::Client::connect("memory:").await?;
    let idempotency = IdempotencyLayer::new(client, |request| {
        request.extensions.get::<User>().map(|user| user.0.clone())
    });
    let app: Router = Router::new().route("/charges", post(async || "charged")).layer(idempotency);

    for repeat in [false, true] {
        let request = Request::post("/charges").header("Idempotency-Key", "a1");
        let request = request.extension(User("ana".into())).body(Body::empty()).unwrap();
        let response = app.clone().oneshot(request).await.unwrap();
        assert_eq!(response.headers().contains_key("Idempotent-Replayed"), repeat);
        assert_eq!(axum::body::to_bytes(response.into_body(), 99).await.unwrap(), "charged");
    }
    Ok(())
}
