//! Redis in each of its deployments.
//!
//! `FENCEPOST_TEST_REDIS_SERVER` names another program to run in place of `redis-server`, such as
//! another version of Redis or Valkey.

mod cluster;
mod layout;
mod monitor;
mod options;
mod replicated;
mod sentinel;
mod server;
mod subscriber;

pub use self::cluster::{Cluster, Migration};
pub use self::layout::{Layout, with_option};
pub use self::monitor::Monitor;
pub use self::options::Options;
pub use self::replicated::Replicated;
pub use self::sentinel::Sentinel;
pub use self::server::{Server, major_version};
pub use self::subscriber::Subscriber;
