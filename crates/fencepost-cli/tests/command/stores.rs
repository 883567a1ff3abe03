//! The command on each kind of store.

use rustix::process::Signal;
use serde_json::json;

use crate::host::Host;

/// Every subcommand that talks to a store, as an operator would use them.
fn tour(host: &Host) {
    let report = host.call("doctor --json").exits(0).json();
    assert!(report["server"].as_str().unwrap().contains(char::is_numeric), "{report}");
    assert!(report["round_trip_ms"].is_f64(), "{report}");

    let holder = host.hold("run deploy --label v1 --lease 8s");
    host.call("run deploy -n -- true").exits(75).says("v1");
    let next = host.start("run deploy -- printenv FENCEPOST_TOKEN");
    host.wait_for_waiters("deploy", 1);
    let lock = &host.status("--prefix dep")[0];
    assert_eq!(
        (&lock["name"], &lock["holders"][0]["pid"]),
        (&json!("deploy"), &json!(holder.id()))
    );
    assert!(host.call("status").exits(0).stdout.contains("waiting #1"));

    let token = lock["holders"][0]["token"].as_u64().unwrap();
    host.call(&format!("break deploy --token {token}")).exits(0);
    assert!(next.finish().exits(0).stdout.trim().parse::<u64>().unwrap() > token);
    holder.wait().exits(76);

    for caller in [(); 3].map(|()| host.start("once day -- sh -c 'echo ran >> runs'")) {
        caller.finish().exits(0).says_nothing();
    }
    assert_eq!(host.read("runs"), "ran\n");

    for output in ["ran\n", ""] {
        host.call("once hourly --every 1h -- echo ran").exits(0).prints(output);
    }
    let history = host.status("--once hourly");
    assert!(history["last_success"]["age_ms"].is_u64() && history["next_due"].is_string());

    host.call("run /var/lock/x -c 'fencepost run -E 0 /var/lock/x true'").exits(75).says("nest");

    let heavy = host.hold("run gpu --limit 5 --permits 3");
    host.call("run gpu --limit 5 --permits 3 -n true").exits(75);
    host.call("run gpu --limit 5 --permits 2 -n true").exits(0);
    let holder = &host.status("gpu")[0]["holders"][2];
    assert!(holder["limit"] == 5 && holder["user"] == "tester", "{holder}");
    assert!(holder["command"] == "sh" && holder["held_ms"].is_u64(), "{holder}");
    let wider = host.start("run gpu --limit 9 --changing-limit true");
    host.wait_for_waiters("gpu", 1);
    heavy.finish().exits(0);
    wider.finish().exits(0);

    let acquired = host.call("acquire steps --for 10m");
    if host.store().starts_with("zk:") {
        acquired.exits(2).says("cannot be detached").prints("");
    } else {
        let handle = acquired.exits(0).stdout.trim().to_owned();
        host.call("run steps -n true").exits(75);
        host.call(&format!("extend {handle} --for 20m")).exits(0);
        host.call(&format!("release {handle}")).exits(0);
        host.call(&format!("release {handle}")).exits(76);
    }
    assert_eq!(host.status("steps"), json!([]));

    host.hold_stubbornly("run crash --lease 5s").signal(Signal::KILL);
    host.call("run crash -- sh survivors").exits(0).prints("");
    assert_eq!(host.status("crash"), json!([]));
}

#[test]
fn on_local() {
    tour(&Host::new());
}

#[cfg(any(feature = "redis", feature = "zookeeper", feature = "postgres", feature = "mysql"))]
mod on_a_server {
    use std::thread;

    use testkit::deployment::Deployment;
    use testkit::proxy::{Direction, Proxies};
    use testkit::stores::Store;

    use super::*;

    async fn check(feature: &str) {
        let deployment = Store::named(feature).start().await;
        let deployment = deployment.as_ref();
        thread::scope(|scope| {
            scope.spawn(|| tour(&Host::on(&deployment.url())));
            scope.spawn(|| cut_off(deployment));
        });
        deployment.stop().await;
        let host = Host::on(&deployment.url());
        let lines = ["run x -- true", "once k -- true", "status", "break x --force", "doctor"];
        for running in lines.map(|line| host.start(line)) {
            running.finish().exits(69).says("unreachable").prints("");
        }
    }

    fn cut_off(deployment: &dyn Deployment) {
        let (host, proxies) = (Host::on(&deployment.url()), Proxies::before(deployment));
        let lock = "run x --namespace cut";
        let holder =
            host.hold_stubbornly(&format!("{lock} --lease 8s --store '{}'", proxies.url()));
        proxies.swallow(Direction::Both);
        host.call(&format!("{lock} -- sh survivors")).exits(0).prints("");
        assert!(host.has("termed"));
        holder.finish().exits(76).says("is lost");
    }

    #[cfg(feature = "redis")]
    #[tokio::test]
    #[ignore = "needs redis-server: run scripts/test"]
    async fn redis() {
        check("redis").await;
    }

    #[cfg(feature = "zookeeper")]
    #[tokio::test]
    #[ignore = "needs zookeeper: run scripts/test"]
    async fn zookeeper() {
        check("zookeeper").await;
    }

    #[cfg(feature = "postgres")]
    #[tokio::test]
    #[ignore = "needs postgresql: run scripts/test"]
    async fn postgres() {
        check("postgres").await;
    }

    #[cfg(feature = "mysql")]
    #[tokio::test]
    #[ignore = "needs mariadb-server: run scripts/test"]
    async fn mysql() {
        check("mysql").await;
    }
}
