//! What is stored today stays readable, and what a later version stores is refused.

use fencepost::{ErrorKind, Mode, Outcome, Participant};
use testkit::deployment::Deployment;
use testkit::redis::{Layout, Options, Server};

use super::support::*;

in_both_layouts!(format_1_is_read_and_carried_on, a_queue_in_a_newer_format_is_refused_and_kept);

/// Every key with its value.
async fn dump(server: &Server) -> Vec<(String, Vec<u8>)> {
    let mut dump = Vec::new();
    for key in server.call::<Vec<String>>(&["KEYS", "*job*"]).await {
        dump.push((key.clone(), server.call(&["DUMP", &key]).await));
    }
    dump.sort();
    dump
}

/// The sample is one command a line.
async fn format_1_is_read_and_carried_on(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    for line in include_str!("../../fixtures/redis-v1.jsonl").lines() {
        let command: Vec<String> = serde_json::from_str(line).unwrap();
        server.run(&command.iter().map(String::as_str).collect::<Vec<_>>()).await;
    }
    let client = connect(&url, LONG).await;
    let [lone, shared] = &client.list("").await.unwrap()[..] else { panic!("not two locks") };
    let [holder] = &lone.holders[..] else { panic!("{lone:?}") };
    assert_eq!((holder.host.as_deref(), holder.pid), (Some("web-1"), Some(41)));
    assert_eq!(holder.label.as_deref(), Some("checkout"));
    assert_eq!(holder.token.map(i64::from), Some(1_798_224_600_000_001));
    let modes = |side: &[Participant]| side.iter().map(|it| it.mode).collect::<Vec<_>>();
    assert_eq!(modes(&shared.holders), [Mode::Shared; 2]);
    assert_eq!(modes(&shared.waiters), [Mode::Exclusive]);

    // The counter is far ahead of the clock, as if that had been set back.
    let waiter = Waiter::for_mutex(&client, "lone").await;
    client.force_break("lone").now().await.unwrap();
    assert_eq!(i64::from(waiter.granted().await.token()), 4_000_000_000_000_001);

    let waiter = Waiter::for_mutex(&client, "shared").await;
    assert_eq!(client.force_break("shared").now().await.unwrap().len(), 2);
    let [writer] = &client.force_break("shared").now().await.unwrap()[..] else {
        panic!("no writer")
    };
    assert_eq!(writer.label.as_deref(), Some("reload"));
    assert!(Some(waiter.granted().await.token()) > writer.token);

    assert!(matches!(run_once(&client, "order 7", 2).await.unwrap(), Outcome::Replayed(1500)));
}

async fn a_queue_in_a_newer_format_is_refused_and_kept(layout: Layout) {
    let (server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let tickets = "fencepost:tickets:{job}";
    for (newer, cause) in [
        (&["SET", tickets, "2 who knows"][..], "format version 2"),
        (&["HSET", tickets, "format", "2"], "format version 2"),
        (&["SET", tickets, "edited"], "not in fencepost's format"),
    ] {
        server.run(newer).await;
        let before = dump(&server).await;
        for error in [
            client.mutex("job").lock().await.unwrap_err(),
            client.status("job").await.unwrap_err(),
            client.force_break("job").await.unwrap_err(),
        ] {
            assert_error(&error, ErrorKind::Incompatible, cause);
        }
        assert_eq!(dump(&server).await, before);
        let _other = lock(&client, "other").await;
        assert!(matches!(&client.list("").await.unwrap()[..], [it] if it.name == "other"));
        server.run(&["DEL", tickets]).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_record_that_cannot_be_read_is_refused_and_its_work_does_not_run() {
    let server = Server::launch(Options::new()).await;
    let client = connect(&server.url(), LONG).await;
    run_once(&client, "order 7", 1).await.unwrap();
    let [key]: [String; 1] = server.call(&["KEYS", "fencepost:record:*"]).await;
    for (value, cause) in [("2 who knows", "format version 2"), ("garbage", "record")] {
        server.run(&["SET", &key, value]).await;
        let error = run_once(&client, "order 7", 2).await.unwrap_err();
        assert_error(&error, ErrorKind::Incompatible, cause);
        assert_eq!(server.call::<String>(&["GET", &key]).await, value);
    }
}
