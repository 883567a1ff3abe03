//! TLS with the certificates that ZooKeeper's guide makes.

use std::env;
use std::process::Command;

use fencepost::{Client, ErrorKind};
use testkit::tls::{Certificates, Oddity};
use testkit::zookeeper::{Options, Server};
use testkit::{process, wait};

use crate::steps::*;

#[tokio::test]
#[ignore = "needs zookeeper: run scripts/test"]
async fn odd_certificates_are_taken_and_no_provider_is_installed() {
    const URL: &str = "FENCEPOST_TEST_SECURE_URL";
    if let Ok(url) = env::var(URL) {
        use_everything(&url).await;
        return assert!(rustls::crypto::CryptoProvider::get_default().is_none());
    }
    let mut files = Certificates::generate();
    files.server_bundle = files.issue_odd(Oddity::Version1InChain).bundle;
    let server = Server::launch(Options::new().variant("newest").tls(&files)).await;
    let (ca, both) = (files.ca.display(), files.dir().join("client.pem"));
    let options = format!("ca={ca}&cert={0}&key={0}", both.display());
    let url = format!("zk://localhost:{}?{options}", server.secure_address().port());
    // The server loads its TLS code at the first handshake, which can take seconds.
    wait::until("TLS is served", || async { Client::connect(&url).await.is_ok() }).await;
    // A provider belongs to a whole process, so this test runs itself again in one of its own.
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--ignored", "zookeeper::tls::odd_certificates"]).env(URL, &url);
    assert!(process::run(&mut again).contains("1 passed"));

    let by_address = url.replace("localhost", "127.0.0.1");
    assert_error(&failure_of(&by_address).await, ErrorKind::Refused, "is for \"localhost\"");
    connect(&format!("{by_address}&verify=ca"), LONG).await;

    // From memory, which is enough to turn TLS on.
    let [ca, cert, key] = files.in_memory();
    let builder = Client::builder(url.split_once('?').unwrap().0).tls_identity(cert, key);
    let_go(lock(&builder.tls_roots(ca).connect().await.unwrap(), "job").await).await;
}
