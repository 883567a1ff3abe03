//! What the command starts keeps the lock, and is stopped with it.

use rustix::process::Signal;

use crate::host::{Host, send, state_of, until};

const WORK: &str = "echo $$ > pids; until [ -e go ]; do sleep 0.02; done; touch done";

fn host() -> Host {
    let host = Host::new();
    host.write("work", WORK);
    host
}

#[test]
fn work_in_the_background_keeps_the_lock_and_is_named() {
    for (lock, line, code) in [
        ("run x", "sh work &", 0),
        ("run x", "timeout 120 sh work & exit 3", 3),
        ("once x", "(env -i timeout 120 sh work &) &", 0),
    ] {
        let host = host();
        let holder = host.start(&format!("{lock} -- sh -c '{line}'"));
        until("it says what it waits for", || holder.said().contains("waiting for process "));
        host.call(&format!("{lock} -n -- true")).exits(75);
        host.write("go", "");
        holder.wait().exits(code);
        assert!(host.has("done"), "{line}");
    }
}

#[test]
fn a_daemon_keeps_no_lock_and_with_close_nothing_does() {
    for line in [
        "run x -- sh -c 'setsid sh work &'",
        "run x -- sh -c '(sleep 0.1; exec setsid sh work) & exit 0'",
        "run x -o -- sh -c 'sh work &'",
        "run x -o -- setsid -f sh work",
        "once x --close -- sh -c 'sh work &'",
    ] {
        let host = host();
        host.call(line).exits(0);
        assert_eq!(host.status(""), serde_json::json!([]));
        host.write("go", "");
        host.wait_for("done");
    }
}

#[test]
fn with_close_a_daemon_outlives_a_command_that_is_killed() {
    for victim in ["$$", "$PPID"] {
        let host = host();
        let start = "(setsid sh work &); until [ -s pids ]; do sleep 0.02; done";
        host.call(&format!("run x -o -- sh -c '{start}; kill -9 {victim}'"));
        host.call("run x -- touch go").exits(0);
        host.wait_for("done");
    }
}

#[test]
fn a_step_whose_script_was_killed_is_gone_before_the_next_holder_runs() {
    let host = host();
    host.write("script", "echo $$ > script.pid; timeout 120 sh work; true");
    let holder = host.start("run x -- sh script");
    host.pid_in("pids");
    send(host.pid_in("script.pid"), Signal::KILL);
    host.call("run x -- sh survivors").exits(0).prints("");
    holder.wait().exits(137);
}

#[test]
fn a_command_under_setsid_is_waited_for_and_gives_its_status() {
    let host = host();
    host.call("once k -- setsid sh -c 'sleep 0.2; exit 7'").exits(7);
    host.call("once k -- env A=1 setsid false").exits(1);
    host.call("once k -- setsid -w sh -c 'exit 7'").exits(7);
    let holder = host.start("once k -- setsid sh -c 'sh work &'");
    until("it waits", || holder.said().contains(&format!("process {} (sh)", host.pid_in("pids"))));
    holder.signal(Signal::TERM);
    holder.wait().exits(143);
    host.call("once k -- sh -c 'sh survivors; echo ran'").exits(0).prints("ran\n");
}

#[test]
fn what_a_script_started_before_it_became_setsid_is_not_taken_for_the_command() {
    for earlier in ["(setsid sh work &);", "sh work &"] {
        let host = host();
        let wait = "until [ -s pids ]; do sleep 0.02; done";
        host.write("script", &format!("{earlier} {wait}; exec setsid sh -c 'touch go; exit 7'"));
        host.call("once k -- sh script").exits(7);
        host.wait_for("done");
    }
}

#[test]
fn orphans_are_gone_before_the_next_holder_runs_however_the_lock_ends() {
    // The first has lost its group, its parent and its environment, and the second its session.
    let script = "(env -i timeout 120 sh orphan &); (setsid sh orphan &)";
    for ending in [Signal::TERM, Signal::STOP, Signal::KILL] {
        let host = host();
        host.write("orphan", "echo $$ >> pids; exec sleep 120");
        let holder = host.start(&format!("run x --lease 3s -- sh -c '{script}'"));
        until("it waits", || holder.said().contains("waiting for process "));
        until("both run", || host.has("pids") && host.survivors().lines().count() == 2);
        holder.signal(ending);
        host.call("run x -- sh survivors").exits(0).prints("");
    }
}

#[test]
fn an_orphan_that_was_made_just_before_we_were_killed_is_killed_too() {
    let host = host();
    host.write("script", "(timeout 120 sh work &); until [ -s pids ]; do :; done; kill -9 $PPID");
    assert_eq!(host.call("run x -- sh script").code, None);
    host.call("run x -- sh survivors").exits(0).prints("");
}

#[test]
fn a_child_that_came_with_our_process_is_neither_awaited_nor_killed() {
    for line in ["true", "sh -c 'kill -9 $$'"] {
        let host = host();
        let script = "timeout 120 sh work & until [ -s pids ]; do sleep 0.02; done";
        host.shell(&format!("{script}; exec fencepost run x -- {line}")).wait().says_nothing();
        host.write("go", "");
        host.wait_for("done");
    }
}

#[test]
fn orphans_are_adopted_and_reaped_while_the_command_runs() {
    let host = host();
    let holder = host.start("run x -- sh -c '(sh work &); touch ready; exec cat'");
    host.wait_for("ready");
    let orphan = host.pid_in("pids");
    let status = std::fs::read_to_string(format!("/proc/{orphan}/status")).unwrap();
    assert!(status.contains(&format!("PPid:\t{}\n", holder.id())), "{status}");
    host.write("go", "");
    until("it is reaped", || state_of(orphan).is_none());
    holder.finish().exits(0);
}
