//! What takes a server to show: refusals, outages, foreign holders and weak settings.

use std::time::Duration;

use serde_json::json;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Options, Server};
use tokio::task::JoinSet;

use crate::host::Host;

#[test]
fn the_timeout_also_ends_the_wait_for_a_silent_store() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = Host::on(&format!("redis://{}", silent.local_addr().unwrap()));
    host.call("run x -w 0.1 -E 0 -- true").exits(69).says("no answer within 1s");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_refusal_gives_77_and_no_log_shows_the_password() {
    let options = Options::new().user("app", "hunter2@", "~* &* +@all");
    let server = Server::launch(options).await;
    let on = |password: &str| Host::on(&format!(" REDIS://app:{password}@{}/1 ", server.address()));
    for line in ["run x -vv -- true", "once k -vv -- true", "status -vv", "doctor -vv"] {
        for (password, code) in [("hunter2%40", 0), ("hunter2", 77)] {
            let output = on(password).call(line).exits(code).output();
            assert!(!output.contains("hunter2"), "{output}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_foreign_holder_is_shown_as_such_and_can_be_broken() {
    let server = Server::launch(Options::new()).await;
    server.run(&["SET", "x", "someone", "NX", "PX", "600000"]).await;
    let host = Host::on(&server.url());
    assert!(host.call("status x").exits(0).stdout.contains("held (foreign)"));
    let holder = &host.status("x")[0]["holders"][0];
    assert_eq!((&holder["foreign"], &holder["token"]), (&json!(true), &json!(null)));
    host.call("run x -n -- true").exits(75).says("foreign");
    host.call("break x --force").exits(0);
    host.call("run x -n -- true").exits(75);
    host.call("break x --force --now").exits(0);
    host.call("run x -n -- true").exits(0);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn doctor_warns_of_a_weak_setting_and_fails_if_locks_do_not_work() {
    let options = Options::new().config("maxmemory 1gb").config("maxmemory-policy allkeys-lru");
    let server = Server::launch(options).await;
    let host = Host::on(&server.url());
    let report = host.call("doctor").exits(0).stdout;
    assert!(report.contains("warning [eviction]") && report.contains("noeviction"), "{report}");

    server.run(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
    let report = host.call("doctor --json").exits(1).json();
    assert_eq!(report["findings"][0]["severity"], "error");
    assert_eq!(report["round_trip_ms"], json!(null));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_short_outage_does_not_disturb_the_command() {
    let server = Server::launch(Options::new()).await;
    let (host, proxies) = (Host::on(&server.url()), Proxies::before(&server));
    let holder = host.hold(&format!("run x --lease 6s --store {}", proxies.url()));
    for _ in 0..2 {
        proxies.reset();
        host.call("run x -w 3s -- true").exits(75);
    }
    holder.finish().exits(0).says_nothing();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn an_outage_at_the_end_keeps_the_status_of_run_but_not_of_an_unrecorded_once() {
    let server = Server::launch(Options::new()).await;
    let host = Host::on(&server.url());
    let (run, once) = (host.hold("run x --lease 5m"), host.hold("once k --lease 8s"));
    let waiter = host.start("run x -w 6s -- true");
    server.stop().await;
    once.finish().exits(69).says("may run again");
    run.finish().exits(0).says("not released");
    waiter.finish().exits(69);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn status_lists_a_hundred_thousand_locks() {
    let server = Server::launch(Options::new()).await;
    // A lease so long that this runtime can stand still while the command runs.
    let builder = fencepost::Client::builder(server.url()).lease(Duration::from_secs(3600));
    let client = builder.connect().await.unwrap();
    let mut guards = Vec::new();
    for shelf in 0..100 {
        let locks = (0..1000).map(|item| client.mutex(format!("stock/{shelf}/{item}")).lock());
        guards
            .extend(locks.collect::<JoinSet<_>>().join_all().await.into_iter().map(Result::unwrap));
    }
    let host = Host::on(&server.url());
    assert_eq!(host.call("status").exits(0).stdout.lines().count(), 1 + guards.len());
    assert_eq!(host.status("--prefix stock/42/").as_array().unwrap().len(), 1000);
}
