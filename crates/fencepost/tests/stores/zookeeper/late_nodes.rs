//! A create that was given up, and reaches the leader after all.

use std::net::SocketAddr;
use std::time::Duration;

use fencepost::{Client, ErrorKind};
use futures_util::FutureExt;
use testkit::deployment::Deployment;
use testkit::proxy::{Direction, Proxies};
use testkit::wait;
use testkit::zookeeper::{Options, Server, url_of};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use zookeeper_client::{self as zk, Acls, CreateMode};

use crate::steps::*;

/// A ticket's create, up to the number. It goes on if told to, and otherwise the connection ends.
type Create = (String, oneshot::Sender<()>);

/// A client whose creates the test decides on.
async fn intercepted(server: &Server) -> (Client, mpsc::UnboundedReceiver<Create>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, server) = (url_of(&[listener.local_addr().unwrap()]), server.address());
    let (creates, received) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server, creates.clone()));
        }
    });
    (connect(&url, LONG).await, received)
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    creates: mpsc::UnboundedSender<Create>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    let forward = async {
        loop {
            let length = requests.read_u32().await?;
            let mut request = vec![0; length as usize];
            requests.read_exact(&mut request).await?;
            let text = String::from_utf8_lossy(&request);
            if let (Some(start), Some(end)) = (text.find("/job/fp1-"), text.find("-lock-\0")) {
                let (pass, passed) = oneshot::channel();
                creates.send((format!("{}-lock-", &text[start..end]), pass)).unwrap();
                passed.await.map_err(io::Error::other)?;
            }
            to_server.write_all(&[&length.to_be_bytes(), &request[..]].concat()).await?;
        }
    };
    tokio::select! {
        outcome = forward => outcome,
        outcome = io::copy(&mut replies, &mut to_client) => outcome.map(drop),
    }
}

/// Drops the first create, and gives the second, which follows the search for the first.
async fn resent(creates: &mut mpsc::UnboundedReceiver<Create>) -> Create {
    drop(wait::within("a create", creates.recv()).await);
    wait::within("it is sent again", creates.recv()).await.unwrap()
}

/// As a follower that was cut off would forward it.
async fn create_late(session: &zk::Client, stem: &str) {
    let mode = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
    session.create(stem, &[], &mode).await.unwrap();
}

async fn server_with_directory() -> (Server, zk::Client) {
    let server = Server::launch(Options::new()).await;
    let session = server.session().await;
    session.mkdir("/job", &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
    (server, session)
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_ticket_does_not_hold_by_a_late_node_ahead_of_its_own() {
    let (server, session) = server_with_directory().await;
    let (client, mut creates) = intercepted(&server).await;
    let mut second = tokio::spawn(client.mutex("/job").lock());
    let (stem, pass) = resent(&mut creates).await;
    create_late(&session, &stem).await;
    let first = Waiter::for_mutex(&connect(&server.url(), LONG).await, "/job").await;
    pass.send(()).unwrap();

    let first = tokio::select! {
        guard = &mut second => panic!("it has passed a lower token: {guard:?}"),
        first = first.granted() => first,
    };
    assert_eq!(session.list_children("/job").await.unwrap().len(), 2);
    let token = first.token();
    first.release().await.unwrap();
    assert!(wait::within("it is granted", second).await.unwrap().unwrap().token() > token);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_late_node_behind_a_holder_is_removed_and_admits_nobody() {
    let (server, session) = server_with_directory().await;
    let (client, mut creates) = intercepted(&server).await;
    let acquire = tokio::spawn(client.mutex("/job").lock());
    let (stem, pass) = resent(&mut creates).await;
    pass.send(()).unwrap();
    let guard = wait::within("it is granted", acquire).await.unwrap().unwrap();
    create_late(&session, &stem).await;
    wait::until("only the holder is left", || async {
        session.list_children("/job").await.unwrap().len() == 1
    })
    .await;

    // Whoever waited behind another late node would take the marker for its own turn.
    let (_, marker) = session.check_and_watch_stat(&stem.replace("-lock-", "-done")).await.unwrap();
    let next = tokio::spawn(client.mutex("/job").lock());
    wait::within("a create", creates.recv()).await.unwrap().1.send(()).unwrap();
    wait::until("it waits", || async { client.status("/job").await.unwrap().waiters.len() == 1 })
        .await;
    guard.release().await.unwrap();
    let _next = wait::within("the next is granted", next).await.unwrap().unwrap();
    session.sync("/").await.unwrap();
    assert_eq!(marker.changed().now_or_never(), None);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_node_that_is_created_after_its_ticket_has_left_is_removed() {
    let server = Server::launch(Options::new()).await;
    let (link, session) = (Proxies::before(&server), server.session().await);
    let client = connect(&link.url(), LONG).await;
    let _first = lock(&client, "/job").await;
    let first = session.list_children("/job").await.unwrap().remove(0);

    link.swallow(Direction::Requests);
    let lost = client.mutex("/job").lock().timeout(Duration::from_millis(100)).await;
    assert_eq!(lost.unwrap_err().kind(), ErrorKind::Unreachable);
    link.heal();
    link.reset();
    // Its search for the node goes out before this.
    let _other = lock(&client, "/other").await;

    // The same client, and the next serial.
    create_late(&session, &format!("/job/{}{:016x}-lock-", &first[.."fp1-".len() + 16], 2)).await;
    wait::until("only the holder is left", || async {
        session.list_children("/job").await.unwrap() == [first.as_str()]
    })
    .await;
}
