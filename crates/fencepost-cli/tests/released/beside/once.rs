//! Each version reads the run-once records of the other.

use super::site::{Site, Version};

pub(super) fn a_success_is_replayed(site: &Site, one: Version, other: Version) {
    let runner = site.hold(one, "once NAME");
    site.call(other, "once NAME -n -- echo ran").exits(75).prints("");
    let duplicate = site.start(other, "once NAME -- echo ran");
    runner.release();
    duplicate.finish().exits(0).prints("");
    site.call(other, "once NAME --forget").exits(0);
    site.call(one, "once NAME -- echo ran").exits(0).prints("ran\n");
}

pub(super) fn a_failure_runs_again(site: &Site, one: Version, other: Version) {
    site.call(one, "once NAME -- false").exits(1);
    site.call(other, "once NAME -- echo ran").exits(0).prints("ran\n").says_nothing();
}

pub(super) fn an_interruption_is_seen(site: &Site, one: Version, other: Version) {
    let killed = site.call(one, "once NAME -- sh -c 'echo began; kill -KILL $$'");
    assert_ne!(killed.prints("began\n").code, Some(0));
    site.call(other, "once NAME -- echo ran").exits(0).prints("ran\n").says("stopped midway");
    site.call(one, "once NAME -- echo ran").exits(0).prints("");
}
