//! Steps of the wall clock, as libfaketime shows them to the processes of a test.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::super::support::*;
use super::peer;
use crate::steps::SHORT;

const DAY: i64 = 24 * 3600;

struct WallClock(TempDir);

impl WallClock {
    fn new() -> Self {
        let clock = Self(TempDir::new().unwrap());
        clock.set(0);
        clock
    }

    fn set(&self, seconds_ahead: i64) {
        let [draft, file] = ["draft", "offset"].map(|name| self.0.path().join(name));
        fs::write(&draft, format!("{seconds_ahead:+}\n")).unwrap();
        fs::rename(draft, file).unwrap();
    }

    fn shown_to(&self, mut command: Command) -> Command {
        testkit::process::skew_clock(&mut command, 0);
        command.env_remove("FAKETIME").env("FAKETIME_NO_CACHE", "1");
        command.env("FAKETIME_TIMESTAMP_FILE", self.0.path().join("offset"));
        command
    }

    fn peer(&self) -> Command {
        self.shown_to(peer::command(&[]))
    }
}

#[tokio::test]
#[ignore = "needs libfaketime: run scripts/test"]
async fn no_step_ends_a_live_holders_lease() {
    let (place, clock) = (Place::new(Kind::Sqlite).await, WallClock::new());
    let holder = peer::holder(clock.peer(), &place.url(), LONG).await;
    let rival = peer::start(clock.peer(), &place.url(), LONG).await;
    assert_eq!(rival.ask("once paid").await, "ran");
    for ahead in [DAY, -400 * DAY, 2 * DAY, 0] {
        clock.set(ahead);
        assert_eq!(rival.ask("try").await, "busy", "{ahead}");
        let newcomer = peer::start(clock.peer(), &place.url(), LONG).await;
        assert_eq!(newcomer.ask("try").await, "busy", "{ahead}");
    }
    assert_eq!(holder.ask("release").await, "released");
    assert_eq!(rival.ask("once paid").await, "replayed");
}

#[tokio::test]
#[ignore = "needs libfaketime: run scripts/test"]
async fn a_frozen_holder_loses_after_its_lease_whichever_way_the_clock_steps() {
    futures_util::future::join_all([DAY, -DAY].into_iter().map(async |ahead| {
        let (place, clock) = (Place::new(Kind::Sqlite).await, WallClock::new());
        let rival = peer::start(clock.peer(), &place.url(), LONG).await;
        let asked = std::time::Instant::now();
        let holder = peer::holder(clock.peer(), &place.url(), SHORT).await;
        holder.pause();
        clock.set(ahead);
        assert_eq!(rival.ask("lock").await, "held");
        assert!(asked.elapsed() >= SHORT, "{ahead}");
        holder.resume();
        assert_eq!(holder.ask("release").await, "lost");
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs libfaketime and the released command: run scripts/test"]
async fn released_clients_and_ours_exclude_each_other_after_a_step() {
    let (place, clock) = (Place::new(Kind::Sqlite).await, WallClock::new());
    let released = || {
        let mut command = clock.shown_to(testkit::released::command());
        command.env("FENCEPOST_STORE", place.url());
        command
    };
    let ours = peer::holder(clock.peer(), &place.url(), LONG).await;
    clock.set(DAY);
    assert_eq!(ours.ask("once paid").await, "ran");
    let attempt = released().args(["run", "-n", "stock", "--", "true"]).output().unwrap();
    assert_eq!(attempt.status.code(), Some(75));
    assert_eq!(ours.ask("release").await, "released");

    let _holder = peer::released_holder(released()).await;
    for ahead in [2 * DAY, 0] {
        clock.set(ahead);
        assert_eq!(ours.ask("try").await, "busy", "{ahead}");
    }
}

#[tokio::test]
#[ignore = "needs libfaketime and the released command: run scripts/test"]
async fn a_detached_lock_outlives_its_process_and_any_step() {
    let (place, clock) = (Place::new(Kind::Sqlite).await, WallClock::new());
    let holder = peer::holder(clock.peer(), &place.url(), SHORT).await;
    let handle = holder.ask("detach").await.parse().unwrap();
    holder.kill();
    let released_attempt = || {
        let mut command = clock.shown_to(testkit::released::command());
        command.env("FENCEPOST_STORE", place.url()).args(["run", "-n", "stock", "--", "true"]);
        command.output().unwrap().status.code()
    };
    assert_eq!(released_attempt(), Some(75));
    for ahead in [DAY, -DAY, 0] {
        clock.set(ahead);
        let rival = peer::start(clock.peer(), &place.url(), LONG).await;
        assert_eq!(rival.ask("try").await, "busy", "{ahead}");
        assert_eq!(released_attempt(), Some(75), "{ahead}");
        rival.kill();
    }
    place.client().await.resume(&handle).await.unwrap().release().await.unwrap();
    assert_eq!(released_attempt(), Some(0));
}

#[tokio::test]
async fn a_detached_lock_lasts_through_a_reboot_and_no_longer_for_it() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    for name in ["current", "overdue"] {
        let _handle = client.mutex(name).lock().await.unwrap().detach(LONG).await.unwrap();
    }
    client.close().await.unwrap();
    place
        .execute(
            "UPDATE fencepost_clock SET boot = boot - 31536000000000, boot_id = -1;\
             UPDATE fencepost_tickets SET expires = (unixepoch() - 60) * 1000000 \
             WHERE name = CAST('overdue' AS BLOB)",
        )
        .await;
    let client = place.client().await;
    assert!(client.mutex("current").try_lock().await.unwrap().is_none());
    assert!(client.mutex("overdue").try_lock().await.unwrap().is_some());
}

#[tokio::test]
async fn a_reboot_prolongs_no_ticket_and_no_record() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    run_once(&client, "paid").await;
    client.close().await.unwrap();
    // The last boot was a year earlier, and a power cut took the client's file.
    place.crowd(1, "'stock'").await;
    place
        .execute(
            "UPDATE fencepost_clock SET boot = boot - 31536000000000;\
             UPDATE fencepost_tickets SET expires = (unixepoch() - 60) * 1000000;\
             UPDATE fencepost_records SET expires = (unixepoch() - 60) * 1000000",
        )
        .await;
    let client = place.client().await;
    assert!(client.mutex("stock").try_lock().await.unwrap().is_some());
    assert!(!run_once(&client, "paid").await.is_replayed());
}

#[tokio::test]
async fn a_container_with_its_own_uptime_keeps_the_same_time() {
    let place = Place::new(Kind::Sqlite).await;
    let client = place.client().await;
    place.crowd(1, "'stock'").await;
    place.execute("UPDATE fencepost_tickets SET expires = (unixepoch() + 600) * 1000000").await;
    let container = peer::command(&["unshare", "--map-root-user", "--time", "--boottime=86400"]);
    let rival = peer::start(container, &place.url(), LONG).await;
    assert_eq!(rival.ask("try").await, "busy");
    let expired = "UPDATE fencepost_tickets SET expires = (unixepoch() - 1) * 1000000";
    place.execute(expired).await;
    let _guard = client.mutex("stock").try_lock().await.unwrap().unwrap();
    assert_eq!(rival.ask("try").await, "busy");
}
