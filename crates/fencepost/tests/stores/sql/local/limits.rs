//! A process that runs out of room or descriptors, or lacks a right.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::super::support::*;
use super::{files, peer};

/// A peer that `script` has set up, in a mount namespace of its own. `$DIR` is the directory.
async fn peer_after(place: &Place, script: &str) -> testkit::process::Talker {
    let script = format!("{script} && exec \"$0\" \"$@\"");
    let mut command =
        peer::command(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script]);
    command.env("DIR", place.directory()).env(peer::LAZY, "1");
    peer::start(command, &place.url(), LONG).await
}

#[track_caller]
fn assert_says(answer: &str, kind: &str, words: &str) {
    assert!(answer.starts_with(kind) && answer.contains(words), "{answer}");
}

#[tokio::test]
async fn a_limit_on_the_size_of_files_is_an_outage() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    let _guard = client.mutex("other").lock().await.unwrap();
    for key in 0..20 {
        client.mutex(key.to_string()).lock().await.unwrap().release().await.unwrap();
    }
    // In blocks of 512 bytes. The log is longer than either by now.
    for blocks in [0, 128] {
        let limited = peer_after(&place, &format!("ulimit -f {blocks}")).await;
        assert_says(&limited.ask("try").await, "Unreachable", "ulimit -f");
    }
}

#[tokio::test]
async fn a_full_disk_is_an_outage() {
    let place = Place::new(Kind::Sqlite).await;
    let peer = peer_after(&place, "mount -t tmpfs -o size=1m none \"$DIR\"").await;
    assert_eq!([peer.ask("try").await, peer.ask("release").await], ["held", "released"]);
    assert_eq!(peer.ask("fill").await, "full");
    assert_says(&peer.ask("try").await, "Unreachable", "disk is full");
}

#[tokio::test]
async fn a_lack_of_descriptors_is_an_outage() {
    let place = Place::new(Kind::Sqlite).await;
    place.prepare().await;
    let peer = peer_after(&place, "ulimit -n 64").await;
    assert_eq!(peer.ask("exhaust").await, "exhausted");
    assert_says(&peer.ask("list").await, "Unreachable", "descriptor");
}

#[tokio::test]
async fn a_directory_that_can_only_be_read_is_listed_and_its_owner_is_named() {
    let place = Place::new(Kind::Sqlite).await;
    let _guard = place.client().await.mutex("other").lock().await.unwrap();
    let read_only = "mount --bind \"$DIR\" \"$DIR\" && mount -o remount,bind,ro \"$DIR\"";
    let reader = peer_after(&place, read_only).await;
    assert_eq!(reader.ask("list").await, "1");
    let whose = format!("{:?} belongs to user", place.directory());
    assert_says(&reader.ask("try").await, "Refused", &whose);
}

/// As root, the test gives the directory to another user first.
#[tokio::test]
async fn every_file_belongs_to_the_owner_of_the_directory() {
    let place = Place::new(Kind::Sqlite).await;
    testkit::process::unprivileged(&mut std::process::Command::new("true"), &[place.directory()]);
    let client = place.client().await;
    client.diagnose().await.unwrap();
    let owner = |name: &str| fs::metadata(place.directory().join(name)).unwrap().uid();
    let owners: Vec<_> = files(place.directory()).iter().map(|name| owner(name)).collect();
    assert_eq!(owners, [owner("."); 6]);
}

#[tokio::test]
async fn a_reader_of_a_restored_database_stops_no_writer() {
    use sqlx::{Connection, Executor, SqliteConnection};
    let (place, restored) = (Place::new(Kind::Sqlite).await, Place::new(Kind::Sqlite).await);
    place.prepare().await;
    let file = restored.directory().join("fencepost.db");
    place.execute(&format!("VACUUM INTO '{}'", file.display())).await;
    let guard = restored.client().await.mutex("stock").lock().await.unwrap();
    let mut reader =
        SqliteConnection::connect(&format!("sqlite:{}", file.display())).await.unwrap();
    reader.execute("BEGIN; SELECT * FROM fencepost_tickets").await.unwrap();
    guard.release().await.unwrap();
}
