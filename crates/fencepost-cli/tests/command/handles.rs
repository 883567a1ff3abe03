//! `acquire`, `extend` and `release`

use serde_json::json;

use crate::host::Host;

fn acquire(host: &Host, arguments: &str) -> String {
    host.call(&format!("acquire {arguments}")).exits(0).says_nothing().stdout.trim().to_owned()
}

#[test]
fn the_lock_outlasts_its_process_and_its_lease_and_is_never_shortened() {
    let host = Host::new();
    let handle = acquire(&host, "x --for 10m --lease 2s --namespace shop");
    host.call(&format!("extend {handle} --for 500ms --namespace shop")).exits(0).prints("");
    host.call("run shop:x -w 2.5 true").exits(75);
    host.call(&format!("release {handle} --namespace other")).exits(2).says("namespace");
    host.call(&format!("release ' {handle}\r'")).exits(0).prints("").says_nothing();
    assert_eq!(host.status(""), json!([]));
}

#[test]
fn a_lock_that_ran_out_or_was_broken_gives_76_and_its_successor_is_left_alone() {
    let host = Host::new();
    let expired = acquire(&host, "x --for 1s");
    let broken = acquire(&host, "x --for 10m");
    host.call("break x --force --now").exits(0);
    let successor = host.hold("run x");
    for handle in [expired, broken] {
        host.call(&format!("extend {handle} --for 1h")).exits(76).says("is lost");
        host.call(&format!("release {handle}")).exits(76).says("is lost");
    }
    successor.finish().exits(0);
}

#[test]
fn shared_locks_and_permits_have_handles_too() {
    let host = Host::new();
    for mode in ["-s", "--limit 4 --permits 2"] {
        let handles = [(); 2].map(|()| acquire(&host, &format!("x --for 10m -n {mode}")));
        host.call("acquire x --for 10m -n").exits(75).prints("");
        for handle in handles {
            host.call(&format!("release {handle}")).exits(0);
        }
        assert_eq!(host.status(""), json!([]));
    }
}

#[test]
fn a_bad_handle_gives_2_and_changes_nothing() {
    let host = Host::new();
    let handle = acquire(&host, "x --for 10m");
    let (start, end) = handle.split_at(handle.len() / 2);
    let edited = format!("{start}{}{}", if end.starts_with('1') { '2' } else { '1' }, &end[1..]);
    for bad in ["", "x", start, &edited, &format!("{handle} {handle}")] {
        host.call(&format!("release '{bad}'")).exits(2).says("handle");
        host.call(&format!("extend '{bad}' --for 1h")).exits(2).says("handle");
    }
    host.call(&format!("release {handle}")).exits(0);
}

#[test]
fn a_handle_that_cannot_be_printed_leaves_the_lock_free() {
    let host = Host::new();
    host.call("acquire x --for 10m > /dev/full").exits(70).says("No space");
    assert_eq!(host.status(""), json!([]));
}
