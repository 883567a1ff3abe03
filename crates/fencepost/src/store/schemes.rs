//! The table of stores, by the schemes of their URLs. A new store is one row here.

use std::sync::Arc;
use std::time::Duration;

use super::{Context, Store, StoreUrl};
use crate::base::error::{Error, Result};
use crate::base::lease;

type Open = fn(StoreUrl, Context) -> Result<Arc<dyn Store>>;

pub(crate) struct Backend {
    schemes: &'static [&'static str],
    /// The Cargo feature that brings it.
    feature: &'static str,
    open: Option<Open>,
    pub default_lease: Duration,
    /// It lives in this process, on the clock of the caller's runtime.
    pub in_process: bool,
}

macro_rules! backend {
    ($feature:literal, $schemes:expr, $open:expr) => {
        Backend {
            schemes: &$schemes,
            feature: $feature,
            #[cfg(feature = $feature)]
            open: Some($open),
            #[cfg(not(feature = $feature))]
            open: None,
            default_lease: lease::DEFAULT,
            in_process: false,
        }
    };
}

#[rustfmt::skip]
const BACKENDS: &[Backend] = &[
    backend!("local", ["local"], super::sql::local::open),
    backend!(
        "redis",
        ["redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster"],
        super::redis::open
    ),
    Backend {
        // An ensemble may take 11 s to replace a silent leader, and a guard there counts on only
        // half of its session. This is the longest session that a stock server gives.
        default_lease: Duration::from_secs(40),
        ..backend!("zookeeper", ["zk"], super::zookeeper::open)
    },
    backend!("postgres", ["postgres", "postgresql"], super::sql::postgres::open),
    backend!("mysql", ["mysql", "mariadb"], super::sql::mysql::open),
    Backend {
        schemes: &["memory"],
        feature: "",
        open: Some(super::memory::open),
        default_lease: lease::DEFAULT,
        in_process: true,
    },
];

pub(crate) fn backend(url: &StoreUrl) -> Result<&'static Backend> {
    let scheme = url.scheme.as_str();
    BACKENDS.iter().find(|backend| backend.schemes.contains(&scheme)).ok_or_else(|| {
        let known: Vec<_> = BACKENDS.iter().flat_map(|backend| backend.schemes).copied().collect();
        Error::invalid(format!(
            "unknown scheme {scheme:?} in the store URL; use one of {}:",
            known.join(": ")
        ))
    })
}

/// Checks the URL, and sends nothing. It must be called inside the client's runtime.
pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let Backend { open, feature, .. } = backend(&url)?;
    let open = open.ok_or_else(|| {
        Error::invalid(format!(
            "{}: URLs need fencepost's Cargo feature {feature:?}, which this build lacks",
            url.scheme
        ))
    })?;
    open(url, context)
}
