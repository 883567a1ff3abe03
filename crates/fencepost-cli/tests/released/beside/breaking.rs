//! This version's `break`, aimed at a released holder, which knows nothing of a safe break.

use std::thread;

use super::site::{Site, Version};

/// ZooKeeper waits for its `maxSessionTimeout` instead, so set that to as much.
pub(super) const LEASE_MS: u32 = 6000;

/// It outlasts TERM, so it runs for at least a second after its holder has heard of the break.
const WORK: &str = "trap '' TERM; echo $$ > pid; touch ready; exec sleep 120";
const SUCCESSOR: &str =
    r#"grep -qs '^State:.[^ZX]' /proc/$(cat pid)/status && echo beside || echo after"#;

/// With a successor of each version at once, since each takes a lease.
pub(super) fn no_successor_starts_beside_a_broken_holder(url: &str) {
    thread::scope(|scope| {
        scope.spawn(|| check(url, Version::Old));
        scope.spawn(|| check(url, Version::New));
    });
}

fn check(url: &str, successor: Version) {
    let site = Site::new(url).with_lease(format!("{LEASE_MS}ms"));
    site.host.write("work", WORK);
    site.host.write("successor", SUCCESSOR);
    let holder = site.start(Version::Old, "run NAME -- sh work");
    site.host.wait_for("ready");
    let next = site.start(successor, "run NAME -- sh successor");
    site.host.wait_for_waiters(site.name(), 1);

    let token = &site.status(Version::New)["holders"][0]["token"];
    site.call(Version::New, &format!("break NAME --token {token}")).exits(0);
    next.finish().exits(0).prints("after\n");
    holder.wait().exits(76);
}
