//! Real servers on loopback, and the means to make them fail.

pub mod deployment;
pub mod java;
pub mod local;
pub mod network;
pub mod process;
pub mod proxy;
pub mod redis;
pub mod released;
pub mod sql;
pub mod tls;
pub mod wait;
pub mod zookeeper;
