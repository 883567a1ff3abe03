//! docs/command.md

use rustix::process::Signal;
use serde_json::json;

use crate::released::support::{self, Shell, until};

#[test]
fn exit_statuses() {
    let shell = Shell::new();
    shell.write("plain", "");
    let _holder = shell.hold("fencepost run busy");
    for (line, status) in [
        ("fencepost run x -- sh -c 'exit 7'", 7),
        ("fencepost run x -- sh -c 'kill -TERM $$'", 143),
        ("fencepost run busy -n -- true", 75),
        ("fencepost run busy --nonblock -x -- true", 75),
        ("fencepost run busy -w 500ms -- true", 75),
        ("fencepost run busy --timeout 0.1 -E 9 -- true", 9),
        ("fencepost run busy --wait 0 --conflict-exit-code 9 -- true", 9),
        ("fencepost status --json > /dev/full", 70),
        ("fencepost run x -- ./plain", 126),
        ("fencepost run x -- ./missing", 127),
        ("fencepost run x", 2),
        ("fencepost run '' -- true", 2),
        ("fencepost run fencepost:x -- true", 2),
        ("fencepost run x --lease 499ms -- true", 2),
        ("fencepost run x --store etcd://127.0.0.1 -- true", 2),
        ("FENCEPOST_STORE= fencepost run x -- true", 2),
    ] {
        let finished = shell.run(line);
        assert_eq!(finished.code, Some(status), "{line}: {finished:?}");
    }
}

#[test]
fn options_of_every_subcommand() {
    let shell = Shell::new();
    shell.run("FENCEPOST_STORE=etcd: fencepost status --store local:other").exits(0);
    let _holder = shell.hold("fencepost run stock --namespace shop");
    shell.run("fencepost run shop:stock -n -- true").exits(75);
    for verbose in ["-v", "-vv"] {
        shell.run(&format!("fencepost run stock -n {verbose} -- true")).exits(0).says("stock");
    }
    for (duration, milliseconds) in
        [("500ms", 500), ("2s", 2000), ("'1h 30m'", 5_400_000), ("2.5", 2500)]
    {
        let report = shell.run(&format!("fencepost doctor --json --lease {duration}")).exits(0);
        assert_eq!(report.json()["lease_ms"], milliseconds);
    }
    shell.run("fencepost once k --keep 7days -- true").exits(0);
}

#[test]
fn run() {
    let shell = Shell::new();
    shell.write("Makefile", "deploy:\n\t@fencepost status --json\n");
    let inside = shell.run(r#"fencepost run deploy -w 5m --label "$USER" -- make deploy"#);
    assert_eq!(inside.exits(0).json()[0]["holders"][0]["label"], "ana");

    shell.program("export.sh");
    let _three = [(); 3].map(|()| shell.hold("fencepost run exports --limit 4"));
    shell.run("fencepost run exports --limit 4 -- ./export.sh").exits(0).prints("export.sh\n");
    let _fourth = shell.hold("fencepost run exports --limit 4");
    shell.run("fencepost run exports --limit 4 -n -- ./export.sh").exits(75).prints("");
    assert_eq!(shell.status("exports")["holders"][3]["mode"], "permit");

    let _reader = shell.hold("fencepost run read -s");
    shell.run("fencepost run read --shared -n -- true").exits(0);
    shell.run("fencepost run read -n -- true").exits(75);
}

#[test]
fn what_the_command_gets() {
    let shell = Shell::new();
    shell.run("echo in | fencepost run x -- sh -c 'cat; echo err >&2'").prints("in\n").says("err");
    shell.run("fencepost run stock/42 -- printenv FENCEPOST_NAME").exits(0).prints("stock/42\n");
    shell.run("fencepost once day-1 -- printenv FENCEPOST_NAME").exits(0).prints("day-1\n");
    shell
        .run("FENCEPOST_STORE=local:d fencepost run x -- printenv FENCEPOST_STORE")
        .prints("local:d\n");
    let token =
        r#"[ "$(fencepost status x --json | jq '.[].holders[].token')" = $FENCEPOST_TOKEN ]"#;
    shell.write("token.sh", token);
    shell.run("fencepost run x -- sh token.sh").exits(0);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn in_a_crontab() {
    let redis = support::redis().await;
    let shell = Shell::on(&format!("redis://{}", redis.address()));
    shell.program("sync.sh");
    let line = "fencepost run sync -n -E 0 -- ./sync.sh";
    shell.run(line).exits(0).prints("sync.sh\n").says_nothing();
    let _holder = shell.hold("fencepost run sync");
    shell.run(line).exits(0).prints("").says_nothing();

    shell.program("report.sh");
    let line = r"fencepost once report-$(date -u -d @0 +\%F) -- ./report.sh";
    shell.run(line).exits(0).prints("report.sh\n").says_nothing();
    shell.run(line).exits(0).prints("").says_nothing();

    testkit::deployment::Deployment::stop(&redis).await;
    let lines = [line, "fencepost run sync -- ./sync.sh", "fencepost doctor --json"];
    for running in lines.map(|line| shell.start(line)) {
        running.finish().exits(69).prints("");
    }
}

#[test]
fn once() {
    let shell = Shell::new();
    shell.run("fencepost once k -- sh -c 'exit 7'").exits(7);
    shell.run("fencepost once k -- sh -c 'kill -KILL $$'").exits(137);
    shell.run("fencepost once k -- echo ran").exits(0).prints("ran\n").says("stopped midway");
    shell.run("fencepost once k -- echo another command").exits(0).prints("");
    for _ in 0..2 {
        shell.run("fencepost once k --forget").exits(0);
    }

    let runner = shell.hold("fencepost once k");
    shell.run("fencepost once k -n -- echo ran").exits(75).prints("");
    shell.run("fencepost once k -w 100ms -E 3 --forget").exits(3);
    shell.run("fencepost status k").exits(0).says("fencepost:once:");
    shell.run("fencepost break k --force").exits(1).says("fencepost:once:");
    runner.finish().exits(0);

    let line = "fencepost once brief --keep 1ms -- echo ran";
    shell.run(line).exits(0).prints("ran\n");
    until("the record has expired", || shell.run(line).exits(0).stdout == "ran\n");
}

#[tokio::test]
async fn once_as_the_library_sees_it() -> fencepost::Result<()> {
    let shell = Shell::new();
    shell.run("fencepost once k --store local:d -- true").exits(0);
    let client = fencepost::Client::connect(format!("local:{}", shell.path("d"))).await?;
    let outcome = client.once("fencepost once", "k").run(async |_| fencepost::Result::Ok(()));
    assert!(outcome.await?.is_replayed());
    client.close().await
}

#[test]
fn signals_are_passed_on() {
    let shell = Shell::new();
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::HUP, "HUP"), (Signal::USR1, "USR1")] {
        let command = format!("trap \"exit 3\" {name}; touch {name}; while :; do sleep 0.05; done");
        let running = shell.start(&format!("exec fencepost run x -- sh -c '{command}'"));
        until("the command runs", || shell.has(name));
        running.signal(signal);
        running.finish().exits(3);
    }
}

