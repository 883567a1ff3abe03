//! A store that is down, full or slow, and a password that changes.

use std::time::Duration;

use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Options, Server};

use crate::host::{Host, Running, until};

fn wait_for_reason(waiter: &Running, reason: &str) {
    until(&format!("it says {reason:?}"), || waiter.said().contains(reason));
}

#[test]
fn with_no_timeout_a_store_that_is_silent_from_the_start_gives_69() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = Host::on(&format!("redis://{}", silent.local_addr().unwrap()));
    let said = host.call("run x true").exits(69).says("no answer").stderr;
    assert!(!said.contains("waiting"), "{said}");
}

#[test]
fn bad_input_gives_2_although_the_store_is_silent() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = Host::on(&format!("redis://{}", silent.local_addr().unwrap()));
    for call in ["run '' true", "acquire '' --for 1m", "once '' -- true"] {
        host.call(call).exits(2).says("empty");
    }
    host.call("run x --limit 2 --permits 3 true").exits(2).says("3 permits");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_timeout_covers_a_store_that_is_down_at_the_start() {
    let server = Server::launch(Options::new()).await;
    let (host, proxies) = (Host::on(&server.url()), Proxies::before(&server));
    proxies.cut();
    let waiters = ["run x", "once k"]
        .map(|lock| host.start(&format!("{lock} -w 1m --store {} -- echo ran", proxies.url())));
    waiters.iter().for_each(|waiter| wait_for_reason(waiter, "through an outage"));
    host.call(&format!("run x -w 1.5 -E 0 --store {} true", proxies.url())).exits(69);
    proxies.heal();
    for waiter in waiters {
        let said = waiter.finish().exits(0).prints("ran\n").stderr;
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_wait_through_a_full_store_says_why_once() {
    let server = Server::launch(Options::new().ignore_data_loss()).await;
    let host = Host::on(&server.url());
    server.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    let waiters = ["run x echo ran", "once k -- echo ran"].map(|line| host.start(line));
    waiters.iter().for_each(|waiter| wait_for_reason(waiter, "memory"));
    server.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
    for waiter in waiters {
        let said = waiter.finish().exits(0).prints("ran\n").stderr;
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql: run scripts/test"]
async fn a_server_at_its_connection_limit_is_waited_for() {
    use testkit::sql::{Postgres, Server as _, Settings};

    let server = Postgres::launch(Settings::quick().set("max_connections", "10")).await;
    let url = server.database().url();
    let mut others = Vec::new();
    while let Ok(connection) = <sqlx::PgConnection as sqlx::Connection>::connect(&url).await {
        others.push(connection);
    }
    let host = Host::on(&url);
    let waiters = ["run x -w 1m echo ran", "run x echo ran"].map(|line| host.start(line));
    waiters.iter().for_each(|waiter| wait_for_reason(waiter, "connection"));
    host.call("run x -n true").exits(69).says("connection");
    drop(others);
    for waiter in waiters {
        waiter.finish().exits(0).prints("ran\n");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn with_default_settings_a_store_that_answers_in_three_seconds_kills_no_job() {
    let server = Server::launch(Options::new()).await;
    let (host, proxies) = (Host::on(&server.url()), Proxies::before(&server));
    let early = host.hold(&format!("run early --store {}", proxies.url()));
    proxies.delay(Duration::from_millis(1600));
    // It runs for longer than a command would last that got no renewal.
    host.call(&format!("run late --store {} sleep 11", proxies.url())).exits(0);
    proxies.heal();
    early.finish().exits(0).says_nothing();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_plain_url_for_a_tls_port_names_the_right_scheme() {
    let certificates = std::sync::Arc::new(testkit::tls::Certificates::generate());
    let server = Server::launch(Options::new().tls(&certificates)).await;
    Host::on(&format!("redis://{}", server.address()))
        .call("run x true")
        .exits(69)
        .says("rediss://");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_password_file_is_read_again_while_the_lock_stays_held() {
    let server = Server::launch(Options::new().user("app", "hunter2#@", "~* &* +@all")).await;
    let host = Host::on(&format!("redis://app@{}", server.address()));
    host.write("secret", "\u{feff}hunter2#@\r\n");
    let holder = host.hold("run x --lease 6s -vv --password-file secret");
    host.shell("cat secret | fencepost run x -n --password-file /dev/stdin true")
        .finish()
        .exits(75);

    host.write("secret", "hunter2-new\n");
    server.run(&["ACL", "SETUSER", "app", "resetpass", ">hunter2-new"]).await;
    server.run(&["CLIENT", "KILL", "USER", "app"]).await;
    host.shell("FENCEPOST_PASSWORD_FILE=secret fencepost run x -w 6s true").finish().exits(75);

    // As when it is being written.
    host.write("secret", "");
    server.run(&["CLIENT", "KILL", "USER", "app"]).await;
    let said = holder.finish().exits(0).stderr;
    assert!(!said.contains("hunter2") && !said.contains("not released"), "{said}");
    host.write("secret", "hunter2-new ");
    host.call("run x -w 1m --password-file secret true").exits(77).says("has a space");
}
