//! A database with one account in it, and ways to act on it.

use std::fmt::Debug;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use fencepost::{Client, ErrorKind, Guard, Outcome, transaction};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, Pool, Row};
use testkit::process::Talker;
use testkit::wait;

use super::{Db, KIND, crash, pause};
use crate::transaction::site::{Kind, Site};

pub(super) type Tx<'c> = sqlx::Transaction<'c, Db>;

/// Set in a copy of the test program that plays a part for a test: its words, a line each.
const PART: &str = "FENCEPOST_TEST_PART";

pub(crate) struct Bench {
    pub pool: Pool<Db>,
    pub(super) site: Site,
    test: &'static str,
}

impl Bench {
    pub(crate) async fn run(test: &'static str, case: impl AsyncFnOnce(&Self)) {
        if let Ok(part) = std::env::var(PART) {
            return match part.lines().collect::<Vec<_>>()[..] {
                ["worker", url] => crash::worker(url).await,
                ["holder", url, store, id, way] => pause::holder(url, store, id, way).await,
                _ => panic!("no such part: {part}"),
            };
        }
        let site = Site::new(KIND).await;
        let this = Self { pool: connect(&site.url(), 20).await, site, test };
        if KIND == Kind::Sqlite {
            this.execute("PRAGMA journal_mode = WAL").await;
        }
        this.execute("CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance BIGINT)").await;
        this.execute("INSERT INTO accounts VALUES (0, 0); CREATE TABLE notes (note BIGINT)").await;
        transaction::create_tables(&this.pool).await.unwrap();
        tokio::time::timeout(wait::PATIENCE * 5, case(&this)).await.expect("the case hangs");
    }

    /// Starts a process that plays `part` on this database, and waits until it is ready.
    pub(super) async fn cast(&self, part: &str, words: &[&str]) -> Talker {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let test = self.test.split_once("::").unwrap().1;
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        command.env(PART, [&[part, &self.site.url()], words].concat().join("\n"));
        let process = Talker::spawn(command);
        // The test harness speaks first.
        while !process.line().await.ends_with("ready") {}
        process
    }

    pub(super) async fn begin(&self) -> Tx<'static> {
        self.pool.begin().await.unwrap()
    }

    pub(super) async fn begin_at(&self, level: &str) -> Result<Tx<'static>> {
        Ok(self.pool.begin_with(AssertSqlSafe(level)).await?)
    }

    pub(super) async fn execute(&self, sql: &str) {
        execute(&self.pool, sql).await.unwrap();
    }

    pub(super) async fn count(&self, table: &str) -> i64 {
        number(&self.pool, &format!("SELECT count(*) FROM {table}")).await.unwrap()
    }

    /// The rows of `transaction::lock`. On Oracle's MySQL, fences keep some in that table too.
    pub(super) async fn row_locks(&self) -> i64 {
        let own = if KIND == Kind::MySql { "WHERE name NOT LIKE 'fencepost:%'" } else { "" };
        self.count(&format!("fencepost_row_locks {own}")).await
    }

    pub(super) async fn balance(&self) -> i64 {
        number(&self.pool, BALANCE).await.unwrap()
    }

    /// Credits the account under `key`, in a transaction of its own.
    pub(super) async fn recharge(&self, key: &str) -> Result<Outcome<i64>> {
        let mut tx = self.pool.begin().await?;
        let outcome = recharge(&mut tx, key).await?;
        tx.commit().await?;
        Ok(outcome)
    }

    /// Waits until `count` statements of fencepost's wait for a row.
    pub(super) async fn until_blocked(&self, count: i64) {
        let blocked = match KIND {
            Kind::Postgres => {
                "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            }
            Kind::MySql => {
                "information_schema.processlist WHERE db = database() \
                 AND info LIKE '%INSERT INTO fencepost%' AND id <> connection_id()"
            }
            // It does not show its waiters. The outcome must be the same if they come late.
            Kind::Sqlite => return tokio::time::sleep(Duration::from_millis(50)).await,
        };
        wait::until("a statement waits", || async { self.count(blocked).await >= count }).await;
    }
}

pub(super) const DROP_TABLES: &str =
    "DROP TABLE fencepost_row_locks; DROP TABLE fencepost_fences; DROP TABLE fencepost_once";

pub(super) const BALANCE: &str = "SELECT balance FROM accounts WHERE id = 0";

pub(super) async fn connect(url: &str, connections: u32) -> Pool<Db> {
    let settings = if KIND == Kind::Sqlite {
        "PRAGMA synchronous = OFF; PRAGMA busy_timeout = 60000"
    } else {
        "SELECT 1"
    };
    let options = PoolOptions::<Db>::new()
        .max_connections(connections)
        .after_connect(move |it, _| Box::pin(async move { it.execute(settings).await.map(drop) }));
    options.acquire_timeout(wait::PATIENCE).connect(url).await.unwrap()
}

pub(super) async fn execute(db: impl Executor<'_, Database = Db>, sql: &str) -> Result<()> {
    db.execute(AssertSqlSafe(sql)).await?;
    Ok(())
}

pub(super) async fn number(db: impl Executor<'_, Database = Db>, sql: &str) -> Result<i64> {
    Ok(db.fetch_one(AssertSqlSafe(sql)).await?.try_get_unchecked::<String, _>(0)?.parse()?)
}

/// A write of the caller's own, by which to see what became of its transaction.
pub(super) async fn note(tx: &mut Tx<'_>) -> Result<()> {
    execute(&mut **tx, "INSERT INTO notes VALUES (1)").await
}

/// Adds one to the account, and gives the new balance.
pub(super) async fn credit(tx: &mut Tx<'_>) -> Result<i64> {
    execute(&mut **tx, "UPDATE accounts SET balance = balance + 1 WHERE id = 0").await?;
    number(&mut **tx, BALANCE).await
}

pub(super) async fn recharge(tx: &mut Tx<'_>, key: &str) -> Result<Outcome<i64>> {
    transaction::once(tx, "recharge", key).run(async |tx| credit(tx).await).await
}

/// Runs a transaction again for as long as the database asks for that.
pub(super) async fn retrying<T, F>(mut transaction: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        match transaction().await {
            Err(error) if transaction::should_retry(error.as_ref()) => {}
            outcome => return outcome,
        }
    }
}

/// Two guards of one name, the older first. Each has a store to itself, so the older one does not
/// know that it is stale, and only the database can refuse it.
pub(super) async fn rivals(name: &str) -> (Guard, Guard) {
    let guard =
        async || Client::connect("memory:").await.unwrap().mutex(name).lock().await.unwrap();
    let older = guard().await;
    loop {
        let newer = guard().await;
        if newer.token() > older.token() {
            return (older, newer);
        }
    }
}

#[track_caller]
pub(super) fn kind<T: Debug>(outcome: Result<T, impl Into<anyhow::Error>>) -> ErrorKind {
    let error = outcome.map_err(Into::into).unwrap_err();
    error.downcast_ref::<fencepost::Error>().unwrap_or_else(|| panic!("{error:?}")).kind()
}
