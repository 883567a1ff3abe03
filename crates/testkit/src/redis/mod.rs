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
use crate::deployment::{Deployment, Recipe};

/// The deployments that the behaviour suite runs on.
pub fn recipes() -> Vec<Recipe> {
    macro_rules! recipe {
        ($name:literal, $layout:ident, $start:ident, proxyable: $proxyable:literal) => {
            Recipe {
                name: $name,
                proxyable: $proxyable,
                start: || Box::pin(async { Layout::$layout.wrap($start().await) }),
            }
        };
    }
    vec![
        recipe!("redis", Plain, single, proxyable: true),
        recipe!("redis_redisson", Redisson, single, proxyable: true),
        recipe!("redis_sentinel", Plain, sentinel, proxyable: false),
        recipe!("redis_sentinel_redisson", Redisson, sentinel, proxyable: false),
        recipe!("redis_cluster", Plain, cluster, proxyable: false),
        recipe!("redis_cluster_redisson", Redisson, cluster, proxyable: false),
    ]
}

async fn single() -> impl Deployment {
    Server::launch(Options::new().persistent()).await
}

async fn sentinel() -> impl Deployment {
    Sentinel::launch(Options::new().persistent(), 1).await
}

async fn cluster() -> impl Deployment {
    Cluster::launch(Options::new().persistent(), 0).await
}
