//! A server on Netty may answer a login before the request for a session that it came with.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use testkit::proxy::Proxy;
use testkit::wait;
use testkit::zookeeper::{Options, Server};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::steps::*;

const PASSWORD: &str = "secret";
/// Its length, the login's xid, no zxid and no error.
const LOGIN_REPLY: &[u8; 20] = b"\0\0\0\x10\xff\xff\xff\xfc\0\0\0\0\0\0\0\0\0\0\0\0";

/// Stands before a server, and makes that race certain.
struct Overtaker {
    link: Proxy,
    /// How many more logins are answered first.
    left: Arc<AtomicUsize>,
}

impl Overtaker {
    async fn before(server: &Server, count: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let link = Proxy::start(listener.local_addr().unwrap());
        let (left, server) = (Arc::new(AtomicUsize::new(count)), server.address());
        let shared = left.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server, shared.clone()));
            }
        });
        Self { link, left }
    }

    fn url(&self) -> String {
        format!("zk://app:{PASSWORD}@{}", self.link.address())
    }
}

async fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    left: Arc<AtomicUsize>,
) -> io::Result<()> {
    let mut first = [0; 1024];
    let size = client.peek(&mut first).await?;
    let has_login = String::from_utf8_lossy(&first[..size]).contains(PASSWORD);
    if has_login && left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
        client.write_all(LOGIN_REPLY).await?;
    }
    copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_login_that_is_answered_first_fails_no_connect_and_loses_no_lock() {
    let server = Server::launch(Options::new()).await;
    let overtaker = Overtaker::before(&server, usize::MAX).await;
    let client = connect(&overtaker.url(), LONG).await;
    let guard = lock(&client, "/job").await;
    assert!(overtaker.left.load(SeqCst) < usize::MAX);

    overtaker.left.store(2, SeqCst);
    overtaker.link.reset();
    wait::until("it has tried twice", || async { overtaker.left.load(SeqCst) == 0 }).await;
    // The directory is closed to all but the login, which the session has therefore sent again.
    assert!(is_busy(&client, "/job").await);
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn nor_does_it_fail_a_connect_where_the_server_demands_a_login() {
    let strict =
        Options::new().config("enforce.auth.enabled=true").config("enforce.auth.schemes=digest");
    let server = Server::launch(strict).await;
    let overtaker = Overtaker::before(&server, 3).await;
    let client = connect(&overtaker.url(), LONG).await;
    assert_eq!(overtaker.left.load(SeqCst), 0);
    lock(&client, "/job").await.release().await.unwrap();
}
