//! The short way through a hot name's queue, and each case that it must leave to the long one.

use fencepost::{Client, Guard};
use testkit::redis::{Layout, Options, Server};
use testkit::wait;

use super::support::*;

const ORDER: &str = "fencepost:order:{job}";
const EXPIRY: &str = "fencepost:expiry:{job}";

/// A holder, and two waiters in the order of their turns.
async fn hot_name() -> (Server, Client, Guard, [Waiter; 2]) {
    let (server, url) = launch(Layout::Plain, Options::new()).await;
    let client = connect(&url, LONG).await;
    let guard = lock(&client, "job").await;
    let waiters =
        [Waiter::for_mutex(&client, "job").await, Waiter::for_mutex(&client, "job").await];
    (server, client, guard, waiters)
}

async fn ids(server: &Server) -> Vec<String> {
    server.call(&["ZRANGE", ORDER, "0", "-1"]).await
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_hand_over_keeps_the_mark_and_gives_it_the_successors_lease() {
    let (server, _client, guard, [next, _last]) = hot_name().await;
    let ends = expiry(&server, "job").await - 600_000;
    server.run(&["ZADD", EXPIRY, &ends.to_string(), &ids(&server).await[1]]).await;
    let deletions = calls(&server, "del").await;
    let _guard = hand_over(guard, next).await;
    assert_eq!(calls(&server, "del").await, deletions);
    // Redis 7.0's clock runs on during a script.
    assert!((ends..ends + 60_000).contains(&expiry(&server, "job").await));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_successor_that_has_expired_is_passed_over() {
    let (server, _client, guard, [_dead, last]) = hot_name().await;
    server.run(&["ZADD", EXPIRY, "1", &ids(&server).await[1]]).await;
    let _guard = hand_over(guard, last).await;
    assert_eq!(ids(&server).await.len(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_token_rises_above_a_counter_that_is_ahead_of_the_clock() {
    const AHEAD: i64 = 8_000_000_000_000_000;
    let (server, _client, guard, [next, last]) = hot_name().await;
    server.run(&["SET", "fencepost:token", &AHEAD.to_string()]).await;
    let guard = hand_over(guard, next).await;
    assert_eq!(i64::from(guard.token()), AHEAD + 1);
    assert_eq!(i64::from(hand_over(guard, last).await.token()), AHEAD + 2);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_foreign_holder_that_took_the_name_is_not_handed_on() {
    let (server, client, guard, [next, _last]) = hot_name().await;
    server.run(&["SET", "job", "theirs", "PX", "3600000"]).await;
    guard.release().await.unwrap_err();
    assert_eq!(client.status("job").await.unwrap().waiters.len(), 2);
    assert_eq!(server.call::<String>(&["GET", "job"]).await, "theirs");
    server.run(&["DEL", "job"]).await;
    let _guard = next.granted().await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_join_tells_a_holder_whose_name_was_taken() {
    let (server, client, guard, _waiters) = hot_name().await;
    server.run(&["SET", "job", "theirs", "PX", "3600000"]).await;
    let _joiner = tokio::spawn(client.mutex("job").lock());
    wait::within("the holder is told", guard.lost()).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_join_starts_afresh_in_a_queue_that_has_lost_a_key() {
    for lost in [ORDER, EXPIRY, "fencepost:tickets:{job}"] {
        let (server, client, _guard, _waiters) = hot_name().await;
        server.run(&["DEL", lost]).await;
        let _joiner = tokio::spawn(client.mutex("job").lock());
        let waiters = || async { client.status("job").await.unwrap().waiters.len() };
        wait::until("only the joiner waits", || async { waiters().await == 1 }).await;
        assert_eq!(ids(&server).await.len(), 1, "{lost}");
    }
}
