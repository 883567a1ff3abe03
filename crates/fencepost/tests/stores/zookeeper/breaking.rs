//! The stand-in that keeps a broken holder's place.

use std::time::Instant;

use fencepost::ErrorKind;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::wait;
use testkit::zookeeper::{Options, Server};
use zookeeper_client::{Acls, CreateMode};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn the_place_is_kept_for_the_holders_lease_though_the_breaker_is_gone() {
    let server = Server::launch(Options::new()).await;
    let (link, rival) = (Proxies::before(&server), connect(&server.url(), LONG).await);
    let holder = connect(&link.url(), SHORT).await;
    let breaker = connect(&server.url(), LONG).await;
    let guard = lock(&holder, "/job").await;
    let waiter = Waiter::for_mutex(&rival, "/job").await;

    let start = Instant::now();
    link.cut();
    breaker.break_lock("/job", guard.token()).await.unwrap().unwrap();
    breaker.close().await.unwrap();
    let next = waiter.granted().await;
    assert!(start.elapsed() >= SHORT, "granted after {:?}", start.elapsed());
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    assert!(next.token() > guard.token());
}

/// The lease is long, so only the holder can have removed its stand-in.
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_holder_that_is_done_removes_its_stand_in() {
    let server = Server::launch(Options::new()).await;
    let url = format!("zk://app:secret@{}", server.address());
    let (holder, rival) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guards = [
        ("/mutex", lock(&holder, "/mutex").await),
        ("/permit", holder.semaphore("/permit", 2).acquire().await.unwrap()),
        ("/down", holder.rwlock("/down").write().await.unwrap().downgrade().await.unwrap()),
    ];
    for (path, guard) in guards {
        let waiter = Waiter::for_mutex(&rival, path).await;
        // A second break finds the stand-in, and leaves it.
        for _ in 0..2 {
            rival.break_lock(path, guard.token()).await.unwrap().unwrap();
        }
        let holders = rival.status(path).await.unwrap().holders;
        assert!(matches!(&holders[..], [it] if it.broken && it.token == Some(guard.token())));
        assert!(waiter.is_waiting(), "{path}");
        assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
        waiter.granted().await.release().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn the_servers_longest_session_stands_for_a_lease_that_is_not_told() {
    let longest = format!("maxSessionTimeout={}", SHORT.as_millis());
    let server = Server::launch(Options::new().config(&longest)).await;
    let (session, client) = (server.session().await, connect(&server.url(), SHORT).await);
    let hold = async |path: &str, data: &str| {
        let mode = |mode: CreateMode| mode.with_acls(Acls::anyone_all());
        session.mkdir(path, &mode(CreateMode::Persistent)).await.unwrap();
        let stem = format!("{path}/fp1-{:032x}-lock-", 1);
        let mode = mode(CreateMode::PersistentSequential);
        session.create(&stem, data.as_bytes(), &mode).await.unwrap();
    };
    hold("/untold", r#"{"host":"web-1","pid":41}"#).await;
    hold("/longer", r#"{"host":"web-1","pid":41,"lease_ms":60000}"#).await;

    let error = client.force_break("/longer").await.unwrap_err();
    assert_error(&error, ErrorKind::Refused, "maxSessionTimeout");
    assert!(!client.status("/longer").await.unwrap().holders[0].broken);

    let start = Instant::now();
    client.force_break("/untold").await.unwrap();
    let _guard = wait::within("it is granted", client.mutex("/untold").lock()).await.unwrap();
    assert!(start.elapsed() >= SHORT, "granted after {:?}", start.elapsed());
}
