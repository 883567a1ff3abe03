//! The locks that are compared, each used as its documentation advises.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use redis::aio::MultiplexedConnection;
use redis::{AsyncTypedCommands, ExistenceCheck, Script, SetExpiry, SetOptions};
use sqlx::mysql::MySqlPoolOptions;
use sqlx::postgres::{PgAdvisoryLock, PgPoolOptions};
use sqlx::{MySqlPool, PgPool};
use tokio::time::{Instant, sleep};

/// The lease of the peers that ask for one. It is our default.
const LEASE: Duration = Duration::from_secs(15);
const COMPARE_AND_DELETE: &str =
    "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub(crate) enum Subject {
    Fencepost,
    /// Ours, with `?layout=redisson`.
    RedissonLayout,
    /// Ours, as it was last released.
    Released,
    /// Ours, with `without_renewal_thread`.
    Threadless,
    SetNx,
    Rslock,
    RLock,
    RFairLock,
    Curator,
    Advisory,
    ForUpdate,
}

impl Subject {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Fencepost => "fencepost",
            Self::RedissonLayout => "fencepost, Redisson's layout",
            Self::Released => "fencepost's last release",
            Self::Threadless => "fencepost, with no thread of its own",
            Self::SetNx => "SET NX and a release script",
            Self::Rslock => "rslock",
            Self::RLock => "Redisson RLock",
            Self::RFairLock => "Redisson RFairLock",
            Self::Curator => "Curator InterProcessMutex",
            Self::Advisory => "sqlx PgAdvisoryLock",
            Self::ForUpdate => "SELECT FOR UPDATE",
        }
    }

    /// Its name on a worker's command line, and the start of its locks' names.
    pub(crate) fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Makes what it needs in the store, before any of its workers starts.
    pub(crate) async fn prepare(self, url: &str) -> Result<()> {
        if self == Self::ForUpdate {
            let create = sqlx::raw_sql(CREATE_THE_ROW);
            match Locker::connect(self, url, 1).await? {
                Locker::PostgresRow(pool) => _ = create.execute(&pool).await?,
                Locker::MysqlRow(pool) => _ = create.execute(&pool).await?,
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn is_java(self) -> bool {
        matches!(self, Self::RLock | Self::RFairLock | Self::Curator)
    }
}

/// One client of a Rust subject.
#[derive(Clone)]
pub(crate) enum Locker {
    Fencepost(fencepost::Client),
    SetNx(MultiplexedConnection, Script),
    Rslock(rslock::LockManager),
    Advisory(PgPool),
    PostgresRow(PgPool),
    MysqlRow(MySqlPool),
}

impl Locker {
    /// A pool gets a connection for each of its tasks, so that none waits for one.
    pub(crate) async fn connect(subject: Subject, url: &str, tasks: u32) -> Result<Self> {
        let postgres = || PgPoolOptions::new().max_connections(tasks).connect(url);
        Ok(match subject {
            Subject::Fencepost => Self::Fencepost(fencepost::Client::connect(url).await?),
            Subject::RedissonLayout => {
                Self::Fencepost(fencepost::Client::connect(format!("{url}?layout=redisson")).await?)
            }
            Subject::Threadless => Self::Fencepost(
                fencepost::Client::builder(url).without_renewal_thread().connect().await?,
            ),
            Subject::SetNx => {
                let connection =
                    redis::Client::open(url)?.get_multiplexed_async_connection().await?;
                Self::SetNx(connection, Script::new(COMPARE_AND_DELETE))
            }
            Subject::Rslock => Self::Rslock(rslock::LockManager::new(vec![url])),
            Subject::Advisory => Self::Advisory(postgres().await?),
            Subject::ForUpdate if url.starts_with("postgres") => {
                Self::PostgresRow(postgres().await?)
            }
            Subject::ForUpdate => {
                Self::MysqlRow(MySqlPoolOptions::new().max_connections(tasks).connect(url).await?)
            }
            Subject::Released | Subject::RLock | Subject::RFairLock | Subject::Curator => {
                anyhow::bail!("{} runs in another program", subject.title())
            }
        })
    }

    /// Takes the lock, works, and waits for the release. Returns when it was granted.
    pub(crate) async fn turn(&mut self, name: &str, work: Duration) -> Result<Instant> {
        let hold = async {
            let granted = Instant::now();
            if !work.is_zero() {
                sleep(work).await;
            }
            granted
        };
        let granted;
        match self {
            Self::Fencepost(client) => {
                let guard = client.mutex(name).lock().await?;
                granted = hold.await;
                guard.release().await?;
            }
            Self::SetNx(connection, release) => {
                let id = format!("{:032x}", fastrand::u128(..));
                let options = SetOptions::default()
                    .conditional_set(ExistenceCheck::NX)
                    .with_expiration(SetExpiry::PX(LEASE.as_millis().try_into()?));
                while connection.set_options(name, &id, options.clone()).await?.is_none() {}
                granted = hold.await;
                release.key(name).arg(&id).invoke_async::<()>(connection).await?;
            }
            Self::Rslock(manager) => {
                let lock = manager.acquire_no_guard(name, LEASE).await?;
                granted = hold.await;
                manager.unlock(&lock).await;
            }
            Self::Advisory(pool) => {
                let lock = PgAdvisoryLock::new(name);
                let guard = lock.acquire(pool.acquire().await?).await?;
                granted = hold.await;
                guard.release_now().await?;
            }
            Self::PostgresRow(pool) => {
                let mut transaction = pool.begin().await?;
                sqlx::query(LOCK_THE_ROW).fetch_one(&mut *transaction).await?;
                granted = hold.await;
                transaction.commit().await?;
            }
            Self::MysqlRow(pool) => {
                let mut transaction = pool.begin().await?;
                sqlx::query(LOCK_THE_ROW).fetch_one(&mut *transaction).await?;
                granted = hold.await;
                transaction.commit().await?;
            }
        }
        Ok(granted)
    }
}

const CREATE_THE_ROW: &str = "CREATE TABLE IF NOT EXISTS stock (id INT PRIMARY KEY);
                              DELETE FROM stock; INSERT INTO stock VALUES (1)";
const LOCK_THE_ROW: &str = "SELECT id FROM stock WHERE id = 1 FOR UPDATE";
