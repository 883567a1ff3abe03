//! Servers that are full, slow, or not what the URL says.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencepost::{Client, ErrorKind};
use redis::aio::MultiplexedConnection;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Options, Server};
use testkit::tls::Certificates;
use testkit::wait;

use super::support::*;

/// Over a connection that is open already, since a full server takes no other.
async fn run(admin: &mut MultiplexedConnection, words: &[&str]) {
    redis::Cmd::new().arg(words).exec_async(admin).await.unwrap();
}

/// With a password, the server's complaint comes as the reply to `AUTH`, and is no refusal.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_full_server_is_named_and_waited_for() {
    for options in [Options::new(), Options::new().user("app", "secret", "~* &* +@all")] {
        let server = Server::launch(options).await;
        let mut admin = server.connection().await.unwrap();
        run(&mut admin, &["CONFIG", "SET", "maxclients", "1"]).await;
        assert_error(&failure_of(&server.url()).await, ErrorKind::Unreachable, "maxclients");

        let client = Client::builder(server.url()).connect_lazy().unwrap();
        let waiting = tokio::spawn(client.mutex("job").lock());
        outage(&client, "other", "max number of clients").await;
        run(&mut admin, &["CONFIG", "SET", "maxclients", "100"]).await;
        wait::within("the grant", waiting).await.unwrap().unwrap().release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_holder_releases_over_whichever_connection_it_has_left() {
    let server = Server::launch(Options::new()).await;
    let client = connect(&server.url(), LONG).await;
    let guard = lock(&client, "job").await;
    let before: String = server.call(&["CLIENT", "LIST"]).await;
    client.status("job").await.unwrap();

    let mut admin = server.connection().await.unwrap();
    run(&mut admin, &["CONFIG", "SET", "maxclients", "1"]).await;
    for line in before.lines().filter(|line| line.contains("user=default")) {
        run(&mut admin, &["CLIENT", "KILL", "ID", line.split(['=', ' ']).nth(1).unwrap()]).await;
    }
    guard.release().await.unwrap();
    assert!(client.status("job").await.unwrap().holders.is_empty());
    outage(&client, "job", "maxclients").await;
}

/// The server has not seen the scripts, and is new enough to need checking.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_server_that_takes_over_three_seconds_to_answer_keeps_a_lock_at_the_default_lease() {
    let server = Server::launch(Options::new().user("app", "secret", "~* &* +@all")).await;
    let proxies = Proxies::before(&server);
    proxies.delay(Duration::from_millis(1600));
    let client = Client::connect(proxies.url()).await.unwrap();
    let guard = lock(&client, "job").await;
    let end = guard.remaining() + Duration::from_secs(1);
    assert!(tokio::time::timeout(end, guard.lost()).await.is_err(), "{:?}", guard.check());
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn the_wrong_scheme_for_a_port_is_named() {
    let files = Arc::new(Certificates::generate());
    let (plain, secure) =
        tokio::join!(Server::launch(Options::new()), Server::launch(Options::new().tls(&files)));
    for form in ["", "+cluster", "+sentinel"] {
        let path = if form == "+sentinel" { "/main" } else { "" };
        let error = failure_of(&format!("redis{form}://{}{path}", secure.address())).await;
        assert_error(&error, ErrorKind::Unreachable, "write rediss://");
    }
    let url = format!("rediss://{}?ca={}", plain.address(), files.ca.display());
    assert_error(&failure_of(&url).await, ErrorKind::Invalid, "does not serve TLS");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn each_new_connection_asks_for_the_password_while_the_old_ones_keep_the_locks() {
    let server = Server::launch(Options::new().user("app", "first", "~* &* +@all")).await;
    let password = Arc::new(Mutex::new("first"));
    let current = password.clone();
    let client = Client::builder(format!("redis://{}", server.address()))
        .lease(SHORT)
        .credentials(move || {
            let password = *current.lock().unwrap();
            async move { anyhow::Ok(("app".to_owned(), password.to_owned())) }
        })
        .connect()
        .await
        .unwrap();
    let guard = lock(&client, "job").await;
    // The connection for renewals is refused, and another stands in.
    server.run(&["ACL", "SETUSER", "app", "resetpass", ">second"]).await;
    assert_renewed(&guard).await;

    *password.lock().unwrap() = "second";
    server.run(&["CLIENT", "KILL", "USER", "app"]).await;
    guard.release().await.unwrap();
}
