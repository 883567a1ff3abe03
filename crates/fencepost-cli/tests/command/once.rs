//! `once`

use rustix::process::Signal;

use crate::host::{Host, send, state_of, until};

#[test]
fn ten_callers_at_once_run_the_command_one_time() {
    let host = Host::new();
    let callers = [(); 10].map(|()| host.start("once day -- sh -c 'echo $FENCEPOST_NAME >> runs'"));
    for caller in callers {
        caller.finish().exits(0).prints("").says_nothing();
    }
    assert_eq!(host.read("runs"), "day\n");
    host.call("once night -- echo ran").exits(0).prints("ran\n");
    host.call("once day --namespace other -- echo ran").exits(0).prints("ran\n");
}

#[test]
fn a_failure_passes_on_its_status_and_is_not_recorded() {
    let host = Host::new();
    host.call("once day -- sh -c 'exit 3'").exits(3).says_nothing();
    host.call("once day -- no-such-program").exits(127);
    host.call("once day -- echo ran").exits(0).prints("ran\n").says_nothing();
    host.call("once day -- false").exits(0);
}

#[test]
fn a_success_is_forgotten_after_keep() {
    let host = Host::new();
    host.call("once day --keep 1s -- true").exits(0);
    until("it runs again", || host.call("once day -- echo ran").exits(0).stdout == "ran\n");
}

#[test]
fn a_duplicate_that_will_not_wait_is_busy() {
    let host = Host::new();
    let first = host.hold("once day");
    host.call("once day -n -- touch ran").exits(75).says(&format!("pid {}", first.id()));
    host.call("once day -w 0.3 -E 0 -- touch ran").exits(0).says_nothing();
    host.call("run day -n -- true").exits(0);
    first.finish().exits(0);
    host.call("once day -n -- touch ran").exits(0);
    assert!(!host.has("ran"));
}

#[test]
fn after_a_crash_the_next_caller_runs_alone_and_says_so() {
    let host = Host::new();
    host.hold_stubbornly("once day").signal(Signal::KILL);
    let next = host.call("once day -- sh -c 'sh survivors; echo ran'");
    next.exits(0).prints("ran\n").says("stopped midway");
}

#[test]
fn a_stuck_run_can_be_found_and_broken_and_is_not_recorded() {
    let host = Host::new();
    let stuck = host.hold_stubbornly("once report-7 --lease 5s");
    let lock = &host.status("")[0];
    assert!(lock["holders"][0]["label"].as_str().unwrap().contains("report-7"));
    host.call(&format!("break {} --force", lock["name"])).exits(0);
    stuck.finish().exits(76);
    assert_eq!(host.survivors(), "");
    host.call("once report-7 -- echo ran").exits(0).prints("ran\n").says("stopped midway");
}

#[test]
fn a_failure_under_a_broken_lock_gives_76_before_any_renewal() {
    let host = Host::new();
    let job = host.start("once day --lease 5m -- sh -c 'touch ready; cat; exit 3'");
    host.wait_for("ready");
    host.call(&format!("break {} --force", host.status("")[0]["name"])).exits(0);
    job.finish().exits(76).says("is lost");
}

#[test]
fn an_operator_who_gives_the_key_is_shown_its_lock() {
    let host = Host::new();
    let running = host.hold("once day");
    let name = host.status("")[0]["name"].as_str().unwrap().to_owned();
    for (line, status) in [("status day", 0), ("break day --force", 1)] {
        host.call(line).exits(status).says(&name).says(&format!("pid {}", running.id()));
    }
    running.finish().exits(0);
    host.call("status day").exits(0).says("free").says("is done");
}

#[test]
fn status_and_break_take_a_key_that_is_too_long_for_a_lock() {
    let (host, key) = (Host::new(), "k".repeat(600));
    let running = host.hold(&format!("once {key}"));
    host.call(&format!("status {key}")).exits(0).says("fencepost:once:");
    host.call(&format!("break {key} --force")).exits(1).says("fencepost:once:");
    running.finish().exits(0);
    host.call(&format!("status {key}")).exits(0).says("is done");
    assert_eq!(host.status(&format!("--once {key}"))["state"], "done");
}

#[test]
fn status_tells_the_five_states_of_a_key_apart() {
    let host = Host::new();
    let is = |state: &str| {
        let (text, json) = (host.call("status --once k").exits(0).stdout, host.status("--once k"));
        assert!(text.lines().next().unwrap().ends_with(state) && json["state"] == state, "{json}");
        json
    };
    assert!(is("unknown")["last_success"].is_null());
    host.call("once k -- false").exits(1);
    assert!(is("failed")["last_failure"]["started"].is_string());
    host.call("once k -- sh -c 'kill -9 $$'").exits(137);
    is("interrupted");
    let running = host.hold("once k");
    let id = running.id();
    assert_eq!(is("running")["runner"]["pid"], id);
    host.call("once k -w 0.2 -- true").exits(75);
    running.finish().exits(0);
    let success = &is("done")["last_success"];
    assert_eq!(success["host"].as_str(), gethostname::gethostname().to_str());
    assert!(success["pid"] == id && success["duration_ms"].as_u64().unwrap() >= 200, "{success}");
}

