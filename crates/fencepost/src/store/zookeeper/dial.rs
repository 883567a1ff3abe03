//! Opening sessions with the transport.

use std::time::Duration;

use zookeeper_client as zk;

use super::failure::Explain;
use super::probe;
use super::settings::Settings;
use crate::error::{Error, Result};

/// A session that is closed when its last handle is dropped.
pub(super) async fn session(settings: &Settings, timeout: Duration) -> Result<zk::Client> {
    connect(settings, connector(settings, timeout)).await
}

/// A session that is left to expire, a timeout after its last handle is dropped.
pub(super) async fn abandoned(settings: &Settings, timeout: Duration) -> Result<zk::Client> {
    connect(settings, connector(settings, timeout).with_detached()).await
}

fn connector(settings: &Settings, timeout: Duration) -> zk::Connector {
    // The transport leaves a server that is silent for this long, much as the driver gives up a
    // call. That leaves time to reach another within the lease.
    let silence = (timeout / 5).clamp(Duration::from_millis(500), Duration::from_secs(3));
    let mut connector = zk::Client::connector()
        .with_session_timeout(timeout)
        .with_connection_timeout(silence)
        .with_fail_eagerly();
    if let Some(digest) = &settings.digest {
        connector = connector.with_auth("digest", digest.as_bytes());
    }
    if let Some(tls) = &settings.tls {
        connector = connector.with_tls(tls.transport.clone());
    }
    connector
}

async fn connect(settings: &Settings, connector: zk::Connector) -> Result<zk::Client> {
    let servers = settings.connect_string();
    let mut outcome = connector.clone().connect(&servers).await;
    if let Err(zk::Error::NoHosts | zk::Error::Timeout) = outcome {
        // A server that answers the probe was only slow.
        probe::any_serves(settings).await?;
        outcome = connector.connect(&servers).await;
    }
    let zk = outcome.explain("open a session on", &servers)?;
    zk.chroot(&settings.chroot).map_err(|_| Error::invalid("the store URL's chroot is no path"))
}
