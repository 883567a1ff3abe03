//! Steps that many of the Redis tests share.

use fencepost::{Client, Error, ErrorKind};
use testkit::deployment::Deployment;
use testkit::redis::{Layout, Options, Server, major_version};
use testkit::wait;

pub(super) use crate::steps::*;

/// An owner as Redisson writes it.
pub(super) const JAVA_THREAD: &str = "0b7e51c2-4d1a-4f6e-9a3b-7c5d2e8f1a40:1";

/// The least that a user needs for the lock `job` in either layout. It lacks `INFO` and `WAIT`.
pub(super) const LEAST_RIGHTS: &str = "~job ~fencepost:* ~redisson_* ~{job}:* +eval +evalsha +time \
    +get +mget +set +del +exists +type +pttl +pexpire +pexpireat +hget +hmget +hset +hdel +hexists \
    +hgetall +hlen +zadd +zrem +zrange +zrangebyscore +zrank +zscore";

/// A fresh server, and its URL in this layout.
pub(super) async fn launch(layout: Layout, options: Options) -> (Server, String) {
    let server = Server::launch(options).await;
    let url = layout.url(&server.url());
    (server, url)
}

/// How often a command has run since the server's statistics were reset, in scripts too.
pub(super) async fn calls(server: &Server, command: &str) -> usize {
    // calls=7,usec=...
    let line = server.info(&format!("cmdstat_{command}")).await;
    line.map_or(0, |line| line.split(['=', ',']).nth(1).unwrap().parse().unwrap())
}

/// When a key expires, in epoch milliseconds, or a negative number as from `PTTL`.
pub(super) async fn expiry(server: &Server, key: &str) -> i64 {
    if major_version() >= 7 {
        return server.call(&["PEXPIRETIME", key]).await;
    }
    // Redis 6 gives only the time left, which is exact between two equal readings of its clock.
    let script = "local function now() local t = redis.call('TIME') \
                  return t[1] * 1000 + math.floor(t[2] / 1000) end \
                  local at, left repeat at, left = now(), redis.call('PTTL', KEYS[1]) \
                  until at == now() return left < 0 and left or at + left";
    server.call(&["EVAL", script, "1", key]).await
}

/// The outage with these words that an attempt at the mutex ends in. It must never be granted.
pub(super) async fn outage(client: &Client, name: &str, words: &str) -> Error {
    wait::until_some(&format!("an outage with {words:?}"), || async {
        let error = client.mutex(name).try_lock().await.expect_err("there is no outage");
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        error.to_string().contains(words).then_some(error)
    })
    .await
}

/// Waits until the mutex can be taken.
pub(super) async fn until_granting(client: &Client, name: &str) {
    lock(client, name).await.release().await.unwrap();
}

/// Waits until each of several grants in a row is followed by a `WAIT`.
pub(super) async fn until_grants_wait(client: &Client, primary: &Server) {
    wait::until("grants wait for the replica", || async {
        let before = calls(primary, "wait").await;
        for _ in 0..5 {
            until_granting(client, "{job}probe").await;
        }
        calls(primary, "wait").await >= before + 5
    })
    .await;
}
