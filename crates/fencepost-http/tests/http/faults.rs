//! Clients that hang up, handlers that stop, and a store that is down.

use std::io;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, Response};
use axum::middleware::{self, Next};
use axum::{Extension, Router};
use fencepost::once::{Attempt, IfInterrupted};
use futures_util::stream;
use testkit::wait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::server::{Server, Shop, keyed, unkeyed};

async fn start_a_request(server: Server, announced_bytes: usize) -> TcpStream {
    let mut socket = TcpStream::connect(server.0).await.unwrap();
    let head = format!(
        "POST /charges HTTP/1.1\r\nhost: localhost\r\nuser: ann\r\nidempotency-key: k\r\n\
         content-length: {announced_bytes}\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

#[tokio::test]
async fn the_handler_finishes_though_the_client_hangs_up() {
    let shop = Shop::new().await;
    // The receiver is dropped with the request's future, which shows that the server gave up.
    let (watches, mut watched) = mpsc::unbounded_channel();
    let watch = middleware::from_fn(move |request: Request, next: Next| {
        let (alive, receiver) = mpsc::channel::<()>(1);
        watches.send(alive).unwrap();
        async move { (next.run(request).await, receiver).0 }
    });
    let layer = shop.layer().wait(wait::PATIENCE);
    let server = Server::start(shop.echo().layer(layer).layer(watch)).await;
    shop.set_gate_open(false);

    let socket = start_a_request(server, 0).await;
    shop.until_runs(1).await;
    drop(socket);
    wait::within("the server drops the request", watched.recv().await.unwrap().closed()).await;

    shop.set_gate_open(true);
    server.charge().await.assert_replayed("run 1 of 0 bytes");
}

#[tokio::test]
async fn a_request_that_is_cut_short_does_not_use_its_key() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    let mut socket = start_a_request(server, 10).await;
    socket.shutdown().await.unwrap();
    let mut answer = String::new();
    wait::within("the server hangs up", socket.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.contains("broken_request"), "{answer}");
    server.charge().await.assert_fresh("run 1 of 0 bytes");
}

#[tokio::test]
async fn while_the_store_is_down_keyed_requests_get_503_and_others_pass() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    shop.store.set_reachable(false);
    let detail = server.charge().await.assert_problem(503, "unavailable");
    assert!(!detail.contains("memory"), "{detail}");
    server.send(unkeyed(), "").await.assert_fresh("run 1 of 0 bytes");

    shop.store.set_reachable(true);
    server.charge().await.assert_fresh("run 2 of 0 bytes");
}

#[tokio::test]
async fn a_handler_that_loses_its_lock_is_stopped_and_a_chosen_retry_is_told() {
    let shop = Shop::new().await;
    let handler = async |State(shop): State<Shop>, Extension(attempt): Extension<Attempt>| {
        format!("run {}, after interruption: {}", shop.work().await, attempt.after_interruption())
    };
    let layer = shop.layer().if_interrupted(IfInterrupted::Retry);
    let app = Router::new().fallback(handler).with_state(shop.clone()).layer(layer);
    let server = Server::start(app).await;
    shop.set_gate_open(false);
    let first = tokio::spawn(server.charge());
    shop.until_runs(1).await;

    assert_eq!(shop.store.revoke(&shop.client.list("").await.unwrap()[0].name), 1);
    first.await.unwrap().assert_problem(503, "interrupted");
    shop.set_gate_open(true);
    server.charge().await.assert_fresh("run 2, after interruption: true");
}

#[tokio::test]
async fn after_a_panic_a_key_is_refused_until_it_is_forgotten() {
    let shop = Shop::new().await;
    let handler = async |State(shop): State<Shop>| {
        assert!(shop.work().await > 1, "the first run is meant to panic");
        "charged"
    };
    let layer = shop.layer().wait(wait::PATIENCE);
    let app = Router::new().fallback(handler).with_state(shop.clone()).layer(layer);
    let server = Server::start(app).await;
    assert!(server.try_send(keyed("k"), "").await.is_none());
    server.charge().await.assert_problem(500, "outcome_unknown");

    let scope = fencepost_http::scope("ann", &Method::POST, "/charges");
    assert!(shop.client.once(scope, "k").forget().await.unwrap());
    server.charge().await.assert_fresh("charged");
}

#[tokio::test]
async fn an_operator_finds_an_interrupted_request_and_gives_it_a_response() {
    let shop = Shop::new().await;
    let layer = shop.layer().wait(wait::PATIENCE);
    let server = Server::start(shop.echo().layer(layer)).await;
    shop.set_gate_open(false);
    let first = tokio::spawn(server.charge());
    shop.until_runs(1).await;
    assert_eq!(shop.store.revoke(&shop.client.list("").await.unwrap()[0].name), 1);
    first.await.unwrap().assert_problem(503, "interrupted");
    shop.set_gate_open(true);
    server.charge().await.assert_problem(500, "outcome_unknown");

    let [run] = &shop.client.interrupted_runs().await.unwrap()[..] else { panic!("not one run") };
    let scope = fencepost_http::scope("ann", &Method::POST, "/charges");
    assert_eq!((run.scope(), run.key()), (Some(&*scope), Some("k")));
    assert!(fencepost_http::settle(run, Response::new("charged")).await.unwrap());
    assert!(!fencepost_http::settle(run, Response::new("again")).await.unwrap());
    server.charge().await.assert_replayed("charged");
    server.send(keyed("k"), "other").await.assert_problem(422, "key_reused");
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn a_response_that_breaks_off_marks_the_key_done() {
    let shop = Shop::new().await;
    let handler =
        async || Body::from_stream(stream::iter([Ok("half"), Err(io::Error::other("broken"))]));
    let server = shop.serve(Router::new().fallback(handler)).await;
    assert!(server.try_send(keyed("k"), "").await.is_none());
    server.charge().await.assert_problem(410, "response_not_kept");
}

/// The shutdown in `docs/manual/http.md`.
#[test]
fn a_shutdown_waits_for_a_handler_whose_client_hung_up() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // Each runtime stands for a process, whose tasks end with it.
    let store = runtime().block_on(async {
        let shop = Shop::new().await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Server(listener.local_addr().unwrap());
        let serving = axum::serve(listener, shop.echo().layer(shop.layer()));
        shop.set_gate_open(false);
        let client = shop.clone();
        let hang_up = async move {
            let _socket = start_a_request(server, 0).await;
            client.until_runs(1).await;
        };
        serving.with_graceful_shutdown(hang_up).await.unwrap();

        let slow = shop.clone();
        tokio::spawn(async move {
            let is_closing = || async { slow.client.mutex("probe").try_lock().await.is_err() };
            wait::until("the client takes no new work", is_closing).await;
            slow.set_gate_open(true);
        });
        shop.client.close().await.unwrap();
        shop.store
    });
    runtime().block_on(async {
        let shop = Shop::on(store).await;
        shop.serve(shop.echo()).await.charge().await.assert_replayed("run 1 of 0 bytes");
    });
}
