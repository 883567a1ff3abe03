//! Logins: SASL, passwords that change, and a server on Netty, which may answer a login before the
//! request for a session that it came with.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fencepost::{Client, ErrorKind};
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

    let left = overtaker.left.load(SeqCst);
    overtaker.link.reset();
    wait::until("it has tried again", || async { overtaker.left.load(SeqCst) < left }).await;
    // The directory is closed to all but the login, which the session has therefore sent again.
    assert!(is_busy(&client, "/job").await);
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn nor_does_it_fail_a_connect_where_the_server_demands_a_login() {
    // The setting came with 3.7.
    let strict = Options::new()
        .variant("newest")
        .config("enforce.auth.enabled=true")
        .config("enforce.auth.schemes=digest");
    let server = Server::launch(strict).await;
    let overtaker = Overtaker::before(&server, 3).await;
    let client = connect(&overtaker.url(), LONG).await;
    assert_eq!(overtaker.left.load(SeqCst), 0);
    let guard = lock(&client, "/job").await;

    overtaker.left.store(3, SeqCst);
    overtaker.link.reset();
    assert!(is_busy(&client, "/job").await);
    guard.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn a_server_that_demands_sasl_takes_our_login_or_the_error_says_what_to_change() {
    let options = Options::new().variant("newest").sasl("app", PASSWORD);
    let server = Server::launch(options.config("sessionRequireClientSASLAuth=true")).await;
    let overtaker = Overtaker::before(&server, 0).await;
    let url = format!("{}?auth=sasl", overtaker.url());
    use_everything(&url).await;

    let client = connect(&url, LONG).await;
    let guard = lock(&client, "/job").await;
    overtaker.link.reset();
    assert!(is_busy(&client, "/job").await);
    guard.release().await.unwrap();

    assert_error(&failure_of(&overtaker.url()).await, ErrorKind::Refused, "auth=sasl");
    let error = failure_of(&url.replace(PASSWORD, "hunter2")).await;
    assert_error(&error, ErrorKind::Refused, "user and password");
    assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_digest_password_that_changes_leaves_the_client_its_own_nodes() {
    let server = Server::launch(Options::new()).await;
    let (link, asked) = (Proxy::start(server.address()), Arc::new(AtomicUsize::new(0)));
    let counter = asked.clone();
    let builder = Client::builder(format!("zk://{}", link.address())).lease(LONG);
    let builder = builder.credentials(move || {
        let password = format!("password-{}", counter.fetch_add(1, SeqCst));
        async { Ok::<_, io::Error>(("app".to_owned(), password)) }
    });
    let client = builder.connect().await.unwrap();
    run_once(&client, "order 7", 1).await.unwrap();

    let mut guards = Vec::new();
    for round in 1..4 {
        guards.push(lock(&client, &format!("job {round}")).await);
        link.reset();
        wait::until("it asks again", || async { asked.load(SeqCst) > round }).await;
        assert!(is_busy(&client, "job 1").await);
    }
    for guard in guards {
        guard.release().await.unwrap();
    }
    assert!(run_once(&client, "order 7", 2).await.unwrap().is_replayed());
    // To the server, a process that has only a newer password is someone else.
    let newcomer = connect(&format!("zk://app:password-2@{}", server.address()), LONG).await;
    assert_error(
        &run_once(&newcomer, "order 7", 3).await.unwrap_err(),
        ErrorKind::Refused,
        "setAcl",
    );
}
