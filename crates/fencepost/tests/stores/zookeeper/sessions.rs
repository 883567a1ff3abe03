//! Tokens, deleted nodes, and sessions that the server ends or shortens.

use std::time::Duration;

use fencepost::ErrorKind;
use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::proxy::{Direction, Proxies, Proxy};
use testkit::wait;
use testkit::zookeeper::{Options, Server, url_of};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn the_token_is_the_nodes_czxid_and_deleting_the_node_is_a_loss() {
    let server = Server::launch(Options::new()).await;
    let (client, session) = (connect(&server.url(), SHORT).await, server.session().await);
    let guard = lock(&client, "/job").await;
    let [node] = &session.list_children("/job").await.unwrap()[..] else { panic!("not one node") };
    let node = format!("/job/{node}");
    let stat = session.check_stat(&node).await.unwrap().unwrap();
    assert_eq!(i64::from(guard.token()), stat.czxid);
    assert_ne!(stat.ephemeral_owner, 0);

    let other = lock(&client, "/other").await;
    session.delete(&node, None).await.unwrap();
    assert_eq!(wait::within("it is told", guard.lost()).await.kind(), ErrorKind::Lost);
    assert_renewed(&other).await;
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn after_its_session_expires_a_client_and_its_waiter_carry_on() {
    let server = Server::launch(Options::new()).await;
    let link = Proxies::before(&server);
    let (a, b) = (connect(&link.url(), SHORT).await, connect(&server.url(), LONG).await);
    let (lost, blocker) = (lock(&a, "/held").await, lock(&b, "/awaited").await);
    let waiter = Waiter::for_mutex(&a, "/awaited").await;

    link.cut();
    let rival = lock(&b, "/held").await;
    assert_eq!(lost.check().unwrap_err().kind(), ErrorKind::Lost);
    link.heal();

    assert_renewed(&hand_over(blocker, waiter).await).await;
    assert!(is_busy(&a, "/held").await);
    rival.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_lease_that_the_server_changes_is_shown_and_obeyed() {
    let limits = Options::new().config("minSessionTimeout=2000").config("maxSessionTimeout=4000");
    let server = Server::launch(limits).await;
    for (asked, given, setting) in [(60, 4, "maxSessionTimeout"), (1, 2, "minSessionTimeout")] {
        let client = connect(&server.url(), Duration::from_secs(asked)).await;
        assert_eq!(client.lease(), Duration::from_secs(given));
        let guard = lock(&client, setting).await;
        assert!(guard.remaining() <= client.lease() * 9 / 10);

        let diagnosis = client.diagnose().await.unwrap();
        assert!(diagnosis.server.starts_with("ZooKeeper 3."), "{diagnosis:?}");
        let names_it = |it: &fencepost::Finding| it.code == "lease" && it.remedy.contains(setting);
        assert!(diagnosis.findings.iter().any(names_it), "{diagnosis:?}");
    }
    assert_eq!(findings(&connect(&server.url(), SHORT).await).await, ["standalone"]);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_reconnect_that_shortens_the_session_loses_the_guard_and_the_lease_follows() {
    let server = Server::launch(Options::new()).await;
    let (client, idle) = (connect(&server.url(), LONG).await, connect(&server.url(), LONG).await);
    let guard = lock(&client, "/job").await;

    server.kill();
    server.configure(&format!("maxSessionTimeout={}", SHORT.as_millis()));
    server.start().await;
    assert_eq!(wait::within("it is told", guard.lost()).await.kind(), ErrorKind::Lost);
    drop(guard);
    for client in [client, idle] {
        let guard = lock(&client, "/job").await;
        assert_eq!(client.lease(), SHORT);
        assert!(guard.remaining() < SHORT);
    }
}

/// The first attempt's node is what the second finds, while the first has yet to hear "busy".
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn of_two_attempts_that_meet_at_a_free_lock_one_wins() {
    let server = Server::launch(Options::new()).await;
    let link = Proxy::start(server.address());
    let slow = connect(&url_of(&[link.address()]), LONG).await;
    let quick = connect(&server.url(), LONG).await;
    let guard = lock(&quick, "/job").await;

    link.hold(Direction::Replies);
    let first = tokio::spawn(async move { slow.mutex("/job").try_lock().await });
    wait::until("the first has a node", || async {
        quick.status("/job").await.unwrap().waiters.len() == 1
    })
    .await;
    guard.release().await.unwrap();
    let second = quick.mutex("/job").try_lock().await.unwrap();
    link.heal();
    let first = wait::within("the first ends", first).await.unwrap().unwrap();
    assert_eq!((first.is_some(), second.is_some()), (true, false));
}

/// A server cannot restart once it has logged the end of a session that had all of these.
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn locks_past_a_megabyte_of_paths_are_refused() {
    let server = Server::launch(Options::new()).await;
    let (client, name) = (connect(&server.url(), LONG).await, "é".repeat(250));
    let read = || client.rwlock(format!("{name}{}", fastrand::u8(..))).read();
    let mut outcomes = join_all((0..1500).map(|_| read())).await;
    for error in outcomes.extract_if(.., |outcome| outcome.is_err()).map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Store);
        assert!(error.to_string().contains("1000000 bytes"), "{error}");
    }
    assert!((600..650).contains(&outcomes.len()), "{} were granted", outcomes.len());
    for guard in outcomes.drain(..2) {
        guard.unwrap().release().await.unwrap();
    }
    let _fits_again = read().await.unwrap();
}
