//! The text of docs/manual/recipes.md, with shorter times and this machine's paths.

use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Options, Server};

use crate::host::{Host, Running, state_of, until, wait_for_delivery};

/// The rest of the block whose first line starts so.
fn recipe(start: &str) -> String {
    let page = include_str!("../../../../docs/manual/recipes.md");
    let (_, rest) = page[page.find(start).unwrap()..].split_once('\n').unwrap();
    rest.split("```").next().unwrap().trim().replace("/usr/local/bin/", "").replace("/srv/", "./")
}

fn seconds_now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Notes when each success was due and when it began, by the true clock.
const REPORT: &str = r#"
unset LD_PRELOAD; export TZ=UTC
mkdir running || touch overlapped
began=$(date +%s.%N)
due=$(fencepost status --once report --json | jq '.next_due // empty | fromdate')
if rm fail-late 2>/dev/null; then sleep 2.5; rmdir running; exit 9; fi
if rm outlast 2>/dev/null; then sleep 4; fi
echo "${due:-0} $began" >> successes
rmdir running
"#;

#[tokio::test]
#[ignore = "needs redis-server and libfaketime: run scripts/test"]
async fn cron_on_ten_hosts() {
    const PERIOD: f64 = 3.0;
    let server = Server::launch(Options::new()).await;
    let host = Host::on(&server.url());
    host.script("report.sh", REPORT);
    let line = recipe("# /etc/cron.d/report");
    let line = line.split_once(" app ").unwrap().1.replace("1h", &PERIOD.to_string());
    let monitor = recipe("# The monitor");
    assert_ne!(host.shell(&monitor).finish().prints("").code, Some(0));

    let next_due = || {
        let due = humantime::parse_rfc3339(host.status("--once report")["next_due"].as_str()?);
        Some(due.unwrap().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64())
    };
    for event in ["nothing", "fail-late", "nothing", "outlast", "nothing"] {
        // The time that is shown is rounded down.
        let due = next_due().map_or(0.0, |due| due + 1.0);
        until("the next period has begun", || seconds_now() >= due);
        let before = host.lines("successes").len();
        host.write(event, "");
        let callers = (0..10).map(|number| {
            let mut cron = host.command("sh");
            testkit::process::skew_clock(&mut cron, (number - 5) * 60);
            cron.env("TZ", ["JST-9", "GMT0", "PST8"][number as usize % 3]);
            cron.args(["-c", &line]).spawn().unwrap()
        });
        let codes = callers.collect::<Vec<_>>().into_iter().map(|mut one| one.wait().unwrap());
        let failures: Vec<_> = codes.filter(|it| !it.success()).map(|it| it.code()).collect();
        assert_eq!(failures, Vec::from_iter((event == "fail-late").then_some(Some(9))));
        assert!(host.lines("successes").len() > before, "a period was skipped at {event}");
        assert!(next_due().unwrap() <= seconds_now() + 1.1 * PERIOD, "the next is put off");
    }

    // On a busy machine a round may reach into the next period, so each run is judged by its own.
    assert!(!host.has("overlapped"));
    let successes = host.lines("successes");
    let times = |line: &String| -> (f64, f64) {
        let (due, began) = line.split_once(' ').unwrap();
        (due.parse().unwrap(), began.parse().unwrap())
    };
    let runs: Vec<_> = successes[1..].iter().map(times).collect();
    assert!(
        runs.iter().all(|(due, began)| *due > 0.0 && began >= &(due - PERIOD / 10.0)),
        "{runs:?}"
    );
    let mut steps = runs.windows(2).map(|pair| pair[1].0 - pair[0].0);
    assert!(steps.all(|step| step > 0.0 && step % PERIOD == 0.0), "{runs:?}");

    let said = host.shell(&monitor).finish().exits(0).stdout;
    let started = humantime::parse_rfc3339(said.split_once(" on ").unwrap().0).unwrap();
    assert!(started.elapsed().unwrap() < Duration::from_secs(60), "{said}");
    assert_ne!(host.shell(&monitor.replace("3600000", "0")).finish().prints("").code, Some(0));
    server.stop().await;
    assert_ne!(host.shell(&monitor).finish().prints("").code, Some(0));
}

