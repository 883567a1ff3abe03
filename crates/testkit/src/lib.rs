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
pub mod stores;
pub mod tls;
pub mod wait;
pub mod zookeeper;

/// For property tests, so that they try the same cases in every run.
pub fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
