//! What detached locks and permits of two limits leave in the keys, which other clients go by.

use std::time::Duration;

use fencepost::ErrorKind;
use testkit::redis::{Layout, Options, Server};

use super::support::*;

in_both_layouts!(
    the_keys_last_as_long_as_a_detached_lock_and_no_longer,
    permits_move_all_together_or_not_at_all,
    a_limit_that_has_left_the_queue_refuses_nobody,
);

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

async fn time_left(server: &Server) -> [Duration; 2] {
    let left = async |key| Duration::from_millis(server.call(&["PTTL", key]).await);
    [left("job").await, left("fencepost:tickets:{job}").await]
}

async fn the_keys_last_as_long_as_a_detached_lock_and_no_longer(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let is_short = async || time_left(&server).await.iter().all(|left| *left < 2 * LONG);
    let semaphore = client.semaphore("job", 3);
    let _other = semaphore.acquire().await.unwrap();
    let handle = semaphore.acquire_many(2).await.unwrap().detach(DAY).await.unwrap();
    assert!(time_left(&server).await.iter().all(|left| *left > DAY - LONG));

    let resumed = client.resume(&handle).await.unwrap();
    assert!(is_short().await);
    let _handle = resumed.detach(DAY).await.unwrap();
    for holder in &client.status("job").await.unwrap().holders[1..] {
        client.break_lock("job", holder.token.unwrap()).now().await.unwrap();
    }
    assert!(is_short().await);
}

async fn permits_move_all_together_or_not_at_all(layout: Layout) {
    let (_server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let guard = client.semaphore("job", 3).acquire_many(3).await.unwrap();
    let handle = guard.detach(DAY).await.unwrap();
    let last = client.status("job").await.unwrap().holders[2].token.unwrap();
    client.break_lock("job", last).now().await.unwrap().unwrap();

    assert_eq!(client.resume(&handle).await.unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(client.status("job").await.unwrap().holders.len(), 2);
}

async fn a_limit_that_has_left_the_queue_refuses_nobody(layout: Layout) {
    let (_server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let (old, new) = (client.semaphore("job", 2), client.semaphore("job", 5));
    let _holder = old.acquire().await.unwrap();
    assert!(new.clone().changing_limit().try_acquire().await.unwrap().is_none());
    assert_error(&new.try_acquire().await.unwrap_err(), ErrorKind::Invalid, "limit of 2");
    assert!(old.try_acquire().await.unwrap().is_some());
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_reader_is_not_detached_where_java_could_cut_its_time_short() {
    let (_server, url) = launch(Layout::Redisson, Options::new()).await;
    let client = connect(&url, LONG).await;
    let error = client.rwlock("job").read().await.unwrap().detach(DAY).await.unwrap_err();
    assert_error(&error, ErrorKind::Invalid, "Redisson's layout");
    until_granting(&client, "job").await;
}
