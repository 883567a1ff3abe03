//! Which requests count as the same.

use axum::Extension;
use axum::Router;
use axum::http::Request;
use axum::routing::{post, post_service};
use fencepost_http::IdempotencyKey;

use crate::server::{Server, Shop, keyed, unkeyed};

#[tokio::test]
async fn a_quoted_key_and_a_bare_one_are_the_same() {
    let shop = Shop::new().await;
    let show = async |Extension(key): Extension<IdempotencyKey>| key.to_string();
    let server = shop.serve(Router::new().route("/charges", post(show))).await;
    let longest = "x".repeat(255);
    for (quoted, bare) in [
        (r#""8e03978e-40d5""#, "8e03978e-40d5"),
        (r#""a \"b\" \\ c""#, r#"a "b" \ c"#),
        (r#"  "padded";later=1 "#, " padded "),
        (&format!("\"{longest}\""), &longest),
    ] {
        server.send(keyed(quoted), "").await.assert_fresh(bare.trim());
        server.send(keyed(bare), "").await.assert_replayed(bare.trim());
    }
}

#[tokio::test]
async fn a_malformed_key_gets_400_with_the_cause() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    for (request, cause) in [
        (keyed(""), "empty"),
        (keyed(r#""""#), "empty"),
        (keyed("x".repeat(256)), "255"),
        (keyed(r#""open"#), "quoted"),
        (keyed(r#""a", "b""#), "quoted"),
        (keyed("k, k"), "comma"),
        (keyed("k,k"), "comma"),
        (keyed("clé"), "ASCII"),
        (keyed("a\tb"), "ASCII"),
        (keyed("a").header("idempotency-key", "a"), "more than once"),
    ] {
        let detail = server.send(request, "").await.assert_problem(400, "invalid_key");
        assert!(detail.contains(cause), "{detail}");
    }
    assert_eq!(shop.runs(), 0);
}

#[tokio::test]
async fn two_requests_without_a_key_both_run() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    server.send(unkeyed(), "").await.assert_fresh("run 1 of 0 bytes");
    server.send(unkeyed(), "").await.assert_fresh("run 2 of 0 bytes");
}

#[tokio::test]
async fn where_a_key_is_required_post_and_patch_without_one_get_400() {
    let shop = Shop::new().await;
    let server = Server::start(shop.echo().layer(shop.layer().required(true))).await;
    for method in ["POST", "POST", "PATCH"] {
        server.send(unkeyed().method(method), "").await.assert_problem(400, "missing_key");
    }
    assert_eq!(shop.runs(), 0);
    for method in ["GET", "PUT", "DELETE", "PROPPATCH"] {
        assert_eq!(server.send(unkeyed().method(method), "").await.status, 200);
    }
}

#[tokio::test]
async fn a_get_is_never_replayed() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    server.send(keyed("k").method("GET"), "").await.assert_fresh("run 1 of 0 bytes");
    server.send(keyed("k").method("GET"), "").await.assert_fresh("run 2 of 0 bytes");
}

#[tokio::test]
async fn one_key_serves_each_caller_and_operation_separately() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    let requests = || {
        let by_bob = Request::post("/charges").header("user", "bob").header("idempotency-key", "k");
        (1..).zip([keyed("k"), by_bob, keyed("k").uri("/refunds"), keyed("k").method("DELETE")])
    };
    for (run, request) in requests() {
        server.send(request, "").await.assert_fresh(&format!("run {run} of 0 bytes"));
    }
    for (run, request) in requests() {
        server.send(request, "").await.assert_replayed(&format!("run {run} of 0 bytes"));
    }
}

#[tokio::test]
async fn the_prefix_of_a_nested_router_is_part_of_the_operation() {
    let shop = Shop::new().await;
    let account = Router::new().route("/credit", post_service(shop.echo())).layer(shop.layer());
    let server = Server::start(Router::new().nest("/accounts/{id}", account)).await;
    server.send(keyed("k").uri("/accounts/1/credit"), "").await.assert_fresh("run 1 of 0 bytes");
    server.send(keyed("k").uri("/accounts/2/credit"), "").await.assert_fresh("run 2 of 0 bytes");
}

#[tokio::test]
async fn a_second_layer_does_not_block_the_first() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo().layer(shop.layer())).await;
    server.charge().await.assert_fresh("run 1 of 0 bytes");
    server.charge().await.assert_replayed("run 1 of 0 bytes");
}

#[tokio::test]
async fn a_key_from_an_unknown_caller_gets_403() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    let anonymous = Request::post("/charges").header("idempotency-key", "k");
    server.send(anonymous, "").await.assert_problem(403, "unknown_caller");
    assert_eq!(shop.runs(), 0);
}

#[tokio::test]
async fn another_body_or_query_gets_422_and_leaves_the_record() {
    let shop = Shop::new().await;
    let server = shop.serve(shop.echo()).await;
    server.send(keyed("k"), "500").await.assert_fresh("run 1 of 3 bytes");
    server.send(keyed("k"), "900").await.assert_problem(422, "key_reused");
    server.send(keyed("k").uri("/charges?5"), "00").await.assert_problem(422, "key_reused");
    server.send(keyed("k").uri("/charges?x"), "500").await.assert_problem(422, "key_reused");
    server.send(keyed("k"), "500").await.assert_replayed("run 1 of 3 bytes");
}
