//! The example of a shop, under load and under faults.

#[path = "../../examples/shop/app.rs"]
mod app;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use futures_util::future::join_all;
use futures_util::poll;
use testkit::process::{self, Process};
use testkit::proxy::{Direction, Proxy};
use testkit::sql::Database;
use testkit::wait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tower::ServiceExt;

use crate::steps::{LONG, lock};
use crate::transaction::site::{Kind, Site};

/// The item that lasts through the faults, and the one that sells out. Each is its own stock.
const PLENTY: i64 = 1_000_000;
const SCARCE: i64 = 20;
const COPIES_OF_A_CALLBACK: i64 = 4;
const CROWD: usize = 10_000;

fn program() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let program = tests.ancestors().nth(2).unwrap().join("examples/shop");
    assert!(program.exists(), "run `cargo build --all-features --examples` first");
    program
}

/// The status of the answer, if there is one. A body makes it a POST.
async fn ask(shop: SocketAddr, path: &str, body: Option<&str>) -> Option<u16> {
    let (method, body) = body.map_or(("GET", ""), |body| ("POST", body));
    let request = format!(
        "{method} {path} HTTP/1.1\r\nhost: shop\r\nconnection: close\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let (mut stream, mut answer) = (TcpStream::connect(shop).await.ok()?, String::new());
    stream.write_all(request.as_bytes()).await.ok()?;
    stream.read_to_string(&mut answer).await.ok()?;
    answer.split(' ').nth(1)?.parse().ok()
}

/// Sends it again until the answer is final, as the shop asks.
async fn insist(shop: SocketAddr, path: &str, body: &str) -> u16 {
    wait::until_some("the shop answers", || async {
        ask(shop, path, Some(body)).await.filter(|status| ![429, 503].contains(status))
    })
    .await
}

async fn until_ready(shop: SocketAddr) {
    wait::until("the shop is ready", || async { ask(shop, "/ready", None).await == Some(200) })
        .await;
}

async fn stocked() -> Site {
    let site = Site::new(Kind::Postgres).await;
    process::run(Command::new(program()).arg("migrate").env("DATABASE_URL", site.url()));
    let items = format!("INSERT INTO items VALUES ({PLENTY}, {PLENTY}), ({SCARCE}, {SCARCE})");
    site.database().execute(&items).await;
    site
}

async fn sold(database: &Database, item: i64) -> i64 {
    database.number(&format!("SELECT count(*) FROM orders WHERE item = {item}")).await
}

/// Buys `item` and pays, by turns, until it is sold out. Returns how many it was promised.
async fn customer(shop: SocketAddr, item: Arc<AtomicI64>, serial: Arc<AtomicI64>) -> i64 {
    let mut promised = 0;
    loop {
        let (item, number) = (item.load(Ordering::Relaxed), serial.fetch_add(1, Ordering::Relaxed));
        let id = number / COPIES_OF_A_CALLBACK;
        let payment = format!(r#"{{"id": "{id}", "account": {}, "cents": 1}}"#, id % 3);
        assert_eq!(insist(shop, "/recharges", &payment).await, 200);
        match insist(shop, &format!("/items/{item}/buyers/{number}"), "").await {
            200 | 201 => promised += 1,
            410 => return promised,
            other => panic!("a buyer was told {other}"),
        }
    }
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn two_copies_sell_and_credit_exactly_through_a_restart_and_a_freeze() {
    let (site, logs) = (stocked().await, tempfile::tempdir().unwrap());
    let (database, addresses) = (site.database(), [(); 2].map(|()| process::free_address()));
    let proxy = Proxy::start(database.address());
    let start = |address: SocketAddr, log: &str| {
        let mut shop = Command::new(program());
        shop.env("DATABASE_URL", database.through(proxy.address()).url());
        shop.env("LISTEN", address.to_string()).env("LEASE_SECONDS", "4");
        shop.env_remove("FENCEPOST_STORE");
        Process::spawn(shop, &logs.path().join(log))
    };
    let sales_go_on = async || {
        let before = sold(database, PLENTY).await;
        wait::until("sales go on", || async { sold(database, PLENTY).await >= before + 20 }).await;
    };

    proxy.refuse_new();
    let (restarted, frozen) = (start(addresses[0], "first"), start(addresses[1], "second"));
    restarted.wait_for_port(addresses[0]).await;
    assert_eq!(ask(addresses[0], "/ready", None).await, Some(503));
    proxy.heal();
    for address in addresses {
        until_ready(address).await;
    }
    let (item, serial) = (Arc::new(AtomicI64::new(PLENTY)), Arc::new(AtomicI64::new(0)));
    let customers = addresses.repeat(6).into_iter();
    let customers: JoinSet<_> =
        customers.map(|it| customer(it, item.clone(), serial.clone())).collect();
    sales_go_on().await;

    restarted.terminate();
    wait::until("it exits", || async { !restarted.is_running() }).await;
    assert!(restarted.log().ends_with("stopped\n"), "{}", restarted.log());
    let _restarted = start(addresses[0], "third");
    until_ready(addresses[0]).await;

    // It is frozen while it holds the lock, and wakes only after the other has sold.
    let onlooker =
        fencepost::Client::builder(site.url()).namespace("shop").connect().await.unwrap();
    wait::until("it is frozen as the holder", || async {
        frozen.pause();
        let status = onlooker.status(format!("stock/{PLENTY}")).await.unwrap();
        let holds = status.holders.iter().any(|holder| holder.pid == Some(frozen.id()));
        if !holds {
            frozen.resume();
        }
        holds
    })
    .await;
    sales_go_on().await;
    frozen.resume();
    sales_go_on().await;

    item.store(SCARCE, Ordering::Relaxed);
    let promised: i64 = wait::within("it sells out", customers.join_all()).await.iter().sum();
    for item in [PLENTY, SCARCE] {
        let left = database.number(&format!("SELECT stock FROM items WHERE id = {item}")).await;
        assert_eq!(sold(database, item).await + left, item);
    }
    assert_eq!(sold(database, SCARCE).await, SCARCE);
    assert_eq!(sold(database, PLENTY).await + SCARCE, promised);
    let payments = (serial.load(Ordering::Relaxed) - 1) / COPIES_OF_A_CALLBACK + 1;
    assert_eq!(database.number("SELECT sum(cents)::bigint FROM accounts").await, payments);
    let altered = r#"{"id": "0", "account": 0, "cents": 2}"#;
    assert_eq!(insist(addresses[1], "/recharges", altered).await, 409);
}

/// Straight into the router: as many connections would be more files than most machines allow.
fn buy(shop: &Router, item: i64, buyer: usize) -> impl Future<Output = u16> + use<> {
    let request = Request::post(format!("/items/{item}/buyers/{buyer}")).body(Body::empty());
    let answer = shop.clone().oneshot(request.unwrap());
    async { answer.await.unwrap().status().as_u16() }
}

fn rush(shop: &Router, item: i64, buyers: std::ops::Range<usize>) -> JoinSet<u16> {
    buyers.map(|buyer| buy(shop, item, buyer)).collect()
}

/// How many were told each status.
async fn tally(buyers: JoinSet<u16>) -> Vec<(u16, usize)> {
    let mut counts = BTreeMap::new();
    for status in wait::within("all are answered", buyers.join_all()).await {
        *counts.entry(status).or_default() += 1;
    }
    counts.into_iter().collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_crowd_is_turned_away_at_no_cost_to_the_store() {
    let site = stocked().await;
    let proxy = Proxy::start(site.database().address());
    let url = site.database().through(proxy.address()).url();
    let client = |url: &str| fencepost::Client::builder(url).lease(LONG).connect_lazy().unwrap();
    let shop = app::router(client(&url), app::pool(&url, Duration::from_secs(60)).unwrap());
    app::migrate(&app::pool(&site.url(), LONG).unwrap()).await.unwrap();

    let (other_copy, name) = (client(&site.url()), format!("stock/{SCARCE}"));
    let guard = lock(&other_copy, &name).await;
    let waiting = || async { other_copy.status(&name).await.unwrap().waiters.len() };
    let first = rush(&shop, SCARCE, 0..1);
    wait::until("the copy waits", || async { waiting().await == 1 }).await;
    let before = proxy.bytes(Direction::Requests);
    let mut admitted = rush(&shop, SCARCE, 1..app::MAX_WAITERS + CROWD);
    for _ in 0..CROWD {
        let answer = wait::within("one is turned away", admitted.join_next()).await;
        assert_eq!(answer.unwrap().unwrap(), 429);
    }
    // The copy's one ticket is polled now and then. A ticket alone is more than 100 bytes.
    let sent = proxy.bytes(Direction::Requests) - before;
    assert!(sent < 10 * CROWD as u64, "{sent} bytes");
    assert_eq!(waiting().await, 1);
    guard.release().await.unwrap();
    assert_eq!(tally(first).await, [(201, 1)]);
    let stock = SCARCE as usize;
    assert_eq!(tally(admitted).await, [(201, stock - 1), (410, app::MAX_WAITERS - stock)]);

    // All at once, while the queue moves.
    let crowd = rush(&shop, PLENTY, 0..CROWD);
    let probe = shop.clone().oneshot(Request::get("/ready").body(Body::empty()).unwrap());
    assert_eq!(probe.await.unwrap().status(), 200);
    let answers = tally(crowd).await;
    let ([(201, served)] | [(201, served), (429, _)]) = answers[..] else { panic!("{answers:?}") };
    assert_eq!(sold(site.database(), PLENTY).await, served as i64);

    // One buyer, many times in one batch.
    let guard = lock(&other_copy, &format!("stock/{PLENTY}")).await;
    let mut copies = join_all([CROWD; 3].map(|buyer| buy(&shop, PLENTY, buyer)));
    assert!(poll!(&mut copies).is_pending());
    drop(guard);
    assert_eq!(wait::within("all are answered", copies).await, [201, 200, 200]);
}

#[tokio::test]
#[ignore = "needs postgresql: run scripts/test"]
async fn one_command_starts_it_and_leaves_nothing() {
    let (address, logs) = (process::free_address(), tempfile::tempdir().unwrap());
    let mut run = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/shop/run"));
    run.arg(program()).env("LISTEN", address.to_string()).env_remove("FENCEPOST_STORE");
    let run = Process::spawn(run, &logs.path().join("log"));
    run.wait_for_port(address).await;
    let answers =
        [ask(address, "/ready", None).await, ask(address, "/items/1/buyers/7", Some("")).await];
    run.terminate();
    wait::until("it exits", || async { !run.is_running() }).await;
    let log = run.log();
    assert_eq!(answers, [Some(200), Some(201)], "{log}");
    let data = log.split_once("host=").and_then(|(_, rest)| rest.split_once('\'')).expect(&log).0;
    assert!(log.contains("stopped\n") && !Path::new(data).exists(), "{log}");
}
