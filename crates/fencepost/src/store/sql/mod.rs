//! The ticket queue in tables: `local:` on SQLite, PostgreSQL and MySQL.
//!
//! A join draws the next number from its name's counter and inserts a row, in one commit. That
//! number is its place in the queue and its token. **No grant is ever written down**: a ticket
//! holds if the rows ahead of it leave room. Rows ahead can only go or become readers, so what one
//! committed snapshot shows to hold, holds for good, and any client may tell its owner so.
//!
//! Each transaction is sent whole in one message, so a server never waits for a client while it
//! holds a lock.
//!
//! Start with `store.rs`, then `batch.rs` and `statements.rs`.

#[cfg(feature = "_sql_server")]
mod address;
mod backend;
mod batch;
mod connection;
mod connector;
#[cfg(feature = "_sql_server")]
mod diagnose;
#[cfg(feature = "_sql_server")]
mod dial;
mod dialect;
mod failure;
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
mod handover;
mod inspect;
mod lazy;
#[cfg(feature = "local")]
pub(super) mod local;
#[cfg(feature = "mysql")]
pub(super) mod mysql;
mod name_batch;
mod notice;
mod pool;
#[cfg(feature = "postgres")]
pub(super) mod postgres;
mod records;
mod snapshot;
mod statements;
mod store;
mod sweep;
#[cfg(feature = "_sql_server")]
mod tunnel;
mod wakeup;
