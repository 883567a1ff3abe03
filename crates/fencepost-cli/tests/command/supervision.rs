//! The command never outlives its lock, and the lock never ends before its command.

use rustix::process::Signal;
use serde_json::json;

use crate::host::{Host, Running, send, state_of, until, wait_for_delivery};

/// The id of a holder's live watchdog.
fn watchdog_of(host: &Host, holder: &Running) -> Option<u32> {
    let pattern = format!("^[0-9]* (lock-watchdog) [^Z] {} ", holder.id());
    let found = host.shell(&format!("grep -hs '{pattern}' /proc/[0-9]*/stat")).finish().stdout;
    found.split(' ').next()?.parse().ok()
}

fn wait_for_watchdog(host: &Host, holder: &Running, other_than: Option<u32>) -> u32 {
    until("a watchdog runs", || watchdog_of(host, holder).is_some_and(|id| Some(id) != other_than));
    watchdog_of(host, holder).unwrap()
}

#[test]
fn a_signal_is_passed_on_and_the_lock_is_kept_until_the_command_ends() {
    for (name, signal) in [
        ("HUP", Signal::HUP),
        ("INT", Signal::INT),
        ("QUIT", Signal::QUIT),
        ("TERM", Signal::TERM),
        ("USR1", Signal::USR1),
        ("USR2", Signal::USR2),
    ] {
        let host = Host::new();
        let idle = "touch ready; while sleep 0.05; do :; done";
        host.write("job", &format!("trap 'touch told; cat; exit 9' {name}; {idle}"));
        let holder = host.start("run x -- sh job");
        host.wait_for("ready");
        holder.signal(signal);
        host.wait_for("told");
        host.call("run x -n -- true").exits(75);
        holder.finish().exits(9);
        assert_eq!(host.status("x"), json!([]), "{name}");
    }
}

#[test]
fn a_command_that_a_signal_kills_gives_128_plus_the_signal() {
    let host = Host::new();
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM] {
        let holder = host.hold("run x -n");
        holder.signal(signal);
        holder.wait().exits(128 + signal.as_raw()).says_nothing();
    }
}

#[test]
fn as_a_systemd_unit_we_die_of_the_term_that_ended_the_command_after_the_release() {
    let host = Host::new();
    let unit = host.shell("SYSTEMD_EXEC_PID=$$ exec fencepost run x -- sh -c 'touch ready; cat'");
    host.wait_for("ready");
    unit.signal(Signal::TERM);
    assert_eq!(unit.wait().says_nothing().code, None);
    assert_eq!(host.status("x"), json!([]));
}

#[test]
fn as_a_systemd_unit_the_command_gets_one_term_whomever_systemd_signals() {
    for (to_all, by_manager) in [(true, true), (false, true), (false, false)] {
        let host = Host::new();
        let idle = "echo $$ > pids; until [ -e go ]; do sleep 0.02; done";
        host.write("job", &format!("trap 'echo >> terms' TERM; trap 'touch go' USR1; {idle}"));
        let unit = host.shell("SYSTEMD_EXEC_PID=$$ exec fencepost run x --lease 5m -- sh job");
        let (command, watchdog) = (host.pid_in("pids"), wait_for_watchdog(&host, &unit, None));
        if to_all {
            // A second TERM that came before the first was handled would go unseen.
            send(command, Signal::TERM);
            host.wait_for("terms");
            send(watchdog, Signal::TERM);
            wait_for_delivery(watchdog);
        }
        if by_manager {
            unit.signal(Signal::TERM);
        } else {
            // As killall(1) does when it is given the program's path.
            host.shell(&format!("kill {watchdog} {}", unit.id())).finish().exits(0);
        }
        host.wait_for("terms");
        // Longer than fencepost puts a TERM off.
        host.call("run x -w 0.6 -- true").exits(75);
        unit.signal(Signal::USR1);
        unit.finish();
        assert_eq!(host.lines("terms").len(), 1, "{to_all} {by_manager}");
    }
}

#[test]
fn when_a_service_exits_its_workers_are_stopped_before_the_next_holder_runs() {
    let host = Host::new();
    host.call("run x --service -c 'sleep 120 & echo $! > pids; exit 3'").exits(3);
    assert_eq!(host.survivors(), "");
}

