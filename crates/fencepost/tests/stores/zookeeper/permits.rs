//! Several permits that are taken as one.

use futures_util::future::join_all;
use testkit::deployment::Deployment;
use testkit::proxy::{Direction, Proxies};
use testkit::wait;
use testkit::zookeeper::{Options, Server};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn permits_that_join_together_are_adjacent_also_when_the_reply_is_lost() {
    let server = Server::launch(Options::new()).await;
    let (link, session) = (Proxies::before(&server), server.session().await);
    let holder = connect(&server.url(), LONG).await;
    let all = holder.semaphore("/gpu", 30).acquire_many(30).await.unwrap();
    let url = link.url();
    let clients = join_all((0..4).map(|_| connect(&url, LONG))).await;

    link.swallow(Direction::Replies);
    let takers = clients.iter().map(|client| {
        let acquire = client.semaphore("/gpu", 30).acquire_many(20);
        tokio::spawn(async move { acquire.await?.release().await })
    });
    let takers: Vec<_> = takers.collect();
    let nodes = || async { session.list_children("/gpu").await.unwrap() };
    wait::until("all have joined", || async { nodes().await.len() == 110 }).await;
    link.heal();
    link.reset();

    let mut queue = nodes().await;
    queue.sort_by_key(|node| node[node.len() - 10..].to_owned());
    let runs = queue.chunk_by(|a, b| a[.."fp1-".len() + 16] == b[.."fp1-".len() + 16]);
    assert_eq!(runs.map(<[_]>::len).collect::<Vec<_>>(), [30, 20, 20, 20, 20]);
    all.release().await.unwrap();
    for taker in takers {
        wait::within("each has its turn", taker).await.unwrap().unwrap();
    }
    // The server removes the lock's own node soon after its last child.
    let left = session.list_children("/gpu").await;
    assert!(matches!(left.as_deref(), Ok([]) | Err(zookeeper_client::Error::NoNode)), "{left:?}");
}
