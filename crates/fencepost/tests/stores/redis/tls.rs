//! `rediss://` in each deployment.

use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use fencepost::{Client, ErrorKind};
use testkit::deployment::Deployment;
use testkit::process;
use testkit::redis::{Cluster, Layout, Options, Sentinel, Server};
use testkit::tls::{Certificates, Oddity};

use super::support::*;

in_both_layouts!(every_deployment_works_with_client_certificates_and_an_acl_user);

fn certificates() -> Arc<Certificates> {
    Arc::new(Certificates::generate())
}

async fn every_deployment_works_with_client_certificates_and_an_acl_user(layout: Layout) {
    let options = Options::new().tls(&certificates()).client_certificates();
    let options =
        options.user("app", "secret", "~* &* +@all -@admin -@dangerous +role +cluster|slots");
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
    server.add_config(&format!("tls-cert-file {cert:?}\ntls-key-file {key:?}"));
    server.restart().await;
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
        assert_error(&error, ErrorKind::Refused, "client certificate");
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

/// Every store has the same verifier, and Redis changes its certificate quickest.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn certificates_are_judged_as_openssl_does() {
    let files = certificates();
    let server = Server::launch(Options::new().tls(&files)).await;
    let untrusted = Some("not from an authority that is trusted");
    let flawed = [
        (Oddity::Expired, Some("has expired: renew")),
        (Oddity::WrongSignature, untrusted),
        (Oddity::SignedByLeaf, untrusted),
        (Oddity::SignedByTrustedLeaf, untrusted),
        (Oddity::OutsideConstraint, untrusted),
        (Oddity::OtherAlternativeName, Some("is for \"other.invalid\", not for \"localhost\"")),
        (Oddity::ClientUsage, Some("not meant for a server")),
        (Oddity::Revoked, Some("revoked")),
        (Oddity::RevokedLater, Some("has been revoked")),
        (Oddity::RevokedIntermediate, Some("has been revoked")),
        (Oddity::ExpiredList, Some("fetch a new one")),
    ];
    let (bare, strangers) =
        (format!("rediss://localhost:{}", server.address().port()), certificates());
    for (oddity, flaw) in Oddity::VALID.map(|oddity| (oddity, None)).into_iter().chain(flawed) {
        let issued = files.issue_odd(oddity);
        fs::copy(&issued.cert, &files.server_cert).unwrap();
        fs::copy(&issued.key, &files.server_key).unwrap();
        let url = format!("{bare}?ca={}", issued.root.display());
        for version in ["TLSv1.2", "TLSv1.3"] {
            // Any change to its TLS makes the server read the files again.
            server.run(&["CONFIG", "SET", "tls-protocols", version]).await;
            match (Client::connect(&url).await, flaw) {
                (Err(error), Some(words)) => assert_error(&error, ErrorKind::Refused, words),
                (outcome, _) => {
                    assert!(outcome.is_ok() && flaw.is_none(), "{oddity:?}: {outcome:?}")
                }
            }
        }
        let error = Client::connect(format!("{bare}?ca={}", strangers.ca.display())).await;
        assert_error(&error.unwrap_err(), ErrorKind::Refused, "certificate");
        let by_address = url.replace("localhost", "127.0.0.1");
        assert_eq!(Client::connect(&by_address).await.unwrap_err().kind(), ErrorKind::Refused);
        if flaw.is_none() {
            connect(&format!("{by_address}&verify=ca"), LONG).await;
        }
        connect(&format!("{bare}?verify=none"), LONG).await;
    }
    assert!(
        Client::connect(format!("{bare}?verify=ca"))
            .await
            .is_err_and(|it| it.kind() == ErrorKind::Invalid)
    );
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_client_certificate_may_be_of_version_1() {
    let files = certificates();
    let server = Server::launch(Options::new().tls(&files).client_certificates()).await;
    let both = files.issue_odd(Oddity::Version1).bundle;
    let (ca, both) = (files.ca.display(), both.display());
    connect(&format!("rediss://{}?ca={ca}&cert={both}&key={both}", server.address()), LONG).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn certificates_may_come_from_memory() {
    let files = certificates();
    let server = Server::launch(Options::new().tls(&files).client_certificates()).await;
    let ([ca, cert, key], [other, ..]) = (files.in_memory(), certificates().in_memory());
    let builder = |url: String| Client::builder(url).tls_identity(&cert, &key);
    let client = builder(format!("rediss://{}", server.address())).tls_roots(&ca).connect().await;
    assert!(!is_busy(&client.unwrap(), "job").await);

    let in_place_of_the_urls = builder(server.url()).tls_roots(other).connect().await;
    assert_error(&in_place_of_the_urls.unwrap_err(), ErrorKind::Refused, "certificate");
    let plain = builder(format!("redis://{}", server.address())).connect_lazy();
    assert_error(&plain.unwrap_err(), ErrorKind::Invalid, "rediss");
    let garbled = builder(server.url()).tls_roots(&key).connect_lazy();
    assert_error(&garbled.unwrap_err(), ErrorKind::Invalid, "the text given");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_blocking_client_takes_its_certificates_and_login_from_memory() {
    let files = certificates();
    let options = Options::new().tls(&files).client_certificates();
    let server = Server::launch(options.user("app", "secret", "~* &* +@all")).await;
    let [ca, cert, key] = files.in_memory();
    let builder = fencepost::blocking::Client::builder(format!("rediss://{}", server.address()))
        .credentials(|| anyhow::Ok(("app", "secret")))
        .command("report");
    let client = builder.tls_roots(ca).tls_identity(cert, key).connect().unwrap();
    let status = client.mutex("job").lock().run(|_| client.status("job")).unwrap();
    assert_eq!(status.holders[0].command.as_deref(), Some("report"));
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn files_are_read_again_for_a_new_connection() {
    let (files, others) = (certificates(), certificates());
    let server = Server::launch(Options::new().tls(&files)).await;
    let ca = others.dir().join("roots.pem");
    fs::copy(&others.ca, &ca).unwrap();
    let url = format!("rediss://{}?ca={}", server.address(), ca.display());
    let [client, late] = [(); 2].map(|()| Client::builder(&url).connect_lazy().unwrap());
    assert_error(&client.ping().await.unwrap_err(), ErrorKind::Refused, "certificate");
    fs::copy(&files.ca, &ca).unwrap();
    testkit::wait::until("it is trusted", || async { client.ping().await.is_ok() }).await;

    // A file that is half written changes nothing, either way.
    fs::write(&ca, "").unwrap();
    server.run(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    assert!(!is_busy(&client, "job").await);
    assert_error(&late.ping().await.unwrap_err(), ErrorKind::Refused, "certificate");
}
