//! Row locks, fencing and run-once inside your own transaction, on PostgreSQL, MySQL and SQLite.
//!
//! The calls take sqlx's transactions as they are, and those of any other driver through
//! [`SqlDriver`].
//!
//! | | Use it when |
//! |---|---|
//! | [`lock`] | all that the lock protects is in this database |
//! | [`Held::fence`](crate::Held::fence) | you hold a lock of any store, and write to this database |
//! | [`once`] | a request may arrive twice, and its writes must apply once |
//!
//! All three are right at READ COMMITTED, REPEATABLE READ and SERIALIZABLE, and none commits your
//! transaction. They need no [`Client`](crate::Client) of this database.
//!
//! ```
//! # #[cfg(not(feature = "local"))] fn main() {}
//! # #[cfg(feature = "local")]
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! use fencepost::{Client, transaction};
//!
//! let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
//! transaction::create_tables(&pool).await?;
//! # sqlx::query("CREATE TABLE accounts AS SELECT 0 AS balance").execute(&pool).await?;
//!
//! // A lock that ends with the commit.
//! let mut tx = pool.begin().await?;
//! transaction::lock(&mut tx, "order/7").await?;
//! tx.commit().await?;
//!
//! // A lock on any store, whose stale holders the database refuses.
//! let client = Client::connect("memory:").await?;
//! client.mutex("stock/42").lock().run(async |held| {
//!     let mut tx = pool.begin().await?;
//!     held.fence(&mut tx).await?;
//!     anyhow::Ok(tx.commit().await?)
//! }).await?;
//!
//! // A callback that arrives twice and is credited once.
//! for repeated in [false, true] {
//!     let mut tx = pool.begin().await?;
//!     let outcome = transaction::once(&mut tx, "recharge", "payment-1").run(async |tx| {
//!         sqlx::query("UPDATE accounts SET balance = balance + 5").execute(&mut **tx).await?;
//!         anyhow::Ok("credited".to_owned())
//!     }).await?;
//!     tx.commit().await?;
//!     assert_eq!(outcome.is_replayed(), repeated);
//! }
//! # Ok(()) }
//! ```
//!
//! # Retrying
//!
//! A database may abort any transaction to break a deadlock or to keep its isolation level. Run
//! the whole transaction again whenever [`should_retry`] says so.
//!
//! # Tables
//!
//! Call [`create_tables`] at start-up, or put [`schema`](crate::schema()) in your migrations.
//! Otherwise PostgreSQL and SQLite make the tables inside the first transaction that needs them,
//! and others wait 5 seconds for it to end. MySQL cannot without committing, so there the call fails.
//!
//! A call is [`Refused`](crate::ErrorKind::Refused), with the remedy, if the tables could not
//! exclude anyone: on MySQL if they are not InnoDB, and on PostgreSQL if the database has them in
//! another schema than the one that the session's search path leads to.

mod abandon;
mod claim;
mod drivers;
mod engine;
mod failure;
mod fence;
mod floor;
mod lock;
mod once;
mod prune;
mod routine;
mod savepoint;
mod schemas;
mod session;
pub(crate) mod tables;
mod upsert;

pub use drivers::other::{DriverTransaction, SqlDriver, SqlError};
pub use failure::should_retry;
pub use fence::Fence;
pub use lock::{Lock, lock, try_lock};
pub use once::{Once, once};
pub use prune::{prune, prune_fences};
pub use session::{SqlDatabase, SqlPool, SqlTransaction};
pub use tables::create_tables;
