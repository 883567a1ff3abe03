//! The layer around a plain tower service, with no server before it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use axum::http::{Request, Response};
use fencepost_http::Body;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use testkit::wait;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::server::{Reply, Shop, keyed, unkeyed};

/// Answers with `status` and the number of its run.
#[derive(Clone)]
struct Counter {
    shop: Shop,
    status: u16,
    /// How often its readiness was taken.
    reserved: Arc<AtomicUsize>,
}

impl Counter {
    fn new(shop: &Shop, status: u16) -> Self {
        Self { shop: shop.clone(), status, reserved: Arc::default() }
    }
}

impl Service<Request<Body>> for Counter {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.reserved.fetch_add(1, Ordering::SeqCst);
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        let Self { shop, status, .. } = self.clone();
        let response = Response::builder().status(status);
        async move { Ok(response.body(format!("run {}", shop.work().await)).unwrap()) }.boxed()
    }
}

fn charge() -> Request<String> {
    keyed("k").body(String::new()).unwrap()
}

async fn reply<S>(service: &S, request: Request<String>) -> Reply
where
    S: Service<Request<String>, Response = Response<Body>, Error: std::fmt::Debug> + Clone,
{
    Reply::of(service.clone().oneshot(request).await.unwrap()).await.unwrap()
}

#[tokio::test]
async fn an_error_of_the_service_is_passed_on_and_counts_as_an_interruption() {
    let shop = Shop::new().await;
    let counter = shop.clone();
    let service = shop.layer().layer(service_fn(move |_| {
        let shop = counter.clone();
        async move { Err::<Response<String>, _>(shop.work().await) }
    }));
    assert_eq!(service.clone().oneshot(charge()).await.unwrap_err(), 1);
    wait::until("the key is free", || async { shop.client.list("").await.unwrap().is_empty() })
        .await;
    reply(&service, charge()).await.assert_problem(500, "outcome_unknown");
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn a_body_shorter_than_its_content_length_is_broken() {
    let shop = Shop::new().await;
    let service = shop.layer().layer(Counter::new(&shop, 200));
    let request = |body: &str| keyed("k").header("content-length", 3).body(body.into()).unwrap();
    reply(&service, request("50")).await.assert_problem(400, "broken_request");
    reply(&service, request("500")).await.assert_fresh("run 1");

    let cut_short =
        Response::builder().header("content-length", 9).body("half".to_owned()).unwrap();
    let handler = move |_| std::future::ready(Ok::<_, Infallible>(cut_short.clone()));
    let service = shop.layer().layer(service_fn(handler));
    let request = || keyed("other").body(String::new()).unwrap();
    reply(&service, request()).await.assert_fresh("half");
    reply(&service, request()).await.assert_problem(410, "response_not_kept");
}

#[tokio::test]
async fn a_waiting_repeat_ends_with_its_caller() {
    let shop = Shop::new().await;
    let service = shop.layer().wait(wait::PATIENCE * 10).layer(Counter::new(&shop, 200));
    shop.set_gate_open(false);
    let _first = tokio::spawn(service.clone().oneshot(charge()));
    shop.until_runs(1).await;
    let waiters = async || shop.client.list("").await.unwrap()[0].waiters.len();
    let repeat = tokio::spawn(service.oneshot(charge()));
    wait::until("the repeat waits", || async { waiters().await == 1 }).await;
    repeat.abort();
    wait::until("the repeat has left", || async { waiters().await == 0 }).await;
}

#[tokio::test]
async fn neither_an_upload_nor_a_replay_takes_the_readiness_of_the_service() {
    let shop = Shop::new().await;
    let counter = Counter::new(&shop, 200);
    let service = shop.layer().layer(counter.clone());
    let stalled = axum::body::Body::from_stream(stream::pending::<Result<String, Infallible>>());
    let mut upload = pin!(service.clone().oneshot(keyed("slow").body(stalled).unwrap()));
    assert!(upload.as_mut().now_or_never().is_none());
    reply(&service, charge()).await.assert_fresh("run 1");
    reply(&service, charge()).await.assert_replayed("run 1");
    reply(&service, unkeyed().body(String::new()).unwrap()).await.assert_fresh("run 2");
    assert_eq!(counter.reserved.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn connect_passes_untouched_and_no_upgrade_is_replayed() {
    let shop = Shop::new().await;
    let service = shop.layer().required(true).layer(Counter::new(&shop, 101));
    for (request, run) in [(unkeyed(), "run 1"), (keyed("k"), "run 2"), (keyed("k"), "run 3")] {
        let request = request.method("CONNECT").body(String::new()).unwrap();
        reply(&service, request).await.assert_fresh(run);
    }
    reply(&service, charge()).await.assert_fresh("run 4");
    reply(&service, charge()).await.assert_problem(410, "response_not_kept");
}
