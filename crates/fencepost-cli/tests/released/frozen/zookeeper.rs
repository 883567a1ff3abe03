//! docs/zookeeper.md and docs/curator.md

use std::time::Duration;

use fencepost::Client;
use testkit::zookeeper::Server;

use crate::released::support::{self, Shell};

async fn beside_curator(server: &Server, url: &str) -> fencepost::Result<()> {
    let sell = async || fencepost::Result::Ok(server.nodes().await);

    let client = Client::connect(url).await?;
    let stock = client.mutex("/shop/stock/42");
    let nodes = stock.lock().timeout(Duration::from_secs(2)).run(async |_| sell().await).await?;
    assert!(nodes.iter().any(|node| node.starts_with("/shop/stock/42/")), "{nodes:?}");
    client.close().await?;

    let lease = Duration::from_secs(60);
    let client = Client::builder(url).lease(lease).namespace("shop").connect().await?;
    assert_eq!(client.lease(), lease);
    let guard = client.rwlock("/rw").write().await?.downgrade().await?;
    client.rwlock("/rw").read().await?.release().await?;
    assert!(server.nodes().await.iter().any(|node| node.starts_with("/shop/rw/")));
    guard.release().await?;
    client.close().await
}

#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn urls_and_paths() {
    let (files, shell) = (support::certificates(), Shell::new());
    let server = support::zookeeper(&files).await;
    let (host, secure) = (server.address(), server.secure_address());
    let hosts = format!("{host},localhost:{}", host.port());
    beside_curator(&server, &format!("zk://{hosts}")).await.unwrap();

    shell.program("sell");
    let line = format!("fencepost run /shop/stock/42 -w 2s --store zk://{hosts} -- ./sell");
    shell.run(&line).exits(0).prints("sell\n");

    // A chroot must exist already, as this one does while the lock is held.
    let _chroot = shell.hold(&format!("fencepost run /app/keep --store zk://{host}"));
    let _holder = shell.hold(&format!("fencepost run /stock --store zk://{host}/app"));
    shell.run(&format!("fencepost run /app/stock -n --store zk://{host} -- true")).exits(75);

    let _closed = shell.hold(&format!("fencepost run /closed --store zk://app:secret@{host}"));
    shell.run(&format!("fencepost run /closed -n --store zk://app:wrong@{host} -- true")).exits(77);
    let _open =
        shell.hold(&format!("fencepost run /open --store 'zk://app:secret@{host}?acl=open'"));
    shell.run(&format!("fencepost run /open -n --store zk://{host} -- true")).exits(75);

    let [ca, cert, key] = [&files.ca, &files.client_cert, &files.client_key].map(|it| it.display());
    shell.locks_on(&format!("zk://{secure}?ca={ca}&cert={cert}&key={key}"));
    shell.locks_on(&format!("zk://{secure}?tls=true&acl=open&ca={ca}&cert={cert}&key={key}"));
}
