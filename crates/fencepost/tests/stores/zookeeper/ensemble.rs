//! Three servers, of which one fails.

use std::time::Duration;

use fencepost::{ErrorKind, Outcome};
use testkit::deployment::Deployment;
use testkit::proxy::Proxy;
use testkit::wait;
use testkit::zookeeper::{Ensemble, Options, url_of};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn locks_and_places_survive_the_loss_of_the_leader_or_a_follower() {
    let ensemble = Ensemble::launch(Options::new()).await;
    let lease = Duration::from_secs(30);
    for victim in ["leader", "follower"] {
        let (a, b) = (connect(&ensemble.url(), lease).await, connect(&ensemble.url(), lease).await);
        assert_eq!(findings(&a).await, [""; 0]);
        let guard = lock(&a, victim).await;
        let waiter = Waiter::for_mutex(&b, victim).await;

        let index =
            if victim == "leader" { ensemble.leader().await } else { ensemble.follower().await };
        ensemble.servers()[index].kill();
        let deadline = tokio::time::Instant::now() + guard.remaining();
        wait::until("a renewal after the failure", || async {
            guard.check().unwrap();
            tokio::time::Instant::now() + guard.remaining() > deadline + lease / 20
        })
        .await;
        assert!(is_busy(&b, victim).await);
        assert_eq!(findings(&a).await, ["servers"]);
        hand_over(guard, waiter).await.release().await.unwrap();
        ensemble.start().await;
    }
}

/// The follower goes on answering reads and pings, while the leader expires the session.
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn behind_a_follower_that_is_cut_off_a_guard_is_lost_before_a_rival_is_granted() {
    // Two ticks to a lease is the least that a server allows by default, and the hardest case.
    // A leader that nobody follows, as may happen at the start, waits for `initLimit` ticks.
    let options = Options::new().partitionable().config("tickTime=2000").config("initLimit=10");
    let ensemble = Ensemble::launch(options).await;
    let (follower, leader) = (ensemble.follower().await, ensemble.leader().await);
    let on = |index: usize| url_of(&[ensemble.addresses()[index]]);
    a_forgotten_key_is_not_replayed(&ensemble, follower, leader).await;

    let holder = connect(&on(follower), Duration::from_secs(4)).await;
    let rival = connect(&on(leader), LONG).await;
    let guard = lock(&holder, "/job").await;
    let waiter = Waiter::for_mutex(&rival, "/job").await;

    let link = Proxy::start(ensemble.addresses()[follower]);
    let _idle = connect(&url_of(&[link.address()]), Duration::from_secs(8)).await;

    ensemble.cut_off(follower);
    let next = waiter.granted().await;
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    // Heartbeats that the follower answered by itself would hide the cut from this client.
    wait::until("an idle client leaves the server", || async { link.open() == 0 }).await;
    assert_eq!(ensemble.servers()[follower].mode().await.as_deref(), Some("follower"));

    ensemble.heal();
    next.release().await.unwrap();
    lock(&holder, "/job").await.release().await.unwrap();
}

async fn a_forgotten_key_is_not_replayed(ensemble: &Ensemble, follower: usize, leader: usize) {
    let on = async |index: usize| connect(&url_of(&[ensemble.addresses()[index]]), LONG).await;
    let (behind, ahead) = (on(follower).await, on(leader).await);
    run_once(&behind, "order 7", 1).await.unwrap();
    ensemble.cut_off(follower);
    ahead.once("test", "order 7").forget().await.unwrap();
    let again = tokio::spawn(async move { run_once(&behind, "order 7", 2).await });
    wait::until("the follower has the read", || async {
        let waiting = ensemble.servers()[follower].counter("zk_outstanding_requests").await;
        waiting > 1 || again.is_finished()
    })
    .await;
    ensemble.heal();
    assert!(matches!(again.await.unwrap().unwrap(), Outcome::Ran(2)));
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn sessions_that_must_stay_local_are_refused_with_the_setting() {
    let ensemble = Ensemble::launch(Options::new().config("localSessionsEnabled=true")).await;
    let client = connect(&ensemble.url(), LONG).await;
    let error = wait::within("a refusal", client.mutex("/job").lock()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(error.to_string().contains("localSessionsUpgradingEnabled"), "{error}");
}
