//! What `diagnose` says of each setting that weakens a promise.

use std::time::Duration;

use fencepost::{Diagnosis, Severity};
use testkit::deployment::Deployment;
use testkit::proxy::Proxies;
use testkit::redis::{Cluster, Options, Replicated, Sentinel, Server};

use super::support::*;

async fn diagnose(url: &str) -> Diagnosis {
    let diagnosis = connect(url, LONG).await.diagnose().await.unwrap();
    assert!(diagnosis.findings.iter().all(|it| !it.problem.is_empty() && !it.remedy.is_empty()));
    diagnosis
}

/// The distinct findings, gravest first.
async fn findings(url: &str) -> Vec<(&'static str, Severity)> {
    let findings = diagnose(url).await.findings;
    let mut found: Vec<_> = findings.iter().map(|it| (it.code, it.severity)).collect();
    found.dedup();
    found
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_sound_server_has_a_version_a_round_trip_and_no_findings() {
    let server = Server::launch(Options::new()).await;
    let diagnosis = diagnose(&server.url()).await;
    let version = server.info("valkey_version").await.or(server.info("redis_version").await);
    assert!(diagnosis.server.contains(&version.unwrap()), "{diagnosis:?}");
    assert!(diagnosis.round_trip.is_some() && diagnosis.findings.is_empty(), "{diagnosis:?}");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn eviction_and_each_gap_in_persistence_are_found() {
    for (settings, code) in [
        (["maxmemory 100mb", "maxmemory-policy allkeys-lru"], "eviction"),
        (["maxmemory 100mb", "maxmemory-policy volatile-ttl"], "eviction"),
        (["appendonly no", "save \"\""], "persistence"),
        (["appendonly no", "save 60 1"], "persistence"),
        (["appendonly yes", "appendfsync everysec"], "persistence"),
        (["appendonly yes", "no-appendfsync-on-rewrite yes"], "persistence"),
    ] {
        // Or the test lock would fail too, as the server has just started.
        let options = settings.into_iter().fold(Options::new(), Options::config).ignore_data_loss();
        let server = Server::launch(options).await;
        let expected = [(code, Severity::Warning), ("data-loss", Severity::Warning)];
        assert_eq!(findings(&server.url()).await, expected, "{settings:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn unacknowledged_replicas_and_a_read_only_server_are_found() {
    let servers = Replicated::launch(Options::new(), 1).await;
    assert_eq!(findings(&servers.url()).await, []);
    assert_eq!(findings(&servers.primary().url()).await, []);
    let careless = servers.url().replace("replicas=1", "replicas=0");
    assert_eq!(findings(&careless).await, [("replicas", Severity::Warning)]);
    servers.primary().run(&["ACL", "SETUSER", "default", "-wait"]).await;
    assert_eq!(findings(&servers.primary().url()).await, [("replicas", Severity::Warning)]);
    servers.primary().run(&["ACL", "SETUSER", "default", "+wait"]).await;
    let too_many = findings(&servers.url().replace("replicas=1", "replicas=2")).await;
    assert!(too_many.contains(&("replicas", Severity::Error)), "{too_many:?}");
    let on_replica = findings(&servers.replicas()[0].url()).await;
    assert!(on_replica.contains(&("read-only", Severity::Error)), "{on_replica:?}");
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn each_missing_right_is_found() {
    for (without, finding) in [
        ("resetchannels", ("wake-ups", Severity::Note)),
        ("-publish", ("wake-ups", Severity::Note)),
        ("-scan", ("rights", Severity::Note)),
        ("-info -config", ("unchecked", Severity::Warning)),
        ("-set", ("rights", Severity::Error)),
    ] {
        let options = Options::new().user("app", "secret", &format!("~* &* +@all {without}"));
        let server = Server::launch(options).await;
        assert_eq!(findings(&server.url()).await, [finding], "{without}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn one_bad_shard_or_the_sentinels_primary_is_found() {
    let (cluster, sentinel) =
        tokio::join!(Cluster::launch(Options::new(), 0), Sentinel::launch(Options::new(), 1));
    let suspects =
        [(cluster.url(), &cluster.nodes()[2]), (sentinel.url(), sentinel.primary().await)];
    let eviction = ("eviction", Severity::Warning);
    for (url, server) in suspects {
        assert!(!findings(&url).await.contains(&eviction));
        server.run(&["CONFIG", "SET", "maxmemory", "1gb"]).await;
        server.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-lfu"]).await;
        assert!(findings(&url).await.contains(&eviction), "{url}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn full_memory_is_found() {
    let server = Server::launch(Options::new().config("maxmemory 1")).await;
    assert!(findings(&server.url()).await.contains(&("memory", Severity::Error)));
}

/// None of these commands is needed to take and release a free lock.
#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_right_that_only_a_wait_a_renewal_or_a_record_needs_is_found() {
    let server = Server::launch(Options::new().user("app", "secret", "~* &* +@all")).await;
    for (rules, step) in [
        (&["-zadd"][..], "waiting"),
        (&["-zrank"], "waiting"),
        (&["-pexpire"], "renewing"),
        (&["-hdel"], "releasing"),
        (&["resetkeys", "~fencepost-*", "~fencepost:[teo]*"], "record"),
    ] {
        server.run(&[&["ACL", "SETUSER", "app"], rules].concat()).await;
        let found = diagnose(&server.url()).await.findings;
        let is_it = |it: &fencepost::Finding| it.code == "rights" && it.problem.contains(step);
        assert!(matches!(&found[..], [it] if is_it(it)), "{rules:?}: {found:?}");
        server.run(&["ACL", "SETUSER", "app", "allkeys", "+@all"]).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run scripts/test"]
async fn a_lease_that_is_short_for_the_round_trip_is_found() {
    let server = Server::launch(Options::new()).await;
    let proxies = Proxies::before(&server);
    let client = connect(&proxies.url(), SHORT).await;
    until_granting(&client, "job").await;
    proxies.delay(Duration::from_millis(400));
    let found = client.diagnose().await.unwrap().findings;
    assert!(found.iter().any(|it| format!("{it:?}").contains("use a lease of")), "{found:?}");
}
