//! The released command in one queue with what it has never heard of.

use std::thread;
use std::time::Duration;

use fencepost::blocking::Client;
use fencepost::{ErrorKind, Handle};

use super::site::{Site, Version::New, Version::Old};
use crate::host::until;

const BUSY: i32 = 75;

pub(super) fn check(url: &str) {
    let client = Client::builder(url).lease(Duration::from_secs(3600)).connect().unwrap();
    several_permits_count_as_so_many(&Site::new(url), &client);
    two_limits_never_hold_together(&Site::new(url), &client);
    if client.check_detachable().is_ok() {
        a_detached_lock_excludes_until_it_is_resumed_and_released(&Site::new(url), &client);
        a_detached_lock_that_has_ended_is_not_resumed(&Site::new(url), &client);
    } else {
        let site = Site::new(url);
        site.call(New, "acquire NAME --for 10m").exits(2).prints("");
        site.call(Old, "run NAME -n -- true").exits(0);
    }
}

fn several_permits_count_as_so_many(site: &Site, client: &Client) {
    let (permits, run) = (client.semaphore(site.name(), 3), "run NAME --limit 3");
    let ours = permits.acquire_many(2).wait().unwrap();
    let first = site.hold(Old, run);
    let [second, third] = [(); 2].map(|()| site.queue(Old, run));
    ours.release().unwrap();
    second.granted();
    third.granted();

    let ours = thread::spawn(move || permits.acquire_many(2).wait().unwrap());
    until("ours wait", || !site.pids(Old, "waiters").is_empty());
    let later = site.queue(Old, run);
    // One is free now, which is neither enough for us nor for anyone behind us.
    first.release();
    site.call(Old, &format!("{run} -n -- true")).exits(BUSY);
    assert!(!ours.is_finished() && !later.is_granted());

    second.release();
    until("ours are granted", || ours.is_finished());
    let ours = ours.join().unwrap();
    site.call(Old, &format!("{run} -n -- true")).exits(BUSY);
    assert!(!later.is_granted());
    third.release();
    later.granted();
    ours.release().unwrap();
    later.release();
}

/// A released caller that meets another limit may wait or fail, but must not run.
fn two_limits_never_hold_together(site: &Site, client: &Client) {
    let run = "run NAME --limit 2";
    let none_runs = || {
        for limit in [2, 3] {
            let refused = site.call(Old, &format!("run NAME --limit {limit} -n -- echo ran"));
            assert!(matches!(refused.prints("").code, Some(2 | BUSY)));
        }
    };
    let [first, second] = [(); 2].map(|()| site.hold(Old, run));
    let earlier = site.queue(Old, run);
    let raised = client.semaphore(site.name(), 3).changing_limit();
    let ours = thread::spawn(move || raised.acquire_many(3).wait().unwrap());
    until("ours wait", || site.pids(Old, "waiters").len() > 1);

    first.release();
    earlier.granted();
    second.release();
    let later = site.ask(Old, run);
    none_runs();
    assert!(!ours.is_finished());

    earlier.release();
    until("ours are granted", || ours.is_finished());
    let ours = ours.join().unwrap();
    none_runs();
    assert!(!later.is_granted());
    ours.release().unwrap();
}

/// By a process that is gone afterwards, whose tickets a released `local:` client would sweep.
fn detach(site: &Site, time: &str) -> Handle {
    site.call(New, &format!("acquire NAME --for {time}")).exits(0).stdout.trim().parse().unwrap()
}

fn a_detached_lock_excludes_until_it_is_resumed_and_released(site: &Site, client: &Client) {
    let handle = detach(site, "10m");
    let is_busy = || site.call(Old, "run NAME -n -- true").exits(BUSY);
    is_busy();
    let waiter = site.queue(Old, "run NAME");
    let token = site.status(Old)["holders"][0]["token"].as_u64().unwrap();
    client.extend(&handle, Duration::from_secs(1200)).unwrap();
    is_busy();

    // Both moves happen with a released waiter in the queue.
    let handle = client.resume(&handle).unwrap().detach(Duration::from_secs(600)).unwrap();
    is_busy();
    let guard = client.resume(&handle).unwrap();
    assert_eq!(u64::from(guard.token()), token);
    is_busy();
    assert!(!waiter.is_granted());

    guard.release().unwrap();
    assert!(waiter.granted() > token);
    waiter.release();
}

fn a_detached_lock_that_has_ended_is_not_resumed(site: &Site, client: &Client) {
    let handle = detach(site, "1s");
    let successor = site.hold(Old, "run NAME");
    assert_eq!(client.resume(&handle).unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(site.pids(Old, "holders"), [successor.pid()]);
    successor.release();
}
