//! A directory that has been used from another kernel.

use std::fs;

use serde_json::{Value, json};

use super::super::support::*;
use super::peer;

/// Leaves what a client of another boot would have.
fn record(place: &Place, is_remote: bool) {
    let file = place.directory().join("host.json");
    let mut host: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    for (field, value) in [
        ("boot", json!("another")),
        ("machine", json!(1)),
        ("name", json!("web-2")),
        ("remote", json!(is_remote)),
    ] {
        assert!(host.get(field).is_some(), "{field}");
        host[field] = value;
    }
    fs::write(file, host.to_string()).unwrap();
}

#[tokio::test]
async fn a_directory_that_another_host_has_mounted_is_refused_with_the_remedy() {
    let place = Place::new(Kind::Sqlite).await;
    place.client().await.close().await.unwrap();
    record(&place, true);
    for words in ["web-2", "local:/DIRECTORY", "host.json"] {
        assert_fails(Client::connect(place.url()).await, ErrorKind::Refused, words);
    }
    fs::remove_file(place.directory().join("host.json")).unwrap();
    place.client().await;
}

#[tokio::test]
async fn a_disk_passes_to_whichever_host_has_it() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    run_once(&client, "paid").await;
    client.close().await.unwrap();
    record(&place, false);
    assert!(run_once(&place.client().await, "paid").await.is_replayed());
}

#[tokio::test]
async fn containers_of_one_kernel_share_a_volume_whatever_they_call_themselves() {
    let place = Place::new(Kind::Sqlite).await;
    let boot = tempfile::NamedTempFile::new().unwrap();
    fs::write(&boot, "its own").unwrap();
    let script = format!(
        "hostname box && mount --bind {} /proc/sys/kernel/random/boot_id && exec \"$0\" \"$@\"",
        boot.path().display()
    );
    let container = ["unshare", "--map-root-user", "--mount", "--uts", "sh", "-c", &script];
    let _holder = peer::holder(peer::command(&container), &place.url(), LONG).await;
    assert!(place.client().await.mutex("stock").try_lock().await.unwrap().is_none());
    // On a network filesystem too, since the holder is seen to be on this kernel.
    record(&place, true);
    assert!(place.client().await.mutex("stock").try_lock().await.unwrap().is_none());
}
