//! What is stored today stays readable, and what a later version stores is refused.

use fencepost::{ErrorKind, Mode, Outcome, Participant};
use testkit::deployment::Deployment;
use testkit::zookeeper::{Options, Server};
use zookeeper_client::{self as zk, Acls, CreateMode};

use crate::steps::*;

/// Creates a node as a sequential one would be, so that its directory's numbers go on after it.
async fn store(session: &zk::Client, path: &str, data: &str) {
    let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
    session.mkdir(path.rsplit_once('/').unwrap().0, &open).await.unwrap();
    session.create(path, data.as_bytes(), &open).await.unwrap();
}

/// The sample is a path and its data on each line.
#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn format_1_is_read_and_carried_on() {
    let server = Server::launch(Options::new()).await;
    let session = server.session().await;
    for line in include_str!("../../fixtures/zookeeper-v1.jsonl").lines() {
        let (path, data): (String, String) = serde_json::from_str(line).unwrap();
        store(&session, &path, &data).await;
    }
    let client = connect(&server.url(), LONG).await;
    let [config, exports, stock] = &client.list("").await.unwrap()[..] else {
        panic!("not three locks")
    };
    let modes = |side: &[Participant]| side.iter().map(|it| it.mode).collect::<Vec<_>>();
    assert_eq!((&*config.name, modes(&config.holders)), ("/shop/config", vec![Mode::Shared; 2]));
    assert_eq!(config.holders[0].token.map(i64::from), Some(77));
    assert_eq!(config.waiters[0].label.as_deref(), Some("reload"));
    assert_eq!(modes(&exports.holders), [Mode::Permit]);
    let [holder] = &stock.holders[..] else { panic!("{stock:?}") };
    assert_eq!((holder.host.as_deref(), holder.pid), (Some("web-1"), Some(41)));
    assert_eq!((holder.label.as_deref(), holder.foreign), (Some("checkout"), false));

    let waiter = Waiter::for_mutex(&client, "stock/42").await;
    client.force_break("stock/42").now().await.unwrap();
    assert!(Some(waiter.granted().await.token()) > holder.token);
    let second = client.semaphore("exports", 2).try_acquire().await.unwrap();
    assert!(second.is_some());
    assert!(client.semaphore("exports", 2).try_acquire().await.unwrap().is_none());
    assert!(matches!(run_once(&client, "order 7", 2).await.unwrap(), Outcome::Replayed(1500)));
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_newer_format_is_refused_and_kept() {
    let server = Server::launch(Options::new()).await;
    let (session, client) = (server.session().await, connect(&server.url(), LONG).await);
    let newer = format!("fp2-{:032x}-whatever", 1);
    store(&session, &format!("/job/{newer}"), "").await;
    for error in [client.mutex("/job").lock().await.err(), client.status("/job").await.err()] {
        assert_error(&error.unwrap(), ErrorKind::Incompatible, "format version 2");
    }
    assert_eq!(session.list_children("/job").await.unwrap(), [newer]);
    let _guard = lock(&client, "/other").await;
    let listed: Vec<_> = client.list("").await.unwrap().into_iter().map(|it| it.name).collect();
    assert_eq!(listed, ["/other"]);

    run_once(&client, "order 7", 1).await.unwrap();
    let is_record = |it: &String| it.starts_with("/fencepost/records/") && it.contains(":once:");
    let record = server.nodes().await.into_iter().find(is_record).unwrap();
    session.set_data(&record, b"2 who knows\n", None).await.unwrap();
    let error = run_once(&client, "order 7", 2).await.unwrap_err();
    assert_error(&error, ErrorKind::Incompatible, "format version 2");
}
