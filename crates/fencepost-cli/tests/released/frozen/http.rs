//! docs/http.md

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, StatusCode};
use axum::response::Response;
use axum::routing::post;
use axum::{Extension, Router};
use fencepost::once::{Attempt, IfInterrupted};
use fencepost_http::{IdempotencyKey, IdempotencyLayer, SafeToRetry};
use serde_json::Value;
use tower::ServiceExt;

use crate::released::support;

#[derive(Clone)]
struct User {
    id: u32,
}

async fn charge(
    Extension(key): Extension<IdempotencyKey>,
    Extension(attempt): Extension<Attempt>,
    body: String,
) -> (StatusCode, String) {
    assert!(!attempt.after_interruption());
    let status = if body == "bad" { StatusCode::BAD_REQUEST } else { StatusCode::CREATED };
    (status, format!("charged {} under {}", body, key.as_str()))
}

async fn send(app: &Router, key: Option<&str>, body: &str) -> Response {
    let request = Request::post("/charges");
    let request = key.into_iter().fold(request, |it, key| it.header("Idempotency-Key", key));
    app.clone().oneshot(request.body(Body::from(body.to_owned())).unwrap()).await.unwrap()
}

async fn text(response: Response) -> String {
    String::from_utf8(to_bytes(response.into_body(), 9999).await.unwrap().into()).unwrap()
}

async fn assert_problem(response: Response, status: u16, code: &str) {
    assert_eq!(response.status(), status);
    assert_eq!(response.headers()["content-type"], "application/problem+json");
    if matches!(status, 409 | 503) {
        assert_eq!(response.headers()["retry-after"], "1");
    }
    assert_eq!(serde_json::from_str::<Value>(&text(response).await).unwrap()["code"], code);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_repeat_gets_the_first_response() -> fencepost::Result<()> {
    let (redis, authentication) = (support::redis().await, Extension(User { id: 7 }));

    let client = fencepost::Client::connect(format!("redis://{}", redis.address())).await?;
    let idempotency = IdempotencyLayer::new(client, |request| {
        request.extensions.get::<User>().map(|user| user.id.to_string())
    });
    let app =
        Router::new().route("/charges", post(charge)).layer(idempotency).layer(authentication);

    assert!(!send(&app, Some("a1"), "5").await.headers().contains_key("Idempotent-Replayed"));
    let repeat = send(&app, Some("\"a1\""), "5").await;
    assert_eq!(repeat.status(), 201);
    assert_eq!(repeat.headers()["Idempotent-Replayed"], "true");
    assert_eq!(text(repeat).await, "charged 5 under a1");
    Ok(())
}

#[tokio::test]
async fn a_client_can_mend_a_request() -> fencepost::Result<()> {
    let client = fencepost::Client::connect("memory:").await?;
    let idempotency = IdempotencyLayer::new(client, |_| Some("ana"));
    let routes = Router::new().route("/charges", post(charge));

    let rejections = axum::middleware::map_response(async |mut response: Response| {
        if response.status().is_client_error() {
            response.extensions_mut().insert(SafeToRetry);
        }
        response
    });
    let app = routes.layer(rejections).layer(idempotency);

    assert_eq!(send(&app, Some("a1"), "bad").await.status(), 400);
    assert_eq!(send(&app, Some("a1"), "5").await.status(), 201);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn settings_and_answers() -> fencepost::Result<()> {
    let store = fencepost::MemoryStore::new();
    let client = fencepost::Client::connect(store.url()).await?;
    let routes = || Router::new().route("/charges", post(charge));
    let app = routes().layer(
        IdempotencyLayer::new(client.clone(), |_| Some("ana"))
            .required(true)
            .keep(Duration::from_secs(3600))
            .wait(Duration::from_secs(1))
            .max_request_bytes(4)
            .if_interrupted(IfInterrupted::Refuse),
    );
    let once = |key| client.once(fencepost_http::scope("ana", &Method::POST, "/charges"), key);

    assert_problem(send(&app, Some(""), "5").await, 400, "invalid_key").await;
    assert_problem(send(&app, None, "5").await, 400, "missing_key").await;
    let nobody = routes().layer(IdempotencyLayer::new(client.clone(), |_| None::<String>));
    assert_problem(send(&nobody, Some("a1"), "5").await, 403, "unknown_caller").await;
    assert_problem(send(&app, Some("a1"), "12345").await, 413, "request_too_large").await;

    assert_eq!(send(&app, Some("a1"), "5").await.status(), 201);
    assert_problem(send(&app, Some("a1"), "6").await, 422, "key_reused").await;
    assert!(once("a1").forget().await?);
    assert_eq!(send(&app, Some("a1"), "6").await.status(), 201);

    let running = once("a2").begin::<()>().await?;
    assert_problem(send(&app, Some("a2"), "5").await, 409, "in_progress").await;
    drop(running);
    assert_problem(send(&app, Some("a2"), "5").await, 500, "outcome_unknown").await;

    store.set_reachable(false);
    assert_problem(send(&app, Some("a3"), "5").await, 503, "unavailable").await;
    Ok(())
}