/// As a CI server does.
fn cancel(step: Running) {
    let group = Pid::from_raw(step.id().try_into().unwrap()).unwrap();
    kill_process_group(group, Signal::TERM).unwrap();
    assert_ne!(step.wait().code, Some(0));
}

#[test]
fn a_deploy_in_three_steps() {
    let first = Host::new();
    let [second, third] = [(); 2].map(|()| Host::on(first.store()));
    let [acquire, deploy, release] = ["# Step 1", "# Step 2", "# Step 3"].map(recipe);
    for pipeline in [&first, &second, &third] {
        pipeline.script("deploy.sh", "touch deploying; cat; touch deployed");
    }
    first.shell(&acquire).finish().exits(0);
    let deploying = first.shell(&deploy);
    first.wait_for("deploying");

    let waiting = second.shell(&acquire);
    first.wait_for_waiters("deploy", 1);
    cancel(waiting);
    first.wait_for_waiters("deploy", 0);
    second.shell(&release).finish().exits(0);

    // The first is cancelled midway, and its last step lets the next one in.
    let waiting = second.shell(&acquire.replace("30m", "1s"));
    first.wait_for_waiters("deploy", 1);
    cancel(deploying);
    first.wait_for_waiters("deploy", 1);
    first.shell(&release).finish().exits(0);
    waiting.finish().exits(0);

    // The second stalls until its time is up.
    third.shell(&acquire).finish().exits(0);
    second.shell(&deploy).finish().exits(76);
    second.shell(&release).finish().exits(76);
    third.shell(&deploy).finish().exits(0);
    third.shell(&release).finish().exits(0);
    assert_eq!([&first, &second, &third].map(|it| it.has("deployed")), [false, false, true]);
    assert!(!second.has("deploying"));
    assert_eq!(first.status(""), json!([]));
}

/// It reloads on HUP, which would kill its worker. It first notes any earlier one that still runs.
const SCHEDULER: &str = r#"
sh survivors >> overlaps
trap 'echo >> reloads' HUP
sleep 120 &
printf '%s\n' $$ $! > pids
echo $PPID >> starts
while :; do sleep 0.05; done
"#;

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn one_active_daemon_with_standbys() {
    let server = Server::launch(Options::new()).await;
    let proxies = Proxies::before(&server);
    let host = Host::on(&proxies.url());
    host.script("scheduler", SCHEDULER);
    let unit = recipe("# /etc/systemd/system");
    let setting = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    // What follows does what systemd does under these.
    let policy = ["Restart=", "StartLimitIntervalSec=", "KillMode="].map(setting);
    assert_eq!(policy, ["always", "0", "mixed"]);
    let start = || {
        host.shell(&format!(
            "FENCEPOST_LEASE=6s SYSTEMD_EXEC_PID=$$ exec {}",
            setting("ExecStart=")
        ))
    };
    let wait_for_starts = |count| until("a daemon starts", || host.lines("starts").len() == count);

    let mut units = vec![start()];
    wait_for_starts(1);
    units.extend([start(), start()]);
    host.wait_for_waiters("scheduler", 2);
    for unit in &units {
        let reload = setting("ExecReload=").replace("$MAINPID", &unit.id().to_string());
        host.shell(&reload).finish().exits(0);
        wait_for_delivery(unit.id());
    }
    host.wait_for("reloads");
    assert_eq!(host.survivors().lines().count(), 2);

    let active = units.remove(0);
    active.signal(Signal::TERM);
    assert_eq!(active.wait().code, None);
    wait_for_starts(2);
    host.wait_for_waiters("scheduler", 1);
    assert!(units.iter_mut().all(|unit| !unit.has_ended()));
    assert_eq!(host.lines("reloads").len(), 1);

    proxies.cut();
    let mut codes = Vec::new();
    let mut restart_ended = |codes: &mut Vec<_>| {
        for unit in &mut units {
            if unit.has_ended() {
                codes.push(std::mem::replace(unit, start()).wait().code);
            }
        }
    };
    until("the daemon was stopped, and a restart has failed", || {
        restart_ended(&mut codes);
        codes.len() >= 2
    });
    assert_eq!(codes[..2], [Some(76), Some(69)]);
    assert_eq!(host.survivors(), "");
    proxies.heal();
    until("a daemon runs again", || {
        restart_ended(&mut codes);
        host.lines("starts").len() == 3 && host.status("scheduler")[0]["waiters"][0].is_object()
    });
    assert_eq!(host.read("overlaps"), "");
}

