//! Wake-ups on `local:`, where a waiter also polls four times a second, whatever its lease.

use rustix::process::Signal;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection};
use testkit::deployment::Deployment;
use testkit::local::Local;

use super::site::{Site, Version};
use crate::host::{state_of, until};

/// Answers how many rows it changed.
pub(super) async fn execute(store: &Local, sql: &str) -> u64 {
    let file = SqliteConnectOptions::new().filename(store.directory().join("fencepost.db"));
    let mut database = file.connect().await.unwrap();
    let done = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut database).await.unwrap();
    database.close().await.unwrap();
    done.rows_affected()
}

/// The waiter is frozen during the release, and another's ticket is then moved ahead of it. Its
/// polls find the lock busy, so only the message on its socket can start its command.
pub(super) async fn a_release_wakes(store: &Local, one: Version, other: Version) {
    let site = Site::new(&store.url());
    let _decoy = site.hold(one, "run NAME-decoy");
    let holder = site.hold(one, "run NAME");
    let waiter = site.queue(other, "run NAME");
    let later = site.queue(other, "run NAME");

    // With the write lock in our hands, it cannot be frozen in the middle of a write.
    store.stop().await;
    waiter.running.signal(Signal::STOP);
    until("the waiter is stopped", || state_of(waiter.running.id()) == Some('T'));
    store.start().await;
    holder.release();

    let name = site.name();
    let block = format!(
        "UPDATE fencepost_tickets SET name = CAST('{name}' AS BLOB), token = 1
         WHERE name = CAST('{name}-decoy' AS BLOB)"
    );
    assert_eq!(execute(store, &block).await, 1);
    assert_eq!(site.pids(other, "waiters"), [waiter.pid(), later.pid()]);
    waiter.running.signal(Signal::CONT);
    waiter.granted();
}
