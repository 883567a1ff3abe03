//! What is particular to one store, its deployments and its peers. What all stores share is in
//! the behaviour suite.

#[cfg(feature = "redis")]
mod redis;
#[cfg(all(feature = "local", feature = "postgres", feature = "mysql"))]
mod shop;
#[cfg(all(feature = "local", feature = "postgres", feature = "mysql"))]
mod sql;
#[allow(dead_code, reason = "a build with few features uses only some")]
mod steps;
#[cfg(all(feature = "local", feature = "postgres", feature = "mysql"))]
mod transaction;
#[cfg(feature = "zookeeper")]
mod zookeeper;
