//! A call from a command that already runs under a lock.

use crate::host::Host;

#[test]
fn a_wait_for_a_holder_above_fails_and_says_so() {
    let host = Host::new();
    for (outer, inner) in [
        ("run x", "run x true"),
        ("run x", "run x -E 0 true"),
        ("run x", "run x -n -E 0 true"),
        ("run x", "run x -s true"),
        ("run x -s", "run x true"),
        ("run x -o", "run y fencepost run x --store local:./store true"),
        ("run x --namespace shop", "run shop:x true"),
        ("run x", "acquire x --for 1m"),
        ("run x --limit 1", "run x --limit 1 true"),
        ("run x --limit 3 --permits 2", "run x --limit 3 --permits 2 true"),
        ("run x --limit 2", "run x --limit 2 fencepost run x --limit 2 true"),
        ("run x --limit 2", "run x --limit 3 --changing-limit true"),
        ("once k", "once k -E 0 -- true"),
    ] {
        host.call(&format!("{outer} -- fencepost {inner}")).exits(75).says("do not nest");
    }
}

#[test]
fn a_reader_fails_behind_a_writer_that_waits_for_the_reader_above() {
    let host = Host::new();
    let outer = host.start("run x -s -c 'touch ready; cat; fencepost run x -s true'");
    host.wait_for("ready");
    let writer = host.start("run x true");
    host.wait_for_waiters("x", 1);
    outer.finish().exits(75).says("do not nest");
    writer.finish().exits(0);
}

#[test]
fn a_wait_for_someone_else_goes_on() {
    let host = Host::new();
    for (rival, outer, inner) in [
        ("run x --limit 2", "run x --limit 2", "run x --limit 2"),
        ("run x --store local:other", "run x", "run x --store local:other"),
        ("run y", "run x", "run y"),
    ] {
        let rival = host.hold(rival);
        host.call(&format!("{outer} fencepost {inner} -w 0.6 -E 0 false")).exits(0).says_nothing();
        rival.finish().exits(0);
    }
}
