//! What locks cost the server, by counts that do not vary.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::wait;
use testkit::zookeeper::{Options, Server};
use zookeeper_client::{Acls, CreateMode};

use crate::steps::*;

const WAITERS: usize = 100;
/// The watches that creations and deletions have fired, and those on directories.
const FIRED: [&str; 3] = [
    "zk_sum_node_created_watch_count",
    "zk_sum_node_deleted_watch_count",
    "zk_sum_node_children_watch_count",
];

async fn fired(server: &Server) -> u64 {
    join_all(FIRED.map(|name| server.counter(name))).await.iter().sum()
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_release_wakes_one_of_a_hundred_waiters() {
    // Always on the system's server, since 3.5 does not count the watches that fire.
    let server = Server::launch(Options::default()).await;
    let mut guard = lock(&connect(&server.url(), LONG).await, "/herd").await;
    let mut waiters = Vec::new();
    let onlooker = connect(&server.url(), LONG).await;
    for _ in 0..WAITERS {
        let acquire = connect(&server.url(), LONG).await.mutex("/herd").lock();
        waiters.push(Waiter::queue(&onlooker, "/herd", acquire).await);
    }
    // Each watches the node ahead, that node's release marker, and its own node.
    wait::until("all watch", || async {
        server.counter("zk_watch_count").await == 3 * WAITERS as u64
    })
    .await;
    let watches = server.watches().await;
    assert!(watches.iter().all(|(_, sessions)| *sessions <= 2), "a herd: {watches:?}");

    // A holder that found the lock free only deletes its node. The next makes a marker too.
    for events in [1, 2] {
        let before = fired(&server).await;
        guard = hand_over(guard, waiters.remove(0)).await;
        assert_eq!(fired(&server).await - before, events);
    }
    assert!(waiters.iter().all(Waiter::is_waiting));
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_free_lock_costs_two_round_trips_and_a_replay_one() {
    let server = Server::launch(Options::new()).await;
    let link = Proxies::before(&server);
    let client = connect(&link.url(), LONG).await;
    run_once(&client, "order 7", 1).await.unwrap();
    // These keep the parents from the test server's quick sweep.
    let _siblings = (lock(&client, "/orders/0").await, lock(&client, "order 0").await);
    // With this latency, requests that are sent together reach the proxy before any reply does.
    link.delay(Duration::from_millis(100));

    for name in ["/orders/1", "/orders/2", "order 3"] {
        let before = link.round_trips();
        lock(&client, name).await.release().await.unwrap();
        assert_eq!(link.round_trips() - before, 2, "{name}");
    }
    let before = link.round_trips();
    assert!(run_once(&client, "order 7", 2).await.unwrap().is_replayed());
    assert_eq!(link.round_trips() - before, 1);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn one_off_names_leave_no_node() {
    let server = Server::launch(Options::new()).await;
    let client = connect(&server.url(), LONG).await;
    for order in 0..100 {
        for name in [format!("/order_{order}"), format!("/a/{order}/b"), format!("order {order}")] {
            lock(&client, &name).await.release().await.unwrap();
        }
    }
    wait::until("the server sweeps them", || async { server.nodes().await.is_empty() }).await;
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_list_reads_the_nodes_of_others_in_bulk() {
    const NODES: u64 = 3000;
    let server = Server::launch(Options::new()).await;
    let (session, client) = (server.session().await, connect(&server.url(), LONG).await);
    let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
    session.mkdir("/other", &open).await.unwrap();
    let mut writer = session.new_multi_writer();
    (0..NODES).for_each(|node| writer.add_create(&format!("/other/{node}"), &[], &open).unwrap());
    writer.commit().await.unwrap();
    let _guard = lock(&client, "/other/7/job").await;

    let before = server.counter("zk_packets_received").await;
    let [lock] = &client.list("").await.unwrap()[..] else { panic!("not one lock") };
    assert_eq!(&*lock.name, "/other/7/job");
    let requests = server.counter("zk_packets_received").await - before;
    let has_bulk_reads = client.diagnose().await.unwrap().server != "ZooKeeper 3.5.8";
    assert_eq!(requests < NODES / 30, has_bulk_reads, "{requests} requests");
}
