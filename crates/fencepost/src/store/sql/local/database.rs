//! A connection to the directory's database, which outlives the deletion of its files.
//!
//! SQLite makes a missing file anew, and connections to the old one and the new one would each
//! grant the same lock. So nobody opens the database while a connection has other files open. That
//! connection soon notices, saves its log if it can, and closes once nobody relies on it.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::clients::Clients;
use super::clock::{self, Follower};
use super::directory;
use super::files::{DATABASE, Files, LOG};
use super::presence::{self, Presence};
use super::sqlite::{BUSY_PAUSE, Sqlite};
use crate::sql::fault::Fault;
use crate::sql::store_tables;
use crate::store::sql::connection::{Connection, Row};
use crate::store::sql::dialect::{LOCK_WAIT, span};

/// Starts a script whose writes must last. They are also copied out of the log, which looks like
/// a temporary file to people and to cleaners.
pub(super) const DURABLY: &str = "PRAGMA synchronous = FULL;";

/// Marks a script that waits only briefly for the write lock.
pub(super) const BRIEFLY: &str = "/* briefly */";

/// A log up to this size outlives the last connection. The next client reads it in less time
/// than it takes to flush it into the database and start another.
const LONGEST_KEPT_LOG: u64 = 512 * 1024;
/// How often an idle connection looks for deleted files and for steps of the clock.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long connections wait for each other once files have been deleted.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// How long a durable write waits to be copied out of the log, where it is on the disk already.
const CHECKPOINT_WAIT: Duration = Duration::from_millis(50);
const WAIT_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Database {
    /// Empty once its files have been deleted.
    slot: Arc<Mutex<Option<Open>>>,
    /// For scripts with [`BRIEFLY`].
    pub brief_lock_wait: Duration,
}

struct Open {
    connection: Sqlite,
    directory: PathBuf,
    clients: Clients,
    client: u64,
    files: Files,
    clock: Follower,
    _presence: Presence,
}

impl Database {
    pub(super) async fn open(directory: PathBuf, client: u64) -> sqlx::Result<Self> {
        let started = Instant::now();
        let mut open = loop {
            match Open::attempt(directory.clone(), client).await? {
                Some(open) => break open,
                None if started.elapsed() < LONGEST_WAIT => sleep(WAIT_INTERVAL).await,
                None => {
                    return Err(outage(
                        "the database's files were deleted while in use, and a process still \
                         relies on the old ones: wait for its lease to end, or end that process",
                    ));
                }
            }
        };
        open.prepare().await?;
        let shared = Arc::new(Mutex::new(Some(open)));
        tokio::spawn(watch(Arc::downgrade(&shared)));
        Ok(Self { slot: shared, brief_lock_wait: LOCK_WAIT })
    }
}

#[async_trait]
impl Connection for Database {
    async fn run_into(&mut self, script: String, rows: &mut Vec<Row>) -> sqlx::Result<()> {
        let wait = if script.contains(BRIEFLY) { self.brief_lock_wait } else { LOCK_WAIT };
        let give_up_at = Instant::now() + wait;
        let (mut slot, script) = (self.slot.lock().await, Arc::<str>::from(script));
        loop {
            let open = current(&mut slot)?;
            open.follow_clock().await?;
            let Some(found) = open.connection.attempt(&script, give_up_at).await? else {
                sleep(BUSY_PAUSE).await;
                continue;
            };
            // What went into a deleted file must not be acknowledged.
            let open = current(&mut slot)?;
            if script.contains(DURABLY) && !open.connection.checkpoint(CHECKPOINT_WAIT).await {
                tracing::debug!("the log was left for a later checkpoint");
            }
            rows.extend(found);
            return Ok(());
        }
    }

    async fn end(self: Box<Self>) {
        let Some(mut open) = self.slot.lock().await.take() else { return };
        if open.is_outdated() {
            open.save_log().await;
        } else if open.directory.join(LOG).metadata().is_ok_and(|log| log.len() > LONGEST_KEPT_LOG)
        {
            open.connection.keep_log_on_close(false).await;
        }
        open.connection.close().await;
    }
}

impl Drop for Database {
    /// The failure for which it is dropped may have come of a deletion.
    fn drop(&mut self) {
        if let (Ok(mut slot), Ok(_)) = (self.slot.try_lock(), Handle::try_current()) {
            let _ = current(&mut slot);
        }
    }
}

