//! The built command, run as its users run it: real processes, terminals and servers.
#![cfg(all(target_os = "linux", feature = "local"))]

#[cfg(feature = "postgres")]
mod fence;
mod flock;
mod handles;
mod host;
mod job_control;
mod leftovers;
mod limits;
mod nesting;
mod once;
mod operate;
#[cfg(feature = "redis")]
mod outages;
mod pty;
#[cfg(feature = "redis")]
mod recipes;
#[cfg(feature = "redis")]
mod redis;
#[cfg(all(feature = "redis", feature = "zookeeper", feature = "postgres", feature = "mysql"))]
#[path = "../released/mod.rs"]
mod released;
mod run;
mod schema;
mod settings;
mod stores;
mod supervision;
mod usage;
