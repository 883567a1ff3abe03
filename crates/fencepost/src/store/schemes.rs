//! Chooses the store that a URL names.

use std::sync::Arc;

use super::{Context, Store, StoreUrl};
use crate::base::error::{Error, Result};

/// Connects, and proves that the store answers. A bad URL fails before anything is sent.
pub(crate) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let feature = feature_of(&url.scheme)?;
    match feature {
        "memory" => super::memory::connect(url, context),
        #[cfg(feature = "local")]
        "local" => super::sql::local::connect(url, context).await,
        #[cfg(feature = "redis")]
        "redis" => super::redis::connect(url, context).await,
        #[cfg(feature = "zookeeper")]
        "zookeeper" => super::zookeeper::connect(url, context).await,
        #[cfg(feature = "postgres")]
        "postgres" => super::sql::postgres::connect(url, context).await,
        #[cfg(feature = "mysql")]
        "mysql" => super::sql::mysql::connect(url, context).await,
        _ => Err(Error::invalid(format!(
            "{}: URLs need fencepost's Cargo feature {feature:?}, which this build lacks",
            url.scheme
        ))),
    }
}

fn feature_of(scheme: &str) -> Result<&'static str> {
    Ok(match scheme {
        "memory" => "memory",
        "local" => "local",
        "redis" | "redis+sentinel" | "redis+cluster" => "redis",
        "rediss" | "rediss+sentinel" | "rediss+cluster" => "redis",
        "zk" => "zookeeper",
        "postgres" | "postgresql" => "postgres",
        "mysql" | "mariadb" => "mysql",
        _ => {
            return Err(Error::invalid(format!(
                "unknown scheme {scheme:?} in the store URL; use local:, redis://, rediss://, \
                 redis+sentinel://, redis+cluster://, zk://, postgres://, mysql:// or memory:"
            )));
        }
    })
}
