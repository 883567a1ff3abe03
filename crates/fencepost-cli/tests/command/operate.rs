//! `status`, `break` and `doctor`.

use serde_json::{Value, json};

use crate::host::Host;

fn names(status: &Value) -> Vec<&str> {
    status.as_array().unwrap().iter().map(|lock| lock["name"].as_str().unwrap()).collect()
}

#[test]
fn status_as_json_has_every_field_of_holders_and_waiters() {
    let host = Host::new();
    let holder = host.hold("run x --label nightly");
    let waiter = host.start("run x -s -- true");
    host.wait_for_waiters("x", 1);
    let mut status = host.status("");
    assert!(status[0]["holders"][0]["token"].take().is_u64());
    for role in ["holders", "waiters"] {
        assert!(status[0][role][0]["age_ms"].take().is_u64());
    }
    assert!(status[0]["holders"][0]["held_ms"].take().is_u64());
    let entry = |mode: &str, pid: u32, label: Option<&str>, command: &str| {
        json!([{
            "mode": mode, "token": null, "host": gethostname::gethostname().to_str(), "pid": pid,
            "label": label, "age_ms": null, "foreign": false, "broken": false,
            "user": "tester", "command": command, "limit": null, "held_ms": null,
        }])
    };
    let holders = entry("exclusive", holder.id(), Some("nightly"), "sh");
    let waiters = entry("shared", waiter.id(), None, "true");
    assert_eq!(status, json!([{ "name": "x", "holders": holders, "waiters": waiters }]));
}

#[test]
fn status_shows_the_name_of_a_command_and_never_its_arguments() {
    let host = Host::new();
    host.script("'my job'", "true");
    let _holder = host.hold("run x");
    let cases = [
        ("/usr/bin/env hunter2", "env"),
        ("'./my job' hunter2", "my job"),
        ("-c './backup.sh --key hunter2'", "backup.sh"),
        ("-c 'KEY=a/hunter2 ./backup.sh'", "sh"),
        ("'mysql -p/hunter2'", "mysql"),
        ("KEY=hunter2 true", "?"),
    ];
    let mut waiters = Vec::new();
    for (place, (command, shown)) in cases.into_iter().enumerate() {
        waiters.push(host.start(&format!("run x {command}")));
        host.wait_for_waiters("x", place + 1);
        assert_eq!(host.status("x")[0]["waiters"][place]["command"], shown);
    }
}

#[test]
fn status_lists_by_prefix_and_leaves_free_names_out() {
    let host = Host::new();
    assert_eq!(host.status("free"), json!([]));
    host.call("status").exits(0).prints("").says("no lock is held");
    let _holders = ["b/2", "a", "b/1"].map(|name| host.hold(&format!("run {name}")));
    assert_eq!(names(&host.status("")), ["a", "b/1", "b/2"]);
    assert_eq!(names(&host.status("--prefix b/")), ["b/1", "b/2"]);
    assert_eq!(host.status("b"), json!([]));
    assert_eq!(host.status("--namespace other"), json!([]));
}