#[test]
fn a_key_that_is_forgotten_runs_again() {
    let host = Host::new();
    host.call("once day --forget").exits(0).says("no record");
    let running = host.hold("once day");
    host.call("once day --forget -n").exits(75);
    running.finish().exits(0);
    host.call("once day --forget").exits(0).prints("").says_nothing();
    host.call("once day -- echo ran").exits(0).prints("ran\n").says_nothing();
}

#[test]
fn a_run_that_was_told_to_stop_is_interrupted_whatever_it_exits_with() {
    for (name, signal, own, code) in [
        ("TERM", Signal::TERM, 0, 143),
        ("INT", Signal::INT, 0, 130),
        ("HUP", Signal::HUP, 0, 129),
        ("TERM", Signal::TERM, 3, 3),
    ] {
        let host = Host::new();
        host.write(
            "job",
            &format!("trap 'exit {own}' {name}; touch ready; while :; do sleep 0.05; done"),
        );
        let running = host.start("once day -- sh job");
        host.wait_for("ready");
        running.signal(signal);
        running.wait().exits(code);
        host.call("once day -- echo ran").exits(0).prints("ran\n").says("stopped midway");
    }
}

#[test]
fn a_term_to_every_process_interrupts_a_run_while_we_are_stopped() {
    let host = Host::new();
    host.write("job", "trap 'exit 0' TERM; echo $$ > $1; while :; do sleep 0.02; done");
    // Whether the timer or the signal wakes us is chance, so there are several.
    let keys = ["a", "b", "c", "d"];
    let runs = keys.map(|key| {
        let running = host.start(&format!("once {key} --lease 5m -- sh job {key}"));
        let command = host.pid_in(key);
        running.signal(Signal::STOP);
        until("fencepost has stopped", || state_of(running.id()) == Some('T'));
        running.signal(Signal::TERM);
        send(command, Signal::TERM);
        until("the command has ended", || state_of(command) == Some('Z'));
        running
    });
    // The supervisor's timer lasts a second at most.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    for (key, running) in keys.into_iter().zip(runs) {
        running.signal(Signal::CONT);
        running.wait().exits(143);
        assert_eq!(host.status(&format!("--once {key}"))["state"], "interrupted");
    }
}

#[test]
fn a_hangup_does_not_interrupt_a_command_under_nohup() {
    let host = Host::new();
    let running = host.start("once day -- nohup sh -c 'touch ready; cat'");
    host.wait_for("ready");
    running.signal(Signal::HUP);
    host.call("once day -n -- true").exits(75);
    running.finish().exits(0);
    host.call("once day -- echo ran").exits(0).prints("");
}

#[test]
fn a_success_while_we_are_stopped_is_recorded_but_not_one_that_the_watchdog_forced() {
    for (ends_by_itself, code, next) in [(true, 0, ""), (false, 76, "ran\n")] {
        let host = Host::new();
        host.write(
            "job",
            "trap 'exit 0' TERM; echo $$ > pids; until [ -e go ]; do sleep 0.02; done",
        );
        let running = host.start("once day --lease 3s -- sh job");
        let command = host.pid_in("pids");
        running.signal(Signal::STOP);
        if ends_by_itself {
            host.write("go", "");
        }
        until("the command has ended", || state_of(command) == Some('Z'));
        until("the lease has run out", || host.status("") == serde_json::json!([]));
        running.signal(Signal::CONT);
        running.wait().exits(code);
        host.call("once day -- echo ran").exits(0).prints(next);
    }
}

#[test]
fn a_stalled_stderr_delays_no_record_and_no_exit() {
    let host = Host::new();
    // Nobody reads the pipe, and the command fills it to the last byte.
    host.write("fill", "dd if=/dev/zero of=pipe bs=1 oflag=nonblock 2>/dev/null; exec \"$@\"");
    host.shell("mkfifo pipe").finish().exits(0);
    host.call("once day -vv -- sh fill true 2<>pipe").exits(0);
    host.call("once day -- echo ran").exits(0).prints("");
    host.call("run x --lease 2s -- sh fill sh -c 'fencepost break x --force; sleep 120' 2<>pipe")
        .exits(76);
}

#[test]
fn with_no_retry_an_interrupted_key_is_refused_until_it_is_settled() {
    let host = Host::new();
    host.call("status --interrupted").exits(0).prints("").says("no run is interrupted");
    host.call("once failed --no-retry -- false").exits(1);
    for key in ["paid", "unpaid"] {
        host.call(&format!("once {key} --no-retry -- sh -c 'kill -9 $$'")).exits(137);
        host.call(&format!("once {key} --no-retry -- echo ran"))
            .exits(65)
            .prints("")
            .says("--forget")
            .says("--keep");
    }
    let listed = host.status("--interrupted");
    let keys: Vec<_> = listed.as_array().unwrap().iter().map(|run| &run["key"]).collect();
    assert_eq!(keys, ["paid", "unpaid"]);
    assert!(host.call("status --interrupted").exits(0).stdout.contains("fencepost once  unpaid  "));

    host.call("once paid -- true").exits(0);
    host.call("once unpaid --forget").exits(0);
    assert_eq!(host.status("--interrupted"), serde_json::json!([]));
    for (key, output) in [("paid", ""), ("unpaid", "ran\n"), ("failed", "ran\n")] {
        host.call(&format!("once {key} --no-retry -- echo ran")).exits(0).prints(output);
    }
}
