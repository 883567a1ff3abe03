//! `rediss://` in each deployment.

use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use fencepost::{Client, ErrorKind};
use testkit::deployment::Deployment;
use testkit::process;
use testkit::redis::{Cluster, Layout, Options, Sentinel, Server};
use testkit::tls::Certificates;

use super::support::*;

in_both_layouts!(every_deployment_works_with_client_certificates_and_an_acl_user);

fn certificates() -> Arc<Certificates> {
    Arc::new(Certificates::generate())
}

async fn every_deployment_works_with_client_certificates_and_an_acl_user(layout: Layout) {
    let options = Options::new().tls(&certificates()).client_certificates();
    let options = options.user("app", "secret", "~* &* +@all -@admin -@dangerous +role");
    let (server, sentinel, cluster) = tokio::join!(
        Server::launch(options.clone()),
        Sentinel::launch(options.clone(), 1),
        Cluster::launch(options, 0),
    );
    for url in [server.url(), sentinel.url(), cluster.url()] {
        use_everything(&layout.url(&url)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_server_that_cannot_be_trusted_is_refused() {
    let (ours, theirs) = (certificates(), certificates());
    let server = Server::launch(Options::new().tls(&ours)).await;
    use_everything(&server.url().replace("127.0.0.1", "localhost")).await;

    let bare = format!("rediss://{}", server.address());
    for url in [format!("{bare}?ca={}", theirs.ca.display()), bare] {
        assert_error(&Client::connect(url).await.unwrap_err(), ErrorKind::Refused, "certificate");
    }

    let (cert, key) = ours.issue("other", &["other.invalid"]);
    let (cert, key) = (cert.to_str().unwrap(), key.to_str().unwrap());
    server.run(&["CONFIG", "SET", "tls-cert-file", cert, "tls-key-file", key]).await;
    let wrong_name = Client::connect(server.url()).await.unwrap_err();
    assert_error(&wrong_name, ErrorKind::Refused, "certificate");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_client_without_the_right_certificate_cannot_connect() {
    let (ours, theirs) = (certificates(), certificates());
    let server = Server::launch(Options::new().tls(&ours).client_certificates()).await;
    let anonymous = format!("rediss://{}?ca={}", server.address(), ours.ca.display());
    let (cert, key) = (theirs.client_cert.display(), theirs.client_key.display());
    for url in [format!("{anonymous}&cert={cert}&key={key}"), anonymous] {
        let error = Client::connect(url).await.unwrap_err();
        // The server's alert races with the reset of its socket.
        assert!(matches!(error.kind(), ErrorKind::Refused | ErrorKind::Unreachable), "{error:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn files_are_read_as_people_save_them() {
    let files = certificates();
    let server = Server::launch(Options::new().tls(&files).client_certificates()).await;
    let (other, ca) = (certificates(), files.dir().join("our roots.pem"));
    let roots = [&other.ca, &files.ca].map(|file| fs::read_to_string(file).unwrap()).concat();
    fs::write(&ca, format!("# Two roots\n{roots}").replace('\n', "\r\n")).unwrap();
    let both = files.dir().join("client.pem");
    let start = format!("rediss://{}?ca=", server.address());
    let (ca, both) = (ca.display(), both.display());
    assert!(
        !is_busy(&connect(&format!("{start}{ca}&cert={both}&key={both}"), LONG).await, "a").await
    );

    let (cert, key) = (files.client_cert.display(), files.client_key.display());
    let wrong_key = other.client_key.display();
    for (options, fault) in [
        (format!("{key}"), "certificate"),
        (format!("{ca}&cert={cert}&key={cert}"), "key"),
        (format!("{ca}&cert={cert}&key={wrong_key}"), "key"),
    ] {
        let error = Client::connect(format!("{start}{options}")).await.unwrap_err();
        assert_error(&error, ErrorKind::Invalid, fault);
    }
}

/// The roots are found through the environment, so this test runs itself again with its own.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn the_systems_roots_are_trusted_only_without_a_ca() {
    const URL: &str = "FENCEPOST_TEST_TRUSTED_URL";
    if let Ok(url) = env::var(URL) {
        let theirs = certificates();
        let error = Client::connect(format!("{url}?ca={}", theirs.ca.display())).await.unwrap_err();
        assert_error(&error, ErrorKind::Refused, "certificate");
        return use_everything(&url).await;
    }
    let files = certificates();
    let server = Server::launch(Options::new().tls(&files)).await;
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--ignored", "redis::tls::the_systems_roots_are_trusted_only_without_a_ca"]);
    again.env(URL, format!("rediss://{}", server.address())).env("SSL_CERT_FILE", &files.ca);
    assert!(process::run(&mut again).contains("1 passed"));
}
