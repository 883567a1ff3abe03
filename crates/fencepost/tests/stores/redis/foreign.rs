//! Names that are shared with `SET NX` clients, with the other layout, or with plain data.

use std::time::{Duration, Instant};

use fencepost::{ErrorKind, Mode};
use futures_util::StreamExt;
use futures_util::future::join;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Layout, Options, Server};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    a_set_nx_client_cannot_take_any_kind_of_lock_that_we_hold,
    we_wait_for_a_foreign_holder_and_never_touch_its_key,
    a_foreign_lock_that_expires_is_followed_in_order,
    a_holder_whose_key_was_taken_over_is_told_and_leaves_it_alone,
    a_waiter_is_not_handed_a_key_that_was_taken_over,
    a_set_nx_client_and_ours_lose_no_update,
    the_other_layout_is_excluded_and_then_granted,
    foreign_holders_show_in_status_and_yield_only_to_force,
    other_data_at_a_name_is_kept_and_fails_no_other_name,
    names_of_redissons_own_keys_are_refused,
);

/// The lock that most hand-written clients take.
async fn set_nx(server: &Server, key: &str, id: &str) -> bool {
    server.call::<Option<String>>(&["SET", key, id, "NX", "PX", "600000"]).await.is_some()
}

async fn compare_and_delete(server: &Server, key: &str, id: &str) -> bool {
    let script = "return redis.pcall('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])";
    server.call(&["EVAL", script, "1", key, id]).await
}

/// Commands that hold `job` as other libraries do: with and without an expiry, and as Redisson.
const FOREIGN_LOCKS: [&[&[&str]]; 3] = [
    &[&["SET", "job", "theirs", "PX", "600000"]],
    &[&["SET", "job", "theirs"]],
    &[&["HSET", "job", JAVA_THREAD, "1"], &["PEXPIRE", "job", "600000"]],
];

async fn run_all(server: &Server, commands: &[&[&str]]) {
    for command in commands {
        server.run(command).await;
    }
}

async fn read_as_redisson(server: &Server) {
    server.run(&["HSET", "job", "mode", "read", JAVA_THREAD, "1"]).await;
    server.run(&["PEXPIRE", "job", "600000"]).await;
    server
        .run(&["SET", &format!("{{job}}:{JAVA_THREAD}:rwlock_timeout:1"), "1", "PX", "600000"])
        .await;
}

/// A key's value and the moment at which it expires.
async fn snapshot(server: &Server, key: &str) -> (Vec<u8>, i64) {
    (server.call(&["DUMP", key]).await, expiry(server, key).await)
}

async fn a_set_nx_client_cannot_take_any_kind_of_lock_that_we_hold(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let (rwlock, semaphore) = (client.rwlock("job"), client.semaphore("job", 3));
    for acquire in [client.mutex("job").lock(), rwlock.write(), rwlock.read(), semaphore.acquire()]
    {
        let guard = acquire.await.unwrap();
        let kind: String = server.call(&["TYPE", "job"]).await;
        assert_eq!(kind, if layout == Layout::Plain { "string" } else { "hash" });
        assert!(server.call::<i64>(&["PTTL", "job"]).await > 0);
        assert!(!set_nx(&server, "job", "theirs").await);
        assert!(!compare_and_delete(&server, "job", "theirs").await);

        guard.release().await.unwrap();
        assert!(set_nx(&server, "job", "theirs").await);
        assert!(compare_and_delete(&server, "job", "theirs").await);
    }
}

/// Scenario 18.
async fn we_wait_for_a_foreign_holder_and_never_touch_its_key(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    for foreign_lock in FOREIGN_LOCKS {
        run_all(&server, foreign_lock).await;
        let before = snapshot(&server, "job").await;
        assert!(is_busy(&client, "job").await);
        assert!(client.rwlock("job").try_read().await.unwrap().is_none());
        assert!(client.semaphore("job", 2).try_acquire().await.unwrap().is_none());
        let busy = client.mutex("job").lock().timeout(SHORT / 6).await.unwrap_err();
        assert_eq!(busy.kind(), ErrorKind::Busy, "{busy}");
        // It leaves in the background, and must not be counted with the next waiter.
        let has_left = || async { client.status("job").await.unwrap().waiters.is_empty() };
        wait::until("the ticket that timed out leaves", has_left).await;

        let waiter = Waiter::for_mutex(&client, "job").await;
        assert_eq!(snapshot(&server, "job").await, before);
        assert!(waiter.is_waiting());
        server.run(&["DEL", "job"]).await;
        waiter.granted().await.release().await.unwrap();
    }
}

