//! docs/redis.md and docs/redisson.md

use std::net::SocketAddr;
use std::time::Duration;

use fencepost::{Client, ErrorKind, Owner};
use testkit::deployment::Deployment;
use testkit::redis::{Cluster, Sentinel, Server};

use crate::released::support::{self, Shell};

const RIGHTS: &str = "ACL SETUSER locks on >secret ~shop:* ~fencepost:* &fencepost:*
  +eval +evalsha +time +get +mget +set +del +exists +type +pttl +pexpire +pexpireat
  +hget +hmget +hset +hdel +hexists +hgetall +hlen
  +zadd +zrem +zrange +zrangebyscore +zrank +zscore
  +publish +subscribe +unsubscribe +ping";

fn list(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",")
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn one_server() {
    let (server, shell) = (support::redis().await, Shell::new());
    let host = server.address();
    shell.locks_on(&format!("redis://{host}?layout=plain&replicas=0"));
    shell.locks_on(&format!(" REDIS://{host} "));
    shell.run(&format!("fencepost status --store 'redis://{host}?nope=1'")).exits(2).says("nope");
    shell.run(&format!("fencepost doctor --store redis://{host}")).exits(0);
    let line = format!(
        "export FENCEPOST_STORE=redis://{host}\nfencepost doctor --json | jq -e '.findings == []'"
    );
    shell.run(&line).exits(0).prints("true\n");

    let _holder = shell.hold(&format!("fencepost run x --store redis://{host}/2"));
    shell.run(&format!("fencepost run x -n --store redis://{host}/2 -- true")).exits(75);
    shell.run(&format!("fencepost run x -n --store redis://{host} -- true")).exits(0);

    server.run(&["CONFIG", "SET", "requirepass", "a/?#@%"]).await;
    shell.locks_on(&format!("redis://:a%2F%3F%23%40%25@{host}"));
    shell.run(&format!("fencepost run x --store redis://:wrong@{host} -- true")).exits(77);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn the_least_rights() {
    let server = support::redis().await;
    server.run(&RIGHTS.split_whitespace().collect::<Vec<_>>()).await;
    let shell = Shell::on(&format!("redis://locks:secret@{}", server.address()));
    let line = "fencepost run stock --namespace shop --lease 4s";
    let holder = shell.hold(line);
    let waiter = shell.start(&format!("{line} -- echo ran"));
    support::until("it waits", || shell.status("shop:stock")["waiters"][0].is_object());
    holder.finish().exits(0);
    waiter.finish().exits(0).prints("ran\n");
    for printed in ["ran\n", ""] {
        shell
            .run("fencepost once k --namespace shop --lease 4s -- echo ran")
            .exits(0)
            .prints(printed);
    }
    shell.run("fencepost run outside --lease 4s -- true").exits(77);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn sentinel_and_cluster() {
    let (plain, shell) = (support::redis_options, Shell::new());
    let (sentinel, cluster) =
        tokio::join!(Sentinel::launch(plain(), 1), Cluster::launch(plain(), 0));
    let sentinels = list(&sentinel.addresses());
    shell.locks_on(&format!("redis+sentinel://{sentinels}/main/2?replicas=auto"));
    for one in sentinel.sentinels() {
        one.run(&["ACL", "SETUSER", "watch", "on", ">s", "+@all"]).await;
    }
    shell.locks_on(&format!(
        "redis+sentinel://{sentinels}/main?sentinel_user=watch&sentinel_password=s"
    ));
    shell.locks_on(&format!("redis+cluster://{}?layout=redisson", list(&cluster.addresses()[..2])));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn tls() {
    let (files, shell) = (support::certificates(), Shell::new());
    let options = || support::redis_options().tls(&files).user("app", "secret", "~* &* +@all");
    let (server, sentinel, cluster) = tokio::join!(
        Server::launch(options().client_certificates()),
        Sentinel::launch(options(), 1),
        Cluster::launch(options(), 0),
    );
    let [ca, cert, key] = [&files.ca, &files.client_cert, &files.client_key].map(|it| it.display());
    let (host, sentinels, nodes) =
        (server.address(), list(&sentinel.addresses()), list(&cluster.addresses()));
    shell.locks_on(&format!("rediss://app:secret@{host}?ca={ca}&cert={cert}&key={key}"));
    shell.locks_on(&format!("rediss+sentinel://app:secret@{sentinels}/main?ca={ca}&replicas=1"));
    shell.locks_on(&format!("rediss+cluster://app:secret@{nodes}?ca={ca}"));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn from_java_to_rust() -> fencepost::Result<()> {
    let server = support::redis().await;
    let client = Client::connect(format!("redis://{}?layout=redisson", server.address())).await?;
    let lock = client.mutex("stock:42"); // redisson.getLock("stock:42")
    let secs = Duration::from_secs;

    let guard = lock.lock().await?;
    assert_eq!(server.call::<String>(&["TYPE", "stock:42"]).await, "hash");
    assert!(lock.try_lock().await?.is_none());
    let busy = lock.lock().timeout(secs(2)).expire_after(secs(8)).await;
    assert_eq!(busy.unwrap_err().kind(), ErrorKind::Busy);
    guard.check()?;
    let first = guard.token();
    guard.release().await?;

    let guard = lock.lock().expire_after(secs(10)).await?;
    assert!(guard.token() > first && guard.remaining() <= secs(10));
    drop(guard);

    let owner = Owner::new();
    let nested = (lock.lock().owner(&owner).await?, lock.lock().owner(&owner).await?);
    assert_eq!(client.force_break("stock:42").await?.len(), 1);
    assert_eq!(nested.0.lost().await.kind(), ErrorKind::Lost);

    let readers = (client.rwlock("rw").read().await?, client.rwlock("rw").read().await?);
    drop(readers);
    client.rwlock("rw").write().await?.release().await
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn set_nx_clients() {
    let server = support::redis().await;
    let shell = Shell::on(&format!("redis://{}", server.address()));
    let take = ["SET", "stock:42", "RANDOM_ID", "NX", "PX", "30000"];
    let holder = shell.hold("fencepost run stock:42");
    assert_eq!(server.call::<Option<String>>(&take).await, None);
    holder.finish().exits(0);

    assert_eq!(server.call::<String>(&take).await, "OK");
    shell.run("fencepost run stock:42 -n -- true").exits(75);
    assert_eq!(shell.status("stock:42")["holders"][0]["foreign"], true);
    assert!(shell.run("fencepost status stock:42").exits(0).stdout.contains("(foreign)"));
    shell.run("fencepost break stock:42 --force").exits(0);
    assert_ne!(
        server.call::<Option<String>>(&["GET", "stock:42"]).await.as_deref(),
        Some("RANDOM_ID")
    );
}
