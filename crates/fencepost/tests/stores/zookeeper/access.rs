//! Chroots, credentials, TLS, and paths that the server cannot take.

use fencepost::{Client, ErrorKind};
use testkit::deployment::Deployment;
use testkit::proxy::Proxy;
use testkit::tls::Certificates;
use testkit::zookeeper::{Options, Server, url_of};
use testkit::{process, wait};
use zookeeper_client::{self as zk, Acls, CreateMode};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_chroot_must_exist_and_keeps_everything_inside() {
    let server = Server::launch(Options::new()).await;
    // A server that is down does not keep the client from the next.
    let url = format!(" {}/app/ ", url_of(&[process::free_address(), server.address()]));
    assert_error(&failure_of(&url).await, ErrorKind::Invalid, "chroot \"/app\" does not exist");

    let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
    server.session().await.create("/app", &[], &open).await.unwrap();
    use_everything(&url).await;
    let _guard = lock(&connect(&url, LONG).await, "/job").await;
    assert!(is_busy(&connect(&server.url(), LONG).await, "/app/job").await);
    let nodes = server.nodes().await;
    assert!(nodes.iter().all(|node| node.starts_with("/app")), "{nodes:?}");
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn two_servers_that_stand_alone_are_refused_but_two_names_of_one_are_not() {
    let (a, b) = tokio::join!(Server::launch(Options::new()), Server::launch(Options::new()));
    // Which server a session reaches is left to chance.
    for _ in 0..50 {
        let error = failure_of(&url_of(&[a.address(), b.address()])).await;
        assert_error(&error, ErrorKind::Invalid, "not one ensemble");
    }
    let alias = Proxy::start(a.address());
    use_everything(&url_of(&[a.address(), alias.address()])).await;
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_digest_login_closes_its_nodes_to_others() {
    let server = Server::launch(Options::new()).await;
    let login = |password: &str| format!("zk://app:{password}@{}", server.address());
    use_everything(&login("p%40ss:word")).await;

    let _guard = lock(&connect(&login("p%40ss:word"), LONG).await, "/job").await;
    assert_eq!(server.session().await.list_children("/job").await, Err(zk::Error::NoAuth));
    for url in [login("hunter2"), server.url()] {
        let error = connect(&url, LONG).await.mutex("/job").lock().await.unwrap_err();
        assert_error(&error, ErrorKind::Refused, "user and password");
        assert_error(&error, ErrorKind::Refused, "belongs to another login");
        assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        assert!(findings(&connect(&url, LONG).await).await.contains(&"rights"));
    }

    let open = connect(&format!("{}?acl=open", login("other")), LONG).await;
    let _guard = lock(&open, "/shared").await;
    assert!(is_busy(&connect(&server.url(), LONG).await, "/shared").await);
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn an_onlooker_leaves_no_node_that_would_shut_out_the_application() {
    // With the usual sweep, an empty container stays for a minute.
    let server = Server::launch(Options::new().production()).await;
    let application = connect(&server.url(), LONG).await;
    let _guard = lock(&application, "/job").await;
    let before = server.nodes().await;

    let operator = connect(&format!("zk://operator:secret@{}", server.address()), LONG).await;
    assert!(operator.status("/job").await.unwrap().holders[0].age.is_some());
    assert_eq!(operator.list("").await.unwrap().len(), 1);
    assert_eq!(server.nodes().await, before);
    run_once(&application, "order 7", 1).await.unwrap();
}

/// The system's roots come from the environment, so this runs itself again with another.
#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn a_named_authority_is_the_only_one_trusted() {
    const URL: &str = "FENCEPOST_TEST_URL";
    if let Ok(url) = std::env::var(URL) {
        // The server loads its TLS code at the first handshake, which can take seconds.
        wait::until("the system's root is trusted", || async {
            Client::connect(&url).await.is_ok()
        })
        .await;
        let named = Certificates::generate();
        let error = failure_of(&format!("{url}&ca={}", named.ca.display())).await;
        return assert_error(&error, ErrorKind::Refused, "certificate");
    }
    let system = Certificates::generate();
    let server = Server::launch(Options::new().variant("newest").tls(&system)).await;
    let (cert, key) = (system.client_cert.display(), system.client_key.display());
    let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--ignored", "zookeeper::access::a_named_authority_is_the_only_one_trusted"]);
    again.env(URL, format!("zk://{}?cert={cert}&key={key}", server.secure_address()));
    let output = again.env("SSL_CERT_FILE", &system.ca).output().await.unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

#[tokio::test]
#[ignore = "needs maven: run scripts/test"]
async fn tls_checks_both_sides() {
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let server = Server::launch(Options::new().variant("newest").tls(&ours)).await;
    let url = |authority: &Certificates, identity: &Certificates| {
        let (cert, key) = (identity.client_cert.display(), identity.client_key.display());
        let (address, ca) = (server.secure_address(), authority.ca.display());
        format!("zk://{address}?ca={ca}&cert={cert}&key={key}")
    };
    // The server loads its TLS code at the first handshake, which can take seconds.
    wait::until("TLS is served", || async { Client::connect(url(&ours, &ours)).await.is_ok() })
        .await;
    use_everything(&url(&ours, &ours)).await;
    assert_error(&failure_of(&url(&theirs, &ours)).await, ErrorKind::Refused, "certificate");
    assert_error(&failure_of(&url(&ours, &theirs)).await, ErrorKind::Refused, "TLS");
    let plain = format!("zk://{}", server.secure_address());
    assert_error(&failure_of(&plain).await, ErrorKind::Unreachable, "tls option");
}

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn a_path_that_cannot_be_a_lock_is_refused_before_anything_is_stored() {
    let server = Server::launch(Options::new()).await;
    let client = connect(&server.url(), LONG).await;
    for (path, cause) in [
        ("/", "end with '/'"),
        ("/a/", "end with '/'"),
        ("/a//b", "\"//\""),
        ("/a/../b", "\"..\""),
        ("/a\u{1}", "cannot contain"),
        ("/🔒", "cannot contain"),
        ("/zookeeper/quota", "reserved"),
        ("/fencepost/locks/a", "reserved"),
        ("/a/lock-0000000001", "taken for a holder"),
    ] {
        assert_error(&client.mutex(path).lock().await.unwrap_err(), ErrorKind::Invalid, cause);
    }
    assert_eq!(server.nodes().await, [""; 0]);
}