async fn a_foreign_lock_that_expires_is_followed_in_order(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let (a, b) = (connect(&url, LONG).await, connect(&url, LONG).await);
    assert!(set_nx(&server, "job", "theirs").await);
    let _gives_up = Waiter::for_mutex(&a, "job").await;
    let first = Waiter::for_mutex(&b, "job").await;
    let second = Waiter::for_mutex(&b, "job").await;
    // Whoever is at the head of the queue must take over the watch on the foreign key.
    a.close().await.unwrap();

    server.run(&["PEXPIRE", "job", "100"]).await;
    hand_over(first.granted().await, second).await.release().await.unwrap();
}

async fn a_holder_whose_key_was_taken_over_is_told_and_leaves_it_alone(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, SHORT).await;
    for foreign_lock in FOREIGN_LOCKS {
        let guard = lock(&client, "job").await;
        server.run(&["DEL", "job"]).await;
        run_all(&server, foreign_lock).await;
        let before = snapshot(&server, "job").await;

        assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
        assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
        assert!(is_busy(&client, "job").await);
        assert_eq!(snapshot(&server, "job").await, before);
        server.run(&["DEL", "job"]).await;
    }
}

async fn a_waiter_is_not_handed_a_key_that_was_taken_over(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let guard = lock(&client, "job").await;
    let waiter = Waiter::for_mutex(&client, "job").await;
    server.run(&["DEL", "job"]).await;
    assert!(set_nx(&server, "job", "theirs").await);

    assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
    let status = client.status("job").await.unwrap();
    assert!(matches!(&status.holders[..], [holder] if holder.foreign), "{status:?}");
    assert!(waiter.is_waiting());
    assert!(compare_and_delete(&server, "job", "theirs").await);
    waiter.granted().await.release().await.unwrap();
}

async fn a_set_nx_client_and_ours_lose_no_update(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let raise = || async {
        let count = server.call::<Option<u32>>(&["GET", "count"]).await.unwrap_or(0);
        server.run(&["SET", "count", &(count + 1).to_string()]).await;
    };
    let theirs = async {
        for _ in 0..25 {
            wait::until("SET NX succeeds", || set_nx(&server, "job", "theirs")).await;
            raise().await;
            assert!(compare_and_delete(&server, "job", "theirs").await);
        }
    };
    let ours = async {
        for _ in 0..25 {
            let guard = lock(&client, "job").await;
            raise().await;
            guard.release().await.unwrap();
        }
    };
    join(theirs, ours).await;
    assert_eq!(server.call::<u32>(&["GET", "count"]).await, 50);
}

/// Scenario 18, between two clients of ours.
async fn the_other_layout_is_excluded_and_then_granted(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let other = Layout::ALL.into_iter().find(|other| *other != layout).unwrap();
    let (a, b) = (connect(&url, LONG).await, connect(&other.url(&server.url()), LONG).await);

    let guard = lock(&a, "job").await;
    let before = snapshot(&server, "job").await;
    assert!(is_busy(&b, "job").await);
    assert!(b.rwlock("job").try_read().await.unwrap().is_none());
    assert_eq!(snapshot(&server, "job").await, before);

    let guard = hand_over(guard, Waiter::for_mutex(&b, "job").await).await;
    assert!(is_busy(&a, "job").await);
    assert!(!set_nx(&server, "job", "theirs").await);
    hand_over(guard, Waiter::for_mutex(&a, "job").await).await.release().await.unwrap();
    assert!(!server.call::<bool>(&["EXISTS", "job"]).await);
}

async fn foreign_holders_show_in_status_and_yield_only_to_force(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    for foreign_lock in [FOREIGN_LOCKS[0], FOREIGN_LOCKS[2]] {
        run_all(&server, foreign_lock).await;
        assert!(client.list("").await.unwrap().is_empty(), "only our own locks are listed");
        let waiter = Waiter::for_mutex(&client, "job").await;
        let status = client.status("job").await.unwrap();
        let [holder] = &status.holders[..] else { panic!("{status:?}") };
        assert_eq!((holder.foreign, holder.mode, holder.token), (true, Mode::Exclusive, None));
        let busy = client.mutex("job").lock().timeout(Duration::ZERO).await.unwrap_err();
        assert_error(&busy, ErrorKind::Busy, "a foreign client");

        assert!(client.break_lock("job", "1".parse().unwrap()).await.unwrap().is_none());
        assert!(waiter.is_waiting());
        let broken = client.force_break("job").now().await.unwrap();
        assert!(matches!(&broken[..], [holder] if holder.foreign), "{broken:?}");
        waiter.granted().await.release().await.unwrap();
    }
}

