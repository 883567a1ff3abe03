//! Exclusion, order, wake-ups and tokens between the versions.

use super::site::{Site, Version};

const BUSY: i32 = 75;

pub(super) fn a_mutex_excludes(site: &Site, one: Version, other: Version) {
    let holder = site.hold(one, "run NAME --label nightly");
    site.call(other, "run NAME -n -- true").exits(BUSY).says("nightly");
    let seen = &site.status(other)["holders"][0];
    assert_eq!(seen["token"], holder.granted(), "{seen}");
    assert_eq!(seen["pid"], holder.pid(), "{seen}");
    assert_eq!(seen["foreign"], false, "{seen}");
    holder.release();
    site.call(other, "run NAME -n -- true").exits(0);
}

pub(super) fn readers_share_and_exclude_writers(site: &Site, one: Version, other: Version) {
    let reader = site.hold(one, "run NAME -s");
    site.call(other, "run NAME -s -n -- true").exits(0);
    site.call(other, "run NAME -n -- true").exits(BUSY);
    let writer = site.queue(other, "run NAME");
    // No reader overtakes a writer that waits.
    site.call(one, "run NAME -s -n -- true").exits(BUSY);
    reader.release();
    writer.granted();
    site.call(one, "run NAME -s -n -- true").exits(BUSY);
    writer.release();
}

/// The stores escape or map these.
pub(super) fn names_mean_the_same(site: &Site, one: Version, other: Version) {
    for name in ["/NAME/stock --namespace shop", "'NAME/{a} 100%库存' --namespace shop"] {
        let holder = site.hold(one, &format!("run {name}"));
        site.call(other, &format!("run {name} -n -- true")).exits(BUSY);
        holder.release();
    }
}

/// By the site's long lease, only a wake-up brings the grant in time. The exceptions are MySQL
/// and PgBouncer, where waiters always poll, and `local:`, which has a check of its own.
pub(super) fn waiters_are_woken_in_order(site: &Site, one: Version, other: Version) {
    let mut holder = site.hold(one, "run NAME");
    let waiters = [other, one, other].map(|version| site.queue(version, "run NAME"));
    let pids = waiters.each_ref().map(|waiter| waiter.pid());
    assert_eq!(site.pids(one, "waiters"), pids);
    assert_eq!(site.pids(other, "waiters"), pids);

    let mut waiters = Vec::from(waiters);
    while !waiters.is_empty() {
        assert!(!waiters.iter().any(|waiter| waiter.is_granted()));
        let token = holder.granted();
        holder.release();
        holder = waiters.remove(0);
        assert!(holder.granted() > token);
    }
    holder.release();
}

pub(super) fn a_semaphore_is_shared(site: &Site, one: Version, other: Version) {
    let [first, second] = [one, other].map(|version| site.hold(version, "run NAME --limit 2"));
    site.call(one, "run NAME --limit 2 -n -- true").exits(BUSY);
    let third = site.queue(other, "run NAME --limit 2");
    first.release();
    third.granted();
    second.release();
    site.call(one, "run NAME --limit 2 -n -- true").exits(0);
    third.release();
}

/// The versions take turns at a lock that is free in between.
pub(super) fn tokens_rise(site: &Site, first: Version, mut highest: u64) {
    for version in [first, Version::Old, Version::New, Version::Old] {
        let holder = site.hold(version, "run NAME");
        let token = holder.granted();
        assert!(token > highest, "{version:?} got {token} after {highest}");
        highest = token;
        holder.release();
    }
}