#[test]
fn the_lock_is_kept_while_the_children_of_a_stopped_shell_clean_up() {
    for parent in ["sh child; true", r#"trap "exit 143" TERM; sh child & wait"#] {
        let host = Host::new();
        let clean_up = "touch told; until [ -e go ]; do sleep 0.05; done; touch cleaned; exit";
        host.write("child", &format!("trap '{clean_up}' TERM; touch ready; sleep 120 & wait"));
        let holder = host.start(&format!("run x -- sh -c '{parent}'"));
        host.wait_for("ready");
        let next = host.start("run x -- test -e cleaned");
        host.wait_for_waiters("x", 1);
        holder.signal(Signal::TERM);
        host.wait_for("told");
        assert_eq!(host.status("x")[0]["holders"][0]["pid"], holder.id());
        host.write("go", "");
        holder.finish().exits(143);
        next.finish().exits(0);
    }
}

#[test]
fn what_a_killed_command_leaves_behind_is_killed_before_the_release() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x");
    holder.signal(Signal::INT);
    host.call("run x -- sh survivors").exits(0).prints("");
    holder.finish().exits(130);
}

#[test]
fn a_signal_ends_a_wait_and_gives_up_the_place() {
    let host = Host::new();
    let _holder = host.hold("run x");
    let waiter = host.start("run x -- touch ran");
    host.wait_for_waiters("x", 1);
    waiter.signal(Signal::TERM);
    waiter.finish().exits(143);
    assert_eq!(host.status("x")[0]["waiters"], json!([]));
    assert!(!host.has("ran"));
}

#[test]
fn under_nohup_a_hangup_does_not_end_a_wait() {
    let host = Host::new();
    let holder = host.hold("run x");
    let waiter = host.shell("exec nohup fencepost run x -- echo ran");
    host.wait_for_waiters("x", 1);
    waiter.signal(Signal::HUP);
    holder.finish().exits(0);
    waiter.finish().exits(0).prints("ran\n");
}

#[test]
fn a_command_may_run_for_many_leases() {
    let host = Host::new();
    let holder = host.hold("run x --lease 3s");
    host.call("run x -w 9s -- true").exits(75);
    holder.finish().exits(0).says_nothing();
}

#[test]
fn when_we_are_killed_the_family_dies_before_the_next_holder_runs() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x --lease 5m");
    let next = host.start("run x -- sh survivors");
    host.wait_for_waiters("x", 1);
    holder.signal(Signal::KILL);
    next.finish().exits(0).prints("");
}

#[test]
fn the_watchdog_keeps_a_local_lock_alive() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x --lease 5m");
    let watchdog = wait_for_watchdog(&host, &holder, None);
    let liveness = std::fs::read_link(format!("/proc/{watchdog}/fd/1")).unwrap();
    assert!(liveness.starts_with(host.path("store")), "{liveness:?}");
}

#[test]
fn when_we_are_stopped_the_family_dies_before_the_next_holder_runs() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x --lease 5s");
    holder.signal(Signal::STOP);
    host.call("run x -- sh survivors").exits(0).prints("");
    assert!(host.has("termed"));
    holder.signal(Signal::CONT);
    holder.finish().exits(76).says("is lost");
}

#[test]
fn a_command_that_is_stopped_from_elsewhere_keeps_its_lock() {
    let host = Host::new();
    let holder =
        host.start("run x --lease 3s -- sh -c 'echo $$ > pids; touch ready; kill -STOP $$'");
    host.wait_for("ready");
    let command = host.read("pids").trim().parse().unwrap();
    host.call("run x -w 4s -- true").exits(75);
    assert_eq!(state_of(command), Some('T'));
    send(command, Signal::CONT);
    holder.finish().exits(0);
}

#[test]
fn a_watchdog_that_is_killed_is_replaced() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x");
    let first = wait_for_watchdog(&host, &holder, None);
    send(first, Signal::KILL);
    wait_for_watchdog(&host, &holder, Some(first));
    assert_eq!(host.survivors().lines().count(), 4);
    holder.signal(Signal::KILL);
    host.call("run x -- sh survivors").exits(0).prints("");
}

#[test]
fn a_broken_lock_stops_the_family_even_if_the_watchdog_cannot() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x --lease 5s");
    send(wait_for_watchdog(&host, &holder, None), Signal::STOP);
    host.call("break x --force").exits(0);
    holder.finish().exits(76).says("broken");
    assert_eq!(host.survivors(), "");
}

#[test]
fn a_loss_gives_76_whatever_the_command_returns() {
    let host = Host::new();
    host.write("polite", "trap 'exit 0' TERM; fencepost break x --force; sleep 120 & wait");
    host.call("run x --lease 3s -- sh polite").exits(76);
    // This one ends before any renewal, so only the release can tell.
    host.call("run x --lease 5m -- fencepost break x --force").exits(76).says("is lost");
}
