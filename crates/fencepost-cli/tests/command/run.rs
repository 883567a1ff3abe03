//! `run` as a lock: what passes through, who waits, and the exit codes.

use serde_json::json;

use crate::host::Host;

#[test]
fn the_streams_and_the_exit_status_are_the_commands_own() {
    let host = Host::new();
    host.write("job", "cat; echo trouble >&2; exit 42");
    let mut job = host.start("run x -- sh job");
    job.feed("in\0put\n");
    assert_eq!(job.finish().exits(42).prints("in\0put\n").stderr, "trouble\n");
    host.call("run x -- sh -c 'kill -SEGV $$'").exits(139).says_nothing();
}

#[test]
fn arguments_reach_the_command_untouched() {
    let finished = Host::new()
        .shell(r#"fencepost run x -- printf '%s|' '$(id)' '' -n -- "$(printf '\377')" | cat -v"#)
        .finish();
    finished.exits(0).prints("$(id)||-n|--|M-^?|");
}

#[test]
fn the_command_gets_the_name_and_a_rising_token() {
    let host = Host::new();
    let token = || -> u64 {
        let echo = "run '库存 42' -- sh -c 'echo $FENCEPOST_NAME=$FENCEPOST_TOKEN'";
        host.call(echo).exits(0).stdout.trim().strip_prefix("库存 42=").unwrap().parse().unwrap()
    };
    assert!(token() < token());
}

#[test]
fn the_command_inherits_our_descriptors_and_ignored_signals_but_nothing_else() {
    let host = Host::new();
    host.write("look", "ls /proc/self/fd; grep -E '^Sig(Ign|Blk)' /proc/self/status");
    let through =
        |wrapper| host.shell(&format!("trap '' HUP PIPE; {wrapper} sh look 7<look")).finish();
    through("fencepost run x --").exits(0).prints(&through("").stdout);
}

#[test]
fn a_command_that_cannot_start_gives_126_or_127_and_frees_the_lock() {
    let host = Host::new();
    host.write("plain", "true");
    host.call("run x -- ./plain").exits(126).says("Permission denied");
    host.call("run x -n -- /").exits(126);
    host.call("run x -n -- no-such-program").exits(127).says("no-such-program");
    host.call("run x -n -- 'echo hello'").exits(127).says("sh -c");
    host.call("run x -n -- TZ=UTC date").exits(127).says("sh -c");
    assert_eq!(host.status(""), json!([]));
}

#[test]
fn a_busy_lock_gives_75_or_the_chosen_code() {
    let host = Host::new();
    let holder = host.hold("run x --label nightly");
    for patience in ["-n", "--nonblock", "--nb", "-w 0", "--wait 0.5", "--timeout=500ms"] {
        host.call(&format!("run x {patience} -- touch ran")).exits(75).says("nightly").prints("");
    }
    host.call("run -nE 3 x -- touch ran").exits(3);
    host.call("run x -n --conflict-exit-code 0 -- touch ran").exits(0).says_nothing();
    assert!(!host.has("ran"));
    host.call("run y -n -- true").exits(0);
    host.call("run x -n --namespace other -- true").exits(0);
    holder.finish().exits(0);
}

#[test]
fn waiters_run_in_order_and_in_silence() {
    let host = Host::new();
    let holder = host.hold("run x");
    let waiters = [1, 2, 3].map(|place| {
        let waiter = host.start(&format!("run x -- sh -c 'echo {place} >> order'"));
        host.wait_for_waiters("x", place);
        waiter
    });
    // Long enough for a waiter on a terminal to have spoken.
    host.call("run x -w 1 -- true").exits(75);
    holder.finish().exits(0);
    for waiter in waiters {
        waiter.finish().exits(0).prints("").says_nothing();
    }
    assert_eq!(host.read("order"), "1\n2\n3\n");
}

#[test]
fn readers_share_and_keep_a_writer_out() {
    let host = Host::new();
    let _reader = host.hold("run x -s");
    host.call("run x --shared -n -- true").exits(0);
    host.call("run x -x -n -- true").exits(75);
}

#[test]
fn a_limit_admits_that_many() {
    let host = Host::new();
    let (first, _second) = (host.hold("run x --limit 2"), host.hold("run x --limit 2"));
    host.call("run x --limit 2 -n -- true").exits(75);
    host.call("run x --limit 3 -n -- true").exits(2).says("limit of 2");
    first.finish().exits(0);
    host.call("run x --limit 2 -n -- true").exits(0);
}

#[test]
fn only_an_exclusive_lock_gives_a_stamp() {
    let host = Host::new();
    for lock in ["run x", "once k"] {
        let stamp = host.call(&format!("{lock} -- printenv FENCEPOST_STAMP")).exits(0).stdout;
        stamp.trim().parse::<fencepost::Stamp>().unwrap();
    }
    for mode in ["-s", "--limit 2"] {
        host.call(&format!("run x fencepost run y {mode} printenv FENCEPOST_STAMP")).exits(1);
    }
}

#[test]
fn eight_processes_that_start_together_lose_no_update() {
    let host = Host::new();
    host.write("count", "0");
    host.write("add", "n=$(cat count); sleep 0.01; echo $((n + 1)) > count");
    let buyers = [(); 8].map(|()| host.shell("for n in 1 2 3; do fencepost run x -- sh add; done"));
    for buyer in buyers {
        buyer.finish().exits(0).says_nothing();
    }
    assert_eq!(host.read("count"), "24\n");
}

#[test]
fn the_default_store_works_in_the_environment_of_cron() {
    let host = Host::new();
    let line = "unset FENCEPOST_STORE; fencepost run x -- fencepost run x -n -- true <&-";
    host.shell(line).finish().exits(75);
    assert!(host.has(".local/state/fencepost"));
}

#[test]
fn verbose_logs_to_stderr_only() {
    Host::new().call("run x -v -- echo out").exits(0).prints("out\n").says("granted");
}