#[test]
fn a_rolling_restart_whose_limit_changes() {
    let host = Host::new();
    host.script("restart-and-check.sh", "echo 1 >> down; cat; echo -1 >> down");
    let line = format!("exec {}", recipe("# On every host at once"));
    let down = || host.lines("down").iter().map(|step| step.parse().unwrap()).collect::<Vec<i32>>();
    let settle = |restarting: i32, waiting: usize| {
        until("the restarts have begun", || down().iter().sum::<i32>() == restarting);
        host.wait_for_waiters("restart-web", waiting);
    };
    let mut fleet = vec![host.shell(&line), host.shell(&line)];
    settle(2, 0);
    let waiting = host.shell(&line);
    settle(2, 1);

    waiting.signal(Signal::INT);
    waiting.finish().exits(130);
    for (place, limit) in (1..).zip([3, 3, 3, 3, 1, 1]) {
        fleet.push(host.shell(&line.replace("--limit 2", &format!("--limit {limit}"))));
        settle(2, place);
    }
    // As each host ends: how many are restarting then, and how many wait.
    let states = [(1, 6), (3, 3), (3, 2), (2, 2), (1, 2), (1, 1), (1, 0)];
    for (restarting, waiting) in states {
        fleet.remove(0).finish().exits(0);
        settle(restarting, waiting);
    }
    fleet.remove(0).finish().exits(0);
    let steps = down();
    let most = (1..=steps.len()).map(|end| steps[..end].iter().sum::<i32>()).max();
    assert_eq!((steps.len(), most), (16, Some(3)));
}

#[test]
fn a_stuck_queue() {
    let host = Host::new();
    host.script("deploy.sh", "sh survivors >> overlaps; echo $$ > pids; touch $1; cat");
    let deploy = |label: &str| {
        host.start(&format!("run deploy --lease 6s --label {label} ./deploy.sh {label}"))
    };
    let first = deploy("v42");
    host.wait_for("v42");
    let second = deploy("v43");
    host.wait_for_waiters("deploy", 1);
    let third = deploy("v44");
    host.wait_for_waiters("deploy", 2);

    let words = |row: &str| row.split_whitespace().map(String::from).collect::<Vec<_>>();
    let look =
        || host.call("status deploy -l").exits(0).stdout.lines().map(words).collect::<Vec<_>>();
    let rows = look();
    assert_eq!(rows[0], words(recipe("$ fencepost status deploy -l").lines().next().unwrap()));
    assert_eq!(rows[1][5], first.id().to_string());
    assert!(humantime::parse_duration(&rows[1][7]).is_ok(), "{rows:?}");
    assert_eq!(rows[1][8..], ["-", "tester", "deploy.sh", "v42"]);
    assert_eq!(rows[3][1..3], ["waiting", "#2"]);
    host.call("status deploy").exits(0).says("user tester, running deploy.sh, for ");

    host.call("run deploy -w 1.5 true").exits(75);
    host.shell(&recipe("# On the holder's host").replace("4121", &rows[1][5])).finish().exits(0);
    first.wait().exits(143);
    host.wait_for("v43");
    until("the time held leaves the wait out", || {
        let holder = &host.status("deploy")[0]["holders"][0];
        holder["age_ms"].as_u64().unwrap() >= holder["held_ms"].as_u64().unwrap() + 1000
    });

    let break_lock =
        |token: &str| host.shell(&recipe("# From any host").replace("1767225600000000", token));
    break_lock(&rows[1][3]).finish().exits(1);
    assert_ne!(state_of(host.pid_in("pids")), None);
    break_lock(&look()[1][3]).finish().exits(0);
    second.wait().exits(76);
    third.finish().exits(0);
    assert_eq!(host.read("overlaps"), "");
}
