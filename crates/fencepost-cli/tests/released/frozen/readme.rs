//! README.md

use std::time::Duration;

use testkit::deployment::Deployment;
use testkit::sql::Server;

use crate::released::support::{self, Shell};

#[rustfmt::skip]
async fn main(redis: &str, shop: &str) -> anyhow::Result<()> {
    let client = fencepost::Client::connect(redis).await?;
    let pool = sqlx::PgPool::connect(shop).await?;

    // One seller at a time, in the order of arrival.
    let stock = client.mutex("stock/42");
    stock.lock().timeout(Duration::from_secs(2)).run(async |held| {
        let mut tx = pool.begin().await?;
        held.fence(&mut tx).await?; // The database refuses a holder that has been overtaken.
        sqlx::query("UPDATE stock SET items = items - 1 WHERE id = 42").execute(&mut *tx).await?;
        anyhow::Ok(tx.commit().await?)
    }).await?;

    // One credit, however often the payment's callback arrives.
    let mut tx = pool.begin().await?;
    fencepost::transaction::once(&mut tx, "recharge", "payment-7").run(async |tx| {
        sqlx::query("UPDATE accounts SET cents = cents + 500 WHERE id = 1").execute(&mut **tx).await?;
        anyhow::Ok(())
    }).await?;
    tx.commit().await?;

    Ok(client.close().await?)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server and postgresql: run scripts/test"]
async fn in_rust() {
    let (redis, postgres) = tokio::join!(support::redis(), support::postgres());
    let shop = postgres.database();
    shop.execute("CREATE TABLE stock AS SELECT 42 AS id, 10 AS items").await;
    shop.execute("CREATE TABLE accounts AS SELECT 1 AS id, 0 AS cents").await;
    for _ in 0..2 {
        main(&redis.url(), &shop.url()).await.unwrap();
    }
    assert_eq!(shop.rows("SELECT items, cents FROM stock, accounts").await, ["8 500"]);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn in_the_shell() {
    let redis = support::redis().await;
    let shell = Shell::on(&format!("redis://{}", redis.address()));
    shell.write("Makefile", "deploy:\n\t@echo deployed\n");
    shell.program("report");

    shell.run("fencepost run deploy -w 5m -- make deploy").exits(0).prints("deployed\n");
    let hosts = [(); 10].map(|()| shell.start(r#"fencepost once "report-2026-01-01" -- ./report"#));
    assert_eq!(hosts.map(|host| host.finish().exits(0).stdout).concat(), "report\n");
    let _holder = shell.hold("fencepost run deploy");
    assert!(shell.run("fencepost status").exits(0).stdout.contains("deploy  held"));
    assert!(shell.run("fencepost doctor").exits(0).stdout.contains("Redis"));
}
