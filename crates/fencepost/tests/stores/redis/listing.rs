//! Listing our locks among other keys.

use fencepost::{Client, ErrorKind};
use futures_util::future::{join_all, try_join_all};
use testkit::deployment::Deployment;
use testkit::redis::{Cluster, Layout, Options};

use super::support::*;

in_both_layouts!(a_prefix_is_text_and_not_a_pattern);

async fn names(client: &Client, prefix: &str) -> Vec<String> {
    client.list(prefix).await.unwrap().into_iter().map(|status| status.name).collect()
}

async fn a_prefix_is_text_and_not_a_pattern(layout: Layout) {
    let (_server, url) = launch(layout, Options::new()).await;
    let client = connect(&url, LONG).await;
    let all = ["*", "?x", "[a]", "\\a", "a", "a*b", "ab", "a{b}", "a}", "{a", "{a}"];
    let _guards = try_join_all(all.map(|name| client.mutex(name).lock())).await.unwrap();
    run_once(&client, "a record is no lock", 1).await.unwrap();
    for prefix in all.into_iter().chain(["", "[", "\\", "a*", "a{", "{", "b"]) {
        let expected: Vec<_> = all.into_iter().filter(|name| name.starts_with(prefix)).collect();
        assert_eq!(names(&client, prefix).await, expected, "{prefix:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn twenty_thousand_locks_are_listed_in_few_commands_and_without_keys() {
    const LOCKS: usize = 20_000;
    let (server, url) = launch(Layout::Plain, Options::new()).await;
    let client = connect(&url, LONG).await;
    let mut guards = Vec::new();
    for thousand in 0..LOCKS / 1000 {
        let locks = (0..1000).map(|index| client.mutex(format!("job/{thousand}/{index}")).lock());
        guards.extend(try_join_all(locks).await.unwrap());
    }

    server.run(&["CONFIG", "RESETSTAT"]).await;
    let listed = client.list("").await.unwrap();
    assert_eq!(listed.len(), LOCKS);
    assert!(listed.iter().all(|status| status.holders.len() == 1));
    assert_eq!(calls(&server, "keys").await, 0);
    let reads: usize = server.info("total_reads_processed").await.unwrap().parse().unwrap();
    assert!(reads < LOCKS / 10, "the server read its sockets {reads} times");
    assert_eq!(names(&client, "job/7/").await.len(), 1000);
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_cluster_is_listed_with_about_one_script_for_each_slot() {
    const SLOTS: usize = 200;
    let cluster = Cluster::launch(Options::new(), 0).await;
    let client = connect(&cluster.url(), LONG).await;
    let locks = (0..10 * SLOTS).map(|it| client.mutex(format!("{{{}}}{it}", it % SLOTS)).lock());
    let guards = try_join_all(locks).await.unwrap();
    // This loads the script.
    assert_eq!(names(&client, "").await.len(), guards.len());

    join_all(cluster.nodes().iter().map(|node| node.run(&["CONFIG", "RESETSTAT"]))).await;
    assert_eq!(names(&client, "").await.len(), guards.len());
    let scripts = join_all(cluster.nodes().iter().map(|node| calls(node, "evalsha"))).await;
    assert!(scripts.iter().sum::<usize>() < 2 * SLOTS, "{scripts:?}");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn listing_without_the_right_to_scan_is_refused_and_not_empty() {
    let options = Options::new().user("app", "secret", "~* &* +@all -scan");
    let (_server, url) = launch(Layout::Plain, options).await;
    let error = connect(&url, LONG).await.list("").await.unwrap_err();
    assert_error(&error, ErrorKind::Refused, "scan");
}