impl Open {
    /// Returns `None` while another connection has other files open.
    async fn attempt(directory: PathBuf, client: u64) -> sqlx::Result<Option<Self>> {
        // It may have been deleted since the client connected.
        directory::create(&directory)?;
        let (before, clients) = (Files::of(&directory)?, Clients::new(&directory));
        if before.database.is_none() && before.log.is_some() {
            return Err(sqlx::Error::Configuration(
                "it was deleted with its run-once records, and its log was not: restore it, or \
                 delete the whole directory to start afresh"
                    .into(),
            ));
        }
        if presence::has_other_files(&directory, before)
            || (!before.are_complete() && clients.has_unannounced())
        {
            return Ok(None);
        }
        let mut connection = Sqlite::open(&directory).await?;
        if before.database.is_none() {
            // The log's files take their mode from this one.
            directory::share(&directory.join(DATABASE));
        }
        // The cache is in KiB: another connection's write empties it, and the system has its own.
        // The query opens the log.
        let settings = "PRAGMA journal_mode = WAL;PRAGMA cache_size = -128;\
                        SELECT 1 FROM sqlite_schema LIMIT 1;";
        connection.run(settings).await?;
        let files = Files::of(&directory)?;
        let _presence = Presence::of_connection(&directory, files);
        let is_sure = files.are_complete() && (files == before || !before.are_complete());
        if !is_sure || presence::has_other_files(&directory, files) {
            connection.close().await;
            return Ok(None);
        }
        let clock = Follower::default();
        Ok(Some(Self { connection, directory, clients, client, files, clock, _presence }))
    }

    /// Every statement reads the clock's table, so it cannot wait until one misses it.
    async fn prepare(&mut self) -> sqlx::Result<()> {
        match self.follow_clock().await {
            Err(error) if Fault::of(&error) == Fault::MissingTable => {
                let tables = [store_tables::SQLITE, clock::TABLE].concat();
                self.connection.run(&format!("BEGIN IMMEDIATE;{tables}COMMIT;")).await?;
                self.follow_clock().await
            }
            outcome => outcome,
        }
    }

    async fn follow_clock(&mut self) -> sqlx::Result<()> {
        self.clock.follow(&mut self.connection, &self.clients).await
    }

    fn is_outdated(&self) -> bool {
        Files::of(&self.directory).ok() != Some(self.files)
    }

    /// Answers whether the next connection will see all that this one does.
    async fn save_log(&mut self) -> bool {
        match Files::of(&self.directory) {
            Ok(now) if now.database != self.files.database => false,
            Ok(now) if now.log.is_none() => self.connection.checkpoint(LONGEST_WAIT).await,
            // Where there is another log, ours no longer fits the database.
            Ok(now) => now.log == self.files.log,
            Err(_) => false,
        }
    }

    /// If this client's tickets are lost, it keeps everyone out until their guards have ended.
    async fn retire(mut self) {
        if !self.save_log().await {
            let query = format!(
                "SELECT COALESCE(MAX(expires) - {}, 0) FROM fencepost_tickets WHERE client = {}",
                clock::now(),
                self.client.cast_signed()
            );
            let left = self.connection.numbers(&query).await.ok().and_then(|mut left| left.pop());
            sleep(left.map_or(crate::base::lease::DEFAULT, span)).await;
        }
        self.connection.close().await;
    }
}

/// The connection, if its files are still those that a newcomer would open.
fn current(slot: &mut Option<Open>) -> sqlx::Result<&mut Open> {
    if let Some(outdated) = slot.take_if(|open| open.is_outdated()) {
        tokio::spawn(outdated.retire());
    }
    slot.as_mut().ok_or_else(|| outage("the database's files were deleted or replaced"))
}

async fn watch(shared: Weak<Mutex<Option<Open>>>) {
    loop {
        sleep(WATCH_INTERVAL).await;
        let Some(shared) = shared.upgrade() else { return };
        let mut slot = shared.lock().await;
        let Ok(open) = current(&mut slot) else { return };
        // Clients on the wall clock take our tickets for expired until they are moved.
        if open.clock.sees_step() && open.follow_clock().await.is_err() {
            *slot = None;
        }
    }
}

fn outage(cause: &str) -> sqlx::Error {
    io::Error::other(cause).into()
}
