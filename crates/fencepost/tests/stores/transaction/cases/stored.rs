use std::time::Duration;

use fencepost::transaction::{lock, once, prune};
use fencepost::{Client, ErrorKind, Guard, Outcome};

use super::KIND;
use super::bench::{Bench, credit, kind, recharge};
use crate::transaction::site::Kind;

async fn load_fixture(bench: &Bench) {
    let rows = include_str!("../../../fixtures/transaction-v1.sql");
    bench.execute(&rows.replace("x'", if KIND == Kind::Postgres { r"'\x" } else { "x'" })).await;
}

async fn guard(name: &str) -> Guard {
    let client = Client::builder("memory:").namespace("shop").connect().await.unwrap();
    client.mutex(name).lock().await.unwrap()
}

pub(crate) async fn format_1_still_opens(bench: &Bench) {
    load_fixture(bench).await;
    let mut tx = bench.begin().await;
    lock(&mut tx, "order/7").await.unwrap();
    guard("behind").await.fence(&mut tx).await.unwrap();
    let call = once(&mut tx, "recharge", "payment-1").fingerprint(&100);
    let outcome = call.run(async |tx| credit(tx).await.map(|_| String::new())).await;
    assert_eq!(outcome.unwrap(), Outcome::Replayed("credited".into()));
    tx.commit().await.unwrap();
    assert_eq!(kind(guard("ahead").await.fence(&mut bench.begin().await).await), ErrorKind::Lost);
    assert_eq!(bench.row_locks().await, 1);
    assert_eq!(bench.count("fencepost_fences").await, 2);
}

pub(crate) async fn a_newer_format_is_refused_and_left_alone(bench: &Bench) {
    load_fixture(bench).await;
    bench.execute("UPDATE fencepost_row_locks SET format = 2").await;
    bench.execute("UPDATE fencepost_fences SET format = 2").await;
    bench.execute("UPDATE fencepost_once SET format = 2, expires_ms = 0").await;
    let mut tx = bench.begin().await;
    let fenced = guard("behind").await.fence(&mut tx).await.unwrap_err();
    tx.rollback().await.unwrap();
    let mut tx = bench.begin().await;
    for error in [
        fenced,
        lock(&mut tx, "order/7").await.unwrap_err(),
        recharge(&mut tx, "payment-1").await.unwrap_err().downcast().unwrap(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        assert!(error.to_string().contains("format version 2"), "{error}");
    }
    tx.commit().await.unwrap();
    assert_eq!(prune(&bench.pool, Duration::ZERO).await.unwrap(), 0);
    assert_eq!(bench.count("fencepost_fences WHERE token = 1").await, 1);
}
