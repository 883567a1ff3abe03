//! `local:`: its directory and files.

mod clock;
mod default;
mod deletion;
mod hosts;
mod limits;
mod peer;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::support::*;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

fn files(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn every_file_in_a_groups_directory_is_open_to_the_group() {
    let place = Place::new(Kind::Sqlite).await;
    fs::set_permissions(place.directory(), Permissions::from_mode(0o2770)).unwrap();
    let client = place.client().await;
    // This makes the socket.
    assert!(!findings(&client).await.contains(&"permissions"));
    let names = files(place.directory());
    assert_eq!(names.len(), 6, "{names:?}");
    for name in names {
        assert_eq!(mode(&place.directory().join(&name)), 0o660, "{name}");
    }
    fs::set_permissions(place.directory(), Permissions::from_mode(0o777)).unwrap();
    assert!(findings(&client).await.contains(&"permissions"));
}

#[tokio::test]
async fn a_release_writes_to_the_waiters_socket() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    let guard = client.mutex("stock").lock().await.unwrap();
    // Its client is number 1, and its first ticket is number 0.
    place.crowd(1, "'stock'").await;
    let socket = place.directory().join("client-0000000000000001.sock");
    let socket = tokio::net::UnixDatagram::bind(socket).unwrap();
    guard.release().await.unwrap();
    let mut message = Vec::with_capacity(100);
    wait::within("the notice comes", socket.recv_buf(&mut message)).await.unwrap();
    assert_eq!(message, b"0=9000000000000000000");
}

#[tokio::test]
async fn waiters_poll_where_the_path_is_too_long_for_a_socket() {
    let place = Place::new(Kind::Sqlite).await;
    let url = format!("{}/{}", place.url(), "long ".repeat(30).trim());
    let (holder, client) = (connect(&url, LONG).await, connect(&url, LONG).await);
    let guard = holder.mutex("stock").lock().await.unwrap();
    let waiter = Waiter::queue(&holder, "stock", client.mutex("stock").lock()).await;
    guard.release().await.unwrap();
    drop(waiter.granted().await);
    assert!(findings(&client).await.contains(&"wake-ups"));
}

#[tokio::test]
async fn short_lived_clients_seldom_flush_and_the_log_stays_short() {
    let place = Place::new(Kind::Sqlite).await;
    let (mut flushes, mut last) = (0, None);
    for _ in 0..60 {
        let client = connect(&place.url(), LONG).await;
        let guard = client.mutex("stock").lock().await.unwrap();
        assert!(last.replace(guard.token()) < Some(guard.token()));
        guard.release().await.unwrap();
        client.close().await.unwrap();
        match place.directory().join("fencepost.db-wal").metadata() {
            Ok(log) => assert!(log.len() <= 512 * 1024),
            Err(_) => flushes += 1,
        }
    }
    assert!((1..=4).contains(&flushes), "{flushes}");
}

#[tokio::test]
async fn a_power_cut_that_takes_the_log_lowers_no_token() {
    let (place, afterwards) = (Place::new(Kind::Sqlite).await, Place::new(Kind::Sqlite).await);
    let client = place.client().await;
    let token = client.mutex("stock").lock().await.unwrap().token();
    client.close().await.unwrap();
    let [from, to] = [&place, &afterwards].map(|place| place.directory().join("fencepost.db"));
    fs::copy(from, to).unwrap();
    assert!(afterwards.client().await.mutex("stock").lock().await.unwrap().token() > token);
}

#[tokio::test]
async fn a_path_that_cannot_be_used_is_named() {
    let place = Place::new(Kind::Sqlite).await;
    let file = place.directory().join("fencepost.db");
    fs::write(&file, "This is some other program's file, and no database.".repeat(9)).unwrap();
    let as_directory = Client::connect(format!("local:{}", file.display())).await;
    assert_fails(as_directory, ErrorKind::Invalid, "not a directory");
    assert_fails(Client::connect(place.url()).await, ErrorKind::Store, "fencepost.db");
    assert_eq!(files(place.directory()), ["fencepost.db", "host.json"]);
}

#[tokio::test]
async fn a_url_as_a_file_passes_it_on_is_the_same_store_or_is_refused() {
    let place = Place::new(Kind::Sqlite).await;
    let (url, path) = (place.url(), place.directory().display());
    let _guard = place.client().await.mutex("stock").lock().await.unwrap();
    for same in [format!(" {url}\r\n"), format!("LOCAL://{path}/"), format!("{url}/.")] {
        assert!(connect(&same, LONG).await.mutex("stock").try_lock().await.unwrap().is_none());
    }
    for (other, cause) in [
        (format!("{url} # locks"), "comment"),
        (format!("{url}/$USER"), "variable"),
        (format!("{url}/\"locks\""), "quote"),
        ("local:~nobody/locks".to_owned(), "~USER"),
    ] {
        assert_fails(Client::connect(other).await, ErrorKind::Invalid, cause);
    }
}
