//! Sharing locks with real kazoo, and with recipes that we do not know.

use testkit::deployment::Deployment;
use testkit::process::Talker;
use testkit::wait;
use testkit::zookeeper::{Options, Server, kazoo};
use zookeeper_client::{Acls, CreateMode};

use super::scene::Scene;
use crate::steps::*;

const OURS: [&str; 4] = ["mutex", "write", "read", "permit"];

#[tokio::test]
#[ignore = "needs zookeeper and python3-kazoo: run scripts/test"]
async fn locks_are_shared_with_kazoo() {
    let server = Server::launch(Options::new()).await;
    let mut command = kazoo();
    command.arg(server.address().to_string());
    let python = Talker::spawn(command);
    python.expect("ready").await;
    let scene = Scene::new(server, python).await;

    for ours in OURS {
        for theirs in ["mutex", "write", "read", "election"] {
            scene.it_excludes_and_wakes_us(ours, theirs).await;
        }
        for theirs in ["mutex", "write", "read"] {
            if (ours, theirs) != ("read", "read") {
                scene.we_exclude_and_wake_it(ours, theirs).await;
            }
        }
    }
    scene.its_leader_keeps_out_ours("election", "python").await;

    let leadership = scene.client.election("/elected").campaign("rust").await.unwrap();
    scene.peer_waits("election", "/elected").await;
    drop(leadership);
    scene.peer_wakes_and_unlocks("election", "/elected").await;

    let _reader = scene.acquire("read", "/readers").await.unwrap();
    scene.peer_says("try read /readers", "held").await;

    let guard = lock(&scene.client, "/tokens").await;
    scene.peer_waits("mutex", "/tokens").await;
    let earlier = i64::from(guard.token());
    guard.release().await.unwrap();
    scene.peer.expect("held").await;
    let holder = scene.client.status("/tokens").await.unwrap().holders[0].token.unwrap();
    scene.peer_says("token mutex /tokens", &holder.to_string()).await;
    assert!(i64::from(holder) > earlier);

    scene.its_broken_holder_keeps_both_sides_out().await;
    scene.one_counter_loses_no_update().await;
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn any_ephemeral_sequential_node_is_a_writer_and_no_other_node_is() {
    let server = Server::launch(Options::new()).await;
    let (session, client) = (server.session().await, connect(&server.url(), LONG).await);
    let mode = |mode: CreateMode| mode.with_acls(Acls::anyone_all());
    let create = async |stem: &str, kind| {
        let (_, number) = session.create(stem, b"", &mode(kind)).await.unwrap();
        format!("{stem}{number}")
    };
    session.create("/job", b"", &mode(CreateMode::Persistent)).await.unwrap();
    create("/job/task-", CreateMode::PersistentSequential).await;
    session.create("/job/host-1700000000", b"", &mode(CreateMode::Ephemeral)).await.unwrap();
    let _nested = lock(&client, "/job/0000000001").await;
    assert!(client.status("/job").await.unwrap().holders.is_empty());
    assert!(!is_busy(&client, "/job").await);

    for stem in ["/job/x-72057594037927936-", "/job/"] {
        let node = create(stem, CreateMode::EphemeralSequential).await;
        assert!(is_busy(&client, "/job").await, "{node}");
        let reader = Waiter::queue(&client, "/job", client.rwlock("/job").read()).await;
        assert!(client.status("/job").await.unwrap().holders[0].foreign);
        session.delete(&node, None).await.unwrap();
        reader.granted().await.release().await.unwrap();
    }

    // A client that does not know that node holds beside it, and its baton proves nothing.
    let unknown = create("/job/x-", CreateMode::EphemeralSequential).await;
    let signature = format!("/job/fp1-{:032x}", 1);
    let blind = create(&format!("{signature}-lock-"), CreateMode::EphemeralSequential).await;
    let waiter = Waiter::for_mutex(&client, "/job").await;
    let is_watched = async |node: &str| server.watches().await.iter().any(|(it, _)| it == node);
    wait::until("it watches", || is_watched(&blind)).await;
    let (mut release, baton) = (session.new_multi_writer(), format!("{signature}-done"));
    release.add_create(&baton, b"", &mode(CreateMode::Persistent)).unwrap();
    release.add_delete(&baton, None).unwrap();
    release.add_delete(&blind, None).unwrap();
    release.commit().await.unwrap();
    wait::until("it watches the next", || async {
        assert!(waiter.is_waiting(), "it took the baton");
        is_watched(&unknown).await
    })
    .await;
    session.delete(&unknown, None).await.unwrap();
    waiter.granted().await.release().await.unwrap();
}
