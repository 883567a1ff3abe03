//! Servers that are frozen, slow or full.

use std::time::Duration;

use fencepost::{Client, ErrorKind, Guard};
use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::wait;
use testkit::zookeeper::{Ensemble, Options, Server};
use tokio::time::Instant;

use crate::steps::*;

/// Waits until renewals have made the guard valid beyond that time from now.
async fn outlasts(guard: &Guard, time: Duration) {
    let beyond = Instant::now() + time;
    wait::until("a new renewal", || async {
        guard.check().unwrap();
        Instant::now() + guard.remaining() > beyond
    })
    .await;
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn with_the_defaults_a_frozen_leader_or_follower_costs_no_lock() {
    let ensemble = Ensemble::launch(Options::new().stock_timing()).await;
    let clients = |index: usize| ensemble.servers()[index].counter("zk_num_alive_connections");
    let (follower, leader) = (ensemble.follower().await, ensemble.leader().await);
    let mut guards = Vec::new();
    // The question is a connection too.
    while join_all([0, 1, 2].map(clients)).await.iter().any(|count| *count < 3) {
        let client = Client::connect(ensemble.url()).await.unwrap();
        assert_eq!(client.lease(), Duration::from_secs(40));
        guards.push(lock(&client, &format!("job {}", guards.len())).await);
    }
    let waiter = Waiter::for_mutex(&Client::connect(ensemble.url()).await.unwrap(), "job 0").await;

    for victim in [follower, leader] {
        ensemble.start().await;
        ensemble.servers()[victim].process().pause();
        // A guard is valid for 21 s, and the frozen server is given up after 10.
        join_all(guards.iter().map(|guard| outlasts(guard, Duration::from_secs(31)))).await;
        // Nor does it hold up a client that starts now.
        for _ in 0..6 {
            Client::connect(ensemble.url()).await.unwrap();
        }
        ensemble.servers()[victim].kill();
    }
    hand_over(guards.swap_remove(0), waiter).await.release().await.unwrap();
}

/// To a client, that is what a slow disk looks like.
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn with_the_default_lease_answers_may_take_four_seconds() {
    let server = Server::launch(Options::new()).await;
    let link = Proxies::before(&server);
    let client = Client::connect(link.url()).await.unwrap();
    let (guard, connections) = (lock(&client, "/held").await, link.accepted());

    link.delay(Duration::from_secs(2));
    let (_other, ()) = tokio::join!(lock(&client, "/other"), outlasts(&guard, guard.remaining()));
    assert_eq!(link.accepted(), connections);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn at_the_connection_limit_a_holder_goes_on_and_a_caller_is_told_and_waits() {
    let server = Server::launch(Options::new().config("maxClientCnxns=2")).await;
    let admitted =
        || wait::until_some("a connection", || async { Client::connect(server.url()).await.ok() });
    let (holder, _other) = (admitted().await, admitted().await);
    let guard = lock(&holder, "/job").await;
    assert_error(&failure_of(&server.url()).await, ErrorKind::Unreachable, "maxClientCnxns");

    let caller = Client::builder(server.url()).connect_lazy().unwrap();
    let waiting = tokio::spawn(caller.mutex("/job").lock());
    assert_error(&caller.ping().await.unwrap_err(), ErrorKind::Unreachable, "maxClientCnxns");
    guard.release().await.unwrap();
    holder.close().await.unwrap();
    let _next = wait::within("the caller is let in", waiting).await.unwrap().unwrap();
}