async fn other_data_at_a_name_is_kept_and_fails_no_other_name(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    server.run(&["RPUSH", "{a}orders", "first", "second"]).await;
    let before = snapshot(&server, "{a}orders").await;

    let (list, free) = (client.mutex("{a}orders"), client.mutex("{a}job"));
    let (on_list, on_free) = join(list.try_lock(), free.try_lock()).await;
    assert_error(&on_list.unwrap_err(), ErrorKind::Incompatible, "not a lock");
    on_free.unwrap().unwrap().release().await.unwrap();
    assert!(client.force_break("{a}orders").await.is_err());
    assert_eq!(snapshot(&server, "{a}orders").await, before);

    // Its fields look like Redisson's owners, but Redisson's locks always expire.
    server.run(&["HSET", "cart", "sku:17", "2"]).await;
    assert!(client.force_break("cart").await.is_err());
    let on_hash = client.mutex("cart").lock().await.unwrap_err();
    assert_error(&on_hash, ErrorKind::Incompatible, "not a lock");
    assert_eq!(server.call::<u32>(&["HGET", "cart", "sku:17"]).await, 2);
}

async fn names_of_redissons_own_keys_are_refused(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    for name in [
        "redisson_lock_token:{job}",
        "redisson_lock_queue:{job}",
        "redisson_lock_timeout:{job}",
        "redisson_unlock_latch:{job}:00",
        "{job}:0b7e:1:rwlock_timeout:1",
    ] {
        assert_error(&client.mutex(name).try_lock().await.unwrap_err(), ErrorKind::Invalid, name);
    }
    assert_eq!(server.call::<u32>(&["DBSIZE"]).await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_dead_reader_of_ours_keeps_nobody_from_reading_beside_redisson() {
    let (server, url) = launch(Layout::Redisson, Options::new()).await;
    read_as_redisson(&server).await;
    let link = Proxies::before(&server);
    let doomed = connect(&Layout::Redisson.url(&link.url()), SHORT).await;
    let _never_released = doomed.rwlock("job").read().await.unwrap();
    link.cut();

    let client = connect(&url, LONG).await;
    let holders = || async { client.status("job").await.unwrap().holders };
    wait::until("our reader expires", || async { holders().await.iter().all(|it| it.foreign) })
        .await;
    assert_eq!(holders().await.len(), 1);
    assert!(client.rwlock("job").try_read().await.unwrap().is_some());
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_reader_of_ours_that_was_forced_out_keeps_nobody_from_reading_beside_redisson() {
    let (server, url) = launch(Layout::Redisson, Options::new()).await;
    let client = connect(&url, LONG).await;
    let _forced_out = client.rwlock("job").read().await.unwrap();
    // As forceUnlock does, this leaves our reader's own key behind.
    server.run(&["DEL", "job"]).await;
    read_as_redisson(&server).await;
    assert!(client.rwlock("job").try_read().await.unwrap().is_some());
}

/// By its timer alone, the waiter asks ten times a second.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn each_message_on_redissons_channels_has_the_waiter_look() {
    let (server, url) = launch(Layout::Redisson, Options::new()).await;
    run_all(&server, FOREIGN_LOCKS[2]).await;
    let _waiter = Waiter::for_mutex(&connect(&url, LONG).await, "job").await;
    for channel in ["redisson_lock__channel:{job}", "redisson_rwlock:{job}"] {
        let (started, before) = (Instant::now(), calls(&server, "evalsha").await);
        let by_timer = || started.elapsed().as_millis() as usize / 100;
        wait::within(channel, async {
            while calls(&server, "evalsha").await < before + 30 + by_timer() {
                server.run(&["PUBLISH", channel, "0"]).await;
            }
        })
        .await;
    }
}

/// Redisson drops a 1 that comes between a thread's last attempt and its sleep, and keeps a 0.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_release_wakes_a_java_reader_that_is_about_to_sleep() {
    let (server, url) = launch(Layout::Redisson, Options::new()).await;
    let client = connect(&url, LONG).await;
    let guard = lock(&client, "job").await;
    let java = redis::Client::open(format!("redis://{}", server.address())).unwrap();
    let mut java = java.get_async_pubsub().await.unwrap();
    java.subscribe("redisson_rwlock:{job}").await.unwrap();
    guard.release().await.unwrap();
    let messages = java.on_message().map(|it| it.get_payload::<String>().unwrap()).take(2);
    assert_eq!(wait::within("both messages", messages.collect::<Vec<_>>()).await, ["1", "0"]);
}

/// RFairLock announces its release only to its own first waiter, so ours must keep asking.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn behind_redisson_the_first_waiter_asks_several_times_a_second() {
    let (server, url) = launch(Layout::Redisson, Options::new()).await;
    run_all(&server, FOREIGN_LOCKS[2]).await;
    let _waiter = Waiter::for_mutex(&connect(&url, LONG).await, "job").await;
    let (started, before) = (Instant::now(), calls(&server, "evalsha").await);
    wait::until("it has asked more than once a second", || async {
        calls(&server, "evalsha").await > before + 8 + started.elapsed().as_secs() as usize
    })
    .await;
}
