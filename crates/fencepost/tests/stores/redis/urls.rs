//! URLs as people paste them, and those that can never work.

use fencepost::{Client, ErrorKind};
use testkit::deployment::Deployment;
use testkit::process::free_address;
use testkit::redis::{Options, Server};

use super::support::*;

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn every_form_of_one_url_reaches_the_same_lock() {
    let options = Options::new()
        .config("bind 127.0.0.1 ::1")
        .config(r#"requirepass "p@ss/w#rd?% é""#)
        .config("user app on >a:b+c ~* &* +@all");
    let server = Server::launch(options).await;
    let [_, socket]: [String; 2] = server.call(&["CONFIG", "GET", "unixsocket"]).await;
    let (port, password) = (server.address().port(), "p%40ss%2Fw%23rd%3F%25%20%C3%A9");
    let holder = connect(&format!("redis://:{password}@127.0.0.1:{port}"), LONG).await;
    let _guard = lock(&holder, "job").await;
    for url in [
        format!(" \tredis://:{password}@127.0.0.1:{port}\r\n"),
        format!("REDIS://default:{password}@LOCALHOST:{port}/"),
        format!("redis://:{password}@[::1]:{port}/0"),
        format!("valkey://:{password}@127.0.0.1:{port}"),
        format!("unix://:{password}@{socket}?db=0"),
        format!("redis+unix://app:a:b+c@{socket}"),
        format!("redis://app:a:b+c@127.0.0.1:{port}/0/?"),
        format!("redis://app:a%3Ab%2Bc@127.0.0.1:{port}?Layout=Redisson&replicas=0"),
    ] {
        assert!(is_busy(&connect(&url, LONG).await, "job").await, "{url:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn each_database_has_its_own_locks_even_after_reconnecting() {
    let server = Server::launch(Options::new()).await;
    let in_third = format!("{}/3", server.url());
    let (zero, third) = (connect(&server.url(), LONG).await, connect(&in_third, LONG).await);
    let _guard = lock(&zero, "job").await;
    server.run(&["CLIENT", "KILL", "USER", "default"]).await;
    use_everything(&in_third).await;
    assert!(!is_busy(&third, "job").await);
    assert!(third.list("").await.unwrap().is_empty());

    let error = failure_of(&format!("{}/99", server.url())).await;
    assert_error(&error, ErrorKind::Invalid, "99");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn bad_credentials_are_refused_at_connecting_and_never_shown() {
    let server = Server::launch(Options::new().user("app", "hunter2", "~* &* +@all")).await;
    for login in ["", ":hunter2@", "app:hunter3@", "nobody:hunter2@", "app@"] {
        let url = format!("redis://{login}{}", server.address());
        let error = Client::connect(&url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{login}: {error}");
        assert!(!format!("{error} {error:?}").contains("hunter"), "{error}");
    }
    assert!(!format!("{:?}", connect(&server.url(), LONG).await).contains("hunter"));
}

/// Redis quotes the arguments of a command that it does not know, and some proxies lack `HELLO`.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_server_without_hello_takes_a_password_and_is_not_quoted() {
    let options = Options::new().config("rename-command HELLO \"\"");
    let server = Server::launch(options.user("app", "hunter2", "~* &* +@all")).await;
    use_everything(&server.url()).await;
    let diagnosis = connect(&server.url(), LONG).await.diagnose().await.unwrap();
    assert!(!format!("{diagnosis:?}").contains("hunter"), "{diagnosis:?}");
}

#[tokio::test]
async fn a_server_that_is_down_is_named() {
    let address = free_address().to_string();
    for (scheme, path) in [("redis", ""), ("redis+cluster", ""), ("redis+sentinel", "/main")] {
        let url = format!("{scheme}://:hunter2@{address}{path}");
        let error = Client::connect(url).await.unwrap_err();
        assert_error(&error, ErrorKind::Unreachable, &address);
        assert!(!error.to_string().contains("hunter"), "{error}");
    }
}

#[tokio::test]
async fn a_url_that_can_never_work_names_its_fault() {
    let host = free_address().to_string();
    for (url, fault) in [
        ("redis://HOST?layout=curator", "layout"),
        ("redis://HOST?lyout=redisson", "lyout"),
        ("redis://HOST?replicas=some", "replicas"),
        ("redis://HOST?replicas=-1", "replicas"),
        ("redis://HOST/shop", "database"),
        ("redis://HOST/-1", "database"),
        ("redis://HOST,HOST", "cluster"),
        ("redis://HOST?ca=ca.pem", "rediss"),
        ("redis://HOST?sentinel_password=x", "sentinel"),
        ("rediss://HOST?ca=/nowhere/ca.pem", "/nowhere/ca.pem"),
        ("rediss://HOST?cert=me.pem", "key"),
        ("redis+sentinel://HOST", "master"),
        ("redis+cluster://", "host"),
    ] {
        let error = Client::connect(url.replace("HOST", &host)).await.unwrap_err();
        assert_error(&error, ErrorKind::Invalid, fault);
    }
}
