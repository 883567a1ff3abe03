//! Fair, fenced distributed locks and run-once, on the store you already run.
//!
//! ```
//! use std::time::Duration;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fencepost::Result<()> {
//! let client = fencepost::Client::connect("memory:").await?;
//!
//! // One at a time, in the order of arrival. The lock is held while the closure runs.
//! client.mutex("stock/42").lock().timeout(Duration::from_secs(2)).run(async |held| {
//!     println!("selling under token {}", held.token());
//!     Ok::<_, fencepost::Error>(())
//! }).await?;
//!
//! // Once for each key, however often the callback arrives.
//! for callback in 0..3 {
//!     let once = client.once("recharge", "payment-7");
//!     let outcome = once.run(async |_| Ok::<_, fencepost::Error>(100)).await?;
//!     assert_eq!(outcome.is_replayed(), callback > 0);
//! }
//!
//! client.close().await
//! # }
//! ```
//!
//! # What to use
//!
//! | To | Call |
//! |---|---|
//! | let one in at a time | [`Client::mutex`] |
//! | serve many requests under one grant | [`Mutex::batch`] |
//! | let in many readers or one writer | [`Client::rwlock`] |
//! | let in up to *n* | [`Client::semaphore`] |
//! | hold several names without deadlock | [`Client::lock_all`] |
//! | hold a lock from one process to the next | [`Guard::detach`], [`Client::resume`] |
//! | choose a leader | [`Client::election`] |
//! | do work once for each key | [`Client::once`] |
//! | lock, fence or run once in your own transaction | [`transaction`] |
//! | block or compute under a lock, in an async program | [`Acquire::run_blocking`] |
//! | do without a runtime | [`blocking::Client`] |
//! | see who holds a lock, or break it | [`Client::status`], [`Client::break_lock`] |
//! | make your own tests lose a lock | [`MemoryStore`] |
//!
//! Each name has one first-come queue, and its locks are renewed in the background. Any future or
//! guard can be dropped at any point: the client's own thread cleans up.
//!
//! # Two mistakes that a lock does not prevent
//!
//! 1. **Unlocking before the commit.** The next holder then reads the old row. Begin and commit
//!    the transaction inside [`Acquire::run`].
//! 2. **A holder that is paused past its lease.** Another takes over, and the first wakes up and
//!    writes. Only the database can refuse that, by the rising [`Token`]: call [`Held::fence`] first
//!    in the transaction.
//!
//! # Stores
//!
//! No feature is on by default. Turn on those of the stores that you use.
//!
//! | URL | Cargo feature | |
//! |---|---|---|
//! | `memory:` | | inside one process, for tests |
//! | `local:`, `local:DIR` | `local` | the processes of one host, with no server |
//! | `redis://HOST`, `rediss://HOST` | `redis` | `?layout=redisson` shares locks with Redisson |
//! | `redis+sentinel://A,B/MASTER`, `redis+cluster://A,B` | `redis` | also as `rediss+` |
//! | `zk://A,B,C/CHROOT` | `zookeeper` | names that start with `/` are shared with Curator |
//! | `postgres://`, `postgresql://` | `postgres` | also through PgBouncer |
//! | `mysql://`, `mariadb://` | `mysql` | |
//!
//! `postgres`, `mysql` and `local` also let [`transaction`] take sqlx's transactions on PostgreSQL,
//! MySQL and SQLite. The feature `metrics` reports to the [`metrics`](https://docs.rs/metrics) crate.

#![cfg_attr(
    not(all(
        feature = "local",
        feature = "redis",
        feature = "zookeeper",
        feature = "postgres",
        feature = "mysql"
    )),
    allow(dead_code, reason = "each store uses only some of what they share")
)]

mod base;
pub mod blocking;
mod client;
mod driver;
mod lock;
pub mod once;
#[cfg(test)]
mod simulation;
mod sql;
mod store;
pub mod transaction;

pub use base::diagnosis::{Diagnosis, Finding, Severity};
pub use base::error::{Error, ErrorKind, Result};
pub use base::status::{Mode, Participant, Status};
pub use base::token::Token;
pub use client::Client;
pub use client::break_lock::Break;
pub use client::builder::ClientBuilder;
pub use lock::acquire::{Acquire, TryAcquire};
pub use lock::batch::{Batch, Submit};
pub use lock::election::{Campaign, Election, Leader, Leadership};
pub use lock::guard::{Guard, Held};
pub use lock::handle::Handle;
pub use lock::lock_all::{LockAll, MultiGuard, MultiHeld};
pub use lock::mutex::Mutex;
pub use lock::owner::Owner;
pub use lock::rwlock::RwLock;
pub use lock::semaphore::Semaphore;
pub use lock::stamp::Stamp;
pub use once::Outcome;
pub use sql::dialect::SqlDialect;
pub use store::memory::MemoryStore;
pub use transaction::tables::schema;

#[cfg(all(doctest, feature = "redis", feature = "postgres"))]
#[doc = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("CARGO_PKG_README")))]
struct Readme;

#[cfg(all(doctest, feature = "local"))]
#[doc = include_str!("../../../docs/manual/getting-started.md")]
struct GettingStarted;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/manual/testing.md")]
struct Testing;
