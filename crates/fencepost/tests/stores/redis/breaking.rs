//! Breaking a lock that is another library's, or no lock at all.

use fencepost::ErrorKind;
use testkit::deployment::Deployment;
use testkit::redis::{Layout, Options, Replicated};
use testkit::wait;

use super::support::*;

in_both_layouts!(
    a_foreign_holder_cannot_renew_and_keeps_the_name_until_its_expiry,
    what_may_be_data_is_never_changed,
    a_break_waits_for_the_replica,
);

async fn a_foreign_holder_cannot_renew_and_keeps_the_name_until_its_expiry(layout: Layout) {
    let (server, url) = launch(layout, Options::new().user("app", "secret", LEAST_RIGHTS)).await;
    let client = connect(&url, LONG).await;
    for (take, is_theirs) in [
        (&["SET", "job", "id"][..], "return redis.call('GET', 'job') == 'id'"),
        (&["HSET", "job", JAVA_THREAD, "2"], "return redis.call('HEXISTS', 'job', ARGV[1])"),
    ] {
        server.run(take).await;
        server.run(&["PEXPIRE", "job", "600000"]).await;
        let before = expiry(&server, "job").await;
        let waiter = Waiter::for_mutex(&client, "job").await;
        let renewal = ["EVAL", is_theirs, "0", JAVA_THREAD];
        assert!(server.call::<bool>(&renewal).await);

        for _ in 0..2 {
            assert_eq!(client.force_break("job").await.unwrap().len(), 1);
        }
        assert!(!server.call::<bool>(&renewal).await);
        assert_eq!(expiry(&server, "job").await, before);
        let holders = client.status("job").await.unwrap().holders;
        assert!(matches!(&holders[..], [it] if it.foreign && it.broken), "{holders:?}");
        assert!(waiter.is_waiting());
        server.run(&["PEXPIRE", "job", "1"]).await;
        waiter.granted().await.release().await.unwrap();
    }
}

async fn what_may_be_data_is_never_changed(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    server.run(&["SET", "stock:42", "17"]).await;
    server.run(&["SET", "page", &"<p>".repeat(500), "EX", "600"]).await;
    server.run(&["HSET", "cart", "sku:17", "2"]).await;
    server.run(&["EXPIRE", "cart", "600"]).await;
    for (name, what) in
        [("stock:42", "string with no expiry"), ("page", "string"), ("cart", "hash")]
    {
        let before: Vec<u8> = server.call(&["DUMP", name]).await;
        for outcome in [client.force_break(name).await, client.force_break(name).now().await] {
            let error = outcome.unwrap_err();
            assert_error(&error, ErrorKind::Incompatible, what);
            assert_error(&error, ErrorKind::Incompatible, &format!("DEL \"{name}\""));
        }
        assert_eq!(server.call::<Vec<u8>>(&["DUMP", name]).await, before);
    }
}

async fn a_break_waits_for_the_replica(layout: Layout) {
    let servers = Replicated::launch(Options::new(), 1).await;
    let client = connect(&layout.url(&servers.url()), LONG).await;
    let guard = lock(&client, "job").await;
    servers.replicas()[0].pause();
    assert_error(&client.force_break("job").await.unwrap_err(), ErrorKind::Unreachable, "replica");
    assert_eq!(wait::within("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
}
