//! Files that are deleted while they are in use.

use std::fs;

use super::super::support::*;
use super::{files, peer};
use crate::steps::{SHORT, is_busy};

fn delete(place: &Place, endings: &[&str]) {
    for name in files(place.directory()) {
        if endings.iter().any(|ending| name.ends_with(ending)) {
            fs::remove_file(place.directory().join(name)).unwrap();
        }
    }
}

async fn newcomer(place: &Place) -> Client {
    wait::until_some("it is let in", || async {
        match Client::connect(place.url()).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => None,
            outcome => Some(outcome.unwrap()),
        }
    })
    .await
}

#[tokio::test]
async fn a_holder_keeps_its_lock_when_any_file_but_the_database_is_deleted() {
    let cases: [&[&str]; 5] =
        [&["-wal", "-shm"], &["-wal"], &["-shm"], &[".lock"], &["-wal", "-shm", ".lock", ".json"]];
    futures_util::future::join_all(cases.into_iter().map(async |endings| {
        let place = Place::new(Kind::Sqlite).await;
        let holder = peer::start(peer::command(&[]), &place.url(), LONG).await;
        assert_eq!([holder.ask("once paid").await, holder.ask("try").await], ["ran", "held"]);
        delete(&place, endings);
        let rival = newcomer(&place).await;
        assert!(is_busy(&rival, "stock").await, "{endings:?}");
        assert!(run_once(&rival, "paid").await.is_replayed(), "{endings:?}");
        assert_eq!(holder.ask("release").await, "released", "{endings:?}");
        assert!(!is_busy(&rival, "stock").await, "{endings:?}");
    }))
    .await;
}

#[tokio::test]
async fn a_record_outlives_its_killed_writer_and_the_log() {
    let place = Place::new(Kind::Sqlite).await;
    let writer = peer::start(peer::command(&[]), &place.url(), LONG).await;
    assert_eq!(writer.ask("once paid").await, "ran");
    writer.kill();
    delete(&place, &["-wal", "-shm"]);
    assert!(run_once(&place.client().await, "paid").await.is_replayed());
}

#[tokio::test]
async fn nobody_is_granted_in_a_deleted_directory_until_its_guards_have_ended() {
    let place = Place::new(Kind::Sqlite).await;
    let client = connect(&place.url(), SHORT).await;
    let guard = client.mutex("stock").lock().await.unwrap();
    fs::remove_dir_all(place.directory()).unwrap();
    let next = newcomer(&place).await.mutex("stock").lock().await.unwrap();
    assert_eq!(guard.check().unwrap_err().kind(), ErrorKind::Lost);
    assert!(next.token() > guard.token());
    assert!(is_busy(&client, "stock").await);
}

/// Each attempt waits for the holder first, so the call runs out of time before its attempts do.
#[tokio::test]
async fn a_call_that_gives_up_on_a_deleted_directory_names_the_cause() {
    let place = Place::new(Kind::Sqlite).await;
    let _guard = connect(&place.url(), LONG).await.mutex("stock").lock().await.unwrap();
    fs::remove_dir_all(place.directory()).unwrap();
    let newcomer = Client::builder(place.url()).connect_lazy().unwrap();
    assert_fails(newcomer.mutex("stock").try_lock().await, ErrorKind::Unreachable, "deleted");
}

#[tokio::test]
async fn a_database_that_is_deleted_alone_is_not_made_anew_in_silence() {
    let place = Place::new(Kind::Sqlite).await;
    place.client().await.close().await.unwrap();
    delete(&place, &[".db"]);
    assert_fails(Client::connect(place.url()).await, ErrorKind::Invalid, "run-once records");
}

#[tokio::test]
#[ignore = "needs the released command: run scripts/test"]
async fn a_released_holder_whose_log_is_deleted_keeps_newcomers_out() {
    let place = Place::new(Kind::Sqlite).await;
    let mut command = testkit::released::command();
    command.env("FENCEPOST_STORE", place.url());
    let holder = peer::released_holder(command).await;
    delete(&place, &["-wal", "-shm"]);
    assert_fails(Client::connect(place.url()).await, ErrorKind::Unreachable, "deleted");
    holder.send("");
    assert!(!is_busy(&newcomer(&place).await, "stock").await);
}