#[test]
fn the_table_is_aligned_by_what_a_terminal_shows() {
    let host = Host::new();
    let _holders = (host.hold("run 库存库存"), host.hold("run abcdef --label nightly"));
    let _waiter = host.start("run abcdef -- true");
    host.wait_for_waiters("abcdef", 1);
    let table = host.call("status").exits(0).stdout;
    let starts = [
        "NAME      STATE       MODE       TOKEN",
        "abcdef    held        exclusive  1",
        "abcdef    waiting #1  exclusive  -",
        "库存库存  held        exclusive  1",
    ];
    assert_eq!(table.lines().count(), starts.len(), "{table}");
    assert!(table.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{table}");
}

#[test]
fn no_name_or_label_gets_an_escape_code_to_the_terminal() {
    let host = Host::new();
    let nasty = "a\x1b[2J\x1b]0;b\x07\nc\td\x7f\u{9b}31m\u{202e}e\u{e0041}";
    let _holder = host.hold(&format!("run '{nasty}' --label '{nasty}'"));
    let lock = &host.status("")[0];
    assert_eq!((&lock["name"], &lock["holders"][0]["label"]), (&json!(nasty), &json!(nasty)));
    for arguments in [
        "status",
        "status --json",
        "run NASTY -n -vv -- true",
        "run x -- NASTY",
        "run x -w NASTY -- true",
        "run x NASTY",
        "run x --NASTY -- true",
        "once NASTY -vv -- true",
        "status --namespace NASTY",
        "status --store NASTY",
        "doctor --store local:/dev/null/NASTY",
        "NASTY",
        "break NASTY --token 1",
        "break NASTY --force -vv",
    ] {
        let output = host.call(&arguments.replace("NASTY", &format!("'{nasty}'"))).output();
        let plain = output.chars().all(|c| c == '\n' || (c.is_ascii() && !c.is_control()));
        assert!(plain && !output.is_empty() && !output.contains("\nc"), "{arguments}: {output:?}");
    }
}

#[test]
fn break_by_token_removes_only_that_holder_and_the_queue_moves_on() {
    let host = Host::new();
    let holder = host.hold("run x --lease 5s");
    let token = host.status("x")[0]["holders"][0]["token"].as_u64().unwrap();
    let next = host.start("run x -- printenv FENCEPOST_TOKEN");
    host.wait_for_waiters("x", 1);
    host.call(&format!("break x --token {}", token + 1)).exits(1).says("nothing changed");
    let broken = host.call(&format!("break x --token ' {token} '")).exits(0);
    assert!(broken.stdout.contains(&format!("pid {}", holder.id())), "{broken:?}");
    assert!(next.finish().exits(0).stdout.trim().parse::<u64>().unwrap() > token);
    holder.wait().exits(76);
    host.call(&format!("break x --token {token}")).exits(1);
}

#[test]
fn after_a_break_the_next_holder_runs_only_when_the_old_one_is_gone() {
    let host = Host::new();
    let holder = host.hold_stubbornly("run x --lease 4s");
    let next = host.start("run x -- sh survivors");
    host.wait_for_waiters("x", 1);
    host.call("break x --force").exits(0).says("will be free when");
    next.finish().exits(0).prints("");
    holder.wait().exits(76);
}

#[test]
fn a_broken_holder_is_shown_until_break_now_removes_it() {
    let host = Host::new();
    let holder = host.hold("run x --lease 1h");
    host.call("break x --force").exits(0);
    let shown = &host.status("x")[0]["holders"][0];
    assert_eq!((&shown["broken"], &shown["pid"]), (&json!(true), &json!(holder.id())));
    assert!(host.call("status").exits(0).stdout.contains("x     broken"));
    host.call("run x -n -- true").exits(75);
    host.call("break x --force --now").exits(0).says_nothing();
    host.call("run x -n -- true").exits(0);
    holder.finish().exits(76);
}

#[test]
fn break_by_force_removes_every_holder() {
    let host = Host::new();
    let _readers = (host.hold("run x -s"), host.hold("run x -s"));
    assert_eq!(host.call("break x --force --now").exits(0).stdout.lines().count(), 2);
    host.call("break x --force").exits(0).prints("").says("nothing changed");
}

#[test]
fn doctor_reports_the_server_and_the_round_trip() {
    let host = Host::new();
    let report = host.call("doctor").exits(0).stdout;
    assert!(report.contains("SQLite") && report.contains("ms to take a lock"), "{report}");
    let report = host.call("doctor --json --lease 2s").exits(0).json();
    assert!(report["round_trip_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(report["lease_ms"], 2000);
    assert_eq!(host.status(""), json!([]));
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let host = Host::new();
    let line =
        "{ until [ -e closed ]; do sleep 0.02; done; fencepost status --json; echo $? >&2; }";
    let finished = host.shell(&format!("{line} | {{ exec <&-; touch closed; }}")).finish();
    assert_eq!(finished.stderr, "0\n");
    host.call("status --json > /dev/full").exits(70).says("No space");
}
