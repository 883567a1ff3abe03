//! What clients do on a connection, and what the layers further in do to a request.

use axum::http::StatusCode;
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use fencepost_http::SafeToRetry;
use testkit::wait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::server::{Shop, keyed};

const HEAD: &str =
    "POST /charges HTTP/1.1\r\nhost: localhost\r\nuser: ann\r\nidempotency-key: k\r\n";

async fn send_and_read_all(socket: &mut TcpStream, bytes: &str) -> String {
    socket.write_all(bytes.as_bytes()).await.unwrap();
    let mut answer = String::new();
    wait::within("the server hangs up", socket.read_to_string(&mut answer)).await.unwrap();
    answer
}

#[tokio::test]
async fn a_connection_stays_usable_after_a_replay_and_a_refusal() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    let request = |more: &str, body: &str| format!("{HEAD}{more}content-length: 2\r\n\r\n{body}");
    let last = request("connection: close\r\n", "ab");
    let pipeline = [request("", "ab"), request("", "ab"), request("", "xy"), last].concat();
    let answers =
        send_and_read_all(&mut TcpStream::connect(server.0).await.unwrap(), &pipeline).await;
    let statuses: Vec<_> = answers.split("HTTP/1.1 ").skip(1).map(|answer| &answer[..3]).collect();
    assert_eq!(statuses, ["200", "200", "422", "200"], "{answers}");
    assert_eq!(shop.runs(), 1);
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_it() {
    let shop = Shop::new().await;
    let mut socket = TcpStream::connect(shop.serve(shop.echo()).await.0).await.unwrap();
    let more = "expect: 100-continue\r\nconnection: close\r\ncontent-length: 2\r\n\r\n";
    socket.write_all(format!("{HEAD}{more}").as_bytes()).await.unwrap();
    let mut status = [0; 12];
    wait::within("the server asks for the body", socket.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 100");
    assert!(send_and_read_all(&mut socket, "ab").await.ends_with("run 1 of 2 bytes"));
}

#[tokio::test]
async fn a_response_without_content_is_replayed() {
    let shop = Shop::new().await;
    let server = shop.serve(Router::new().fallback(async || StatusCode::NO_CONTENT)).await;
    server.charge().await.assert_fresh("");
    let replay = server.charge().await;
    replay.assert_replayed("");
    assert_eq!((replay.status, replay.header("transfer-encoding")), (204, None));
}

/// The recipe in `docs/manual/http.md`.
#[tokio::test]
async fn a_layer_further_in_can_leave_the_key_of_a_rejected_request_unused() {
    let shop = Shop::new().await;
    let rejections = map_response(async |mut response: Response| {
        if matches!(response.status().as_u16(), 400 | 404 | 405 | 413 | 415 | 422) {
            response.extensions_mut().insert(SafeToRetry);
        }
        response
    });
    let routes = Router::new().route("/charges", post(async |Json(sum): Json<u32>| Json(sum)));
    let server = shop.serve(routes.layer(rejections)).await;
    assert_eq!(server.send(keyed("k"), "7").await.status, 415);
    let mended = || keyed("k").header("content-type", "application/json");
    server.send(mended(), "7").await.assert_fresh("7");
    server.send(mended(), "7").await.assert_replayed("7");
}