#[test]
fn status() {
    let shell = Shell::new();
    let holder = shell.hold("fencepost run deploy --label ana");
    let waiter = shell.start("exec fencepost run deploy -s -- true");
    until("it waits", || shell.status("deploy")["waiters"][0].is_object());

    let (host, lock) = (gethostname::gethostname(), shell.status("--prefix dep"));
    assert_eq!(lock["name"], "deploy");
    let token = lock["holders"][0]["token"].as_u64().unwrap();
    for (role, mode, token, pid, label) in [
        ("holders", "exclusive", json!(token), holder.id(), json!("ana")),
        ("waiters", "shared", json!(null), waiter.id(), json!(null)),
    ] {
        let entry = &lock[role][0];
        assert!(entry["age_ms"].is_u64(), "{entry}");
        let promised = json!({
            "mode": mode, "token": token, "host": host.to_str(), "pid": pid, "label": label,
            "foreign": false,
        });
        for (field, value) in promised.as_object().unwrap() {
            assert_eq!(entry.get(field), Some(value), "{field} in {entry}");
        }
    }
    assert_eq!(shell.run("fencepost status free --json").exits(0).json(), json!([]));

    let table = shell.run("fencepost status").exits(0).stdout;
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["NAME", "STATE", "MODE", "TOKEN", "HOST", "PID", "AGE", "LABEL"]);
    assert_eq!(rows[1][..4], ["deploy", "held", "exclusive", &token.to_string()]);
    assert_eq!(rows[2][..5], ["deploy", "waiting", "#1", "shared", "-"]);
}

#[test]
fn doctor() {
    let shell = Shell::new();
    let report = shell.run("mkdir -m 777 open && fencepost doctor --json --store local:open");
    let report = report.exits(0).json();
    assert!(report["server"].is_string() && report["round_trip_ms"].is_number(), "{report}");
    assert_eq!(report["lease_ms"], 15_000);
    let findings = report["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding["code"] == "permissions").unwrap();
    assert_eq!(finding["severity"], "warning");
    assert!(finding["problem"].is_string() && finding["remedy"].is_string(), "{finding}");
}

#[test]
fn schema() {
    let shell = Shell::new();
    for database in ["postgres", "mysql", "mariadb", "sqlite", ""] {
        let sql = shell.run(&format!("fencepost schema {database}")).exits(0).stdout;
        assert!(sql.contains("fencepost_fences"), "{sql}");
    }
}
