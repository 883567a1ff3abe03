//! Opening sessions with the transport.
//!
//! The transport sends a login right behind its request for a session. A server on Netty, as each
//! with TLS is, may answer the login first, and the transport then hangs up. It tries again by
//! itself when it reconnects, but not when it first connects.

use std::time::Duration;

use futures_util::future::join_all;
use zookeeper_client as zk;

use super::failure::Explain;
use super::probe;
use super::settings::Settings;
use crate::base::error::{Error, Result};
use crate::store::url::Host;

/// How often a login is sent with the request, to a server that takes it in no other way.
const LOGIN_ATTEMPTS: usize = 8;
/// Of the session that tells servers apart. It must not expire meanwhile, however short the lease.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(15);

/// A session that is closed when its last handle is dropped.
pub(super) async fn session(settings: &Settings, timeout: Duration) -> Result<zk::Client> {
    connect(settings, connector(settings, timeout)).await
}

/// A session that is left to expire, a timeout after its last handle is dropped.
pub(super) async fn abandoned(settings: &Settings, timeout: Duration) -> Result<zk::Client> {
    connect(settings, connector(settings, timeout).with_detached()).await
}

/// The timeout that this server gives to a session that asks for `timeout`, if it answers.
pub(super) async fn timeout_at(
    settings: &Settings,
    server: &Host,
    timeout: Duration,
) -> Option<Duration> {
    let server = settings.endpoint(server);
    let zk = connect_then_log_in(settings, connector(settings, timeout), &server).await.ok()?;
    Some(zk.session_timeout())
}

/// For a URL in which one server stands alone. Any other host must be that server by another name,
/// or each would grant the same lock. Only the server that made a session can resume it.
pub(super) async fn check_one_server(settings: &Settings) -> Result<()> {
    if settings.servers.len() == 1 {
        return Ok(());
    }
    let first = abandoned(settings, TRIAL_TIMEOUT).await?;
    let (trial, mut states) = (first.session().clone(), first.state_watcher());
    // Left open it would reconnect, and the server that it reached would hang up on our question.
    drop(first);
    while !states.state().is_terminated() {
        states.changed().await;
    }
    let resumed = join_all(settings.servers.iter().map(async |server| {
        let resuming = connector(settings, TRIAL_TIMEOUT).with_session(trial.clone());
        with_login(settings, resuming).with_detached().connect(&settings.endpoint(server)).await
    }));
    if resumed.await.iter().any(|outcome| matches!(outcome, Err(zk::Error::SessionExpired))) {
        return Err(Error::invalid(
            "the store URL's hosts are not one ensemble, so each would grant the same lock: \
             name only one, or list them all as server.N in each zoo.cfg",
        ));
    }
    Ok(())
}

fn connector(settings: &Settings, timeout: Duration) -> zk::Connector {
    // The transport leaves a server that is silent for this long, much as the driver gives up a
    // call. That leaves time to reach another within the lease.
    let silence = (timeout / 5).clamp(Duration::from_millis(500), Duration::from_secs(3));
    let mut connector = zk::Client::connector()
        .with_session_timeout(timeout)
        .with_connection_timeout(silence)
        .with_fail_eagerly();
    if let Some(tls) = &settings.tls {
        connector = connector.with_tls(tls.transport.clone());
    }
    connector
}

fn with_login(settings: &Settings, connector: zk::Connector) -> zk::Connector {
    match &settings.digest {
        Some(digest) => connector.with_auth("digest", digest.as_bytes()),
        None => connector,
    }
}

async fn connect(settings: &Settings, connector: zk::Connector) -> Result<zk::Client> {
    let servers = settings.connect_string();
    let mut outcome = with_login(settings, connector.clone()).connect(&servers).await;
    if let Err(zk::Error::NoHosts | zk::Error::Timeout) = outcome {
        // A server that answers the probe was only slow, or answered out of order.
        probe::any_serves(settings).await?;
        outcome = connect_then_log_in(settings, connector, &servers).await;
    }
    let zk = outcome.explain("open a session on", &servers)?;
    zk.chroot(&settings.chroot).map_err(|_| Error::invalid("the store URL's chroot is no path"))
}

/// It costs a round trip more, but leaves the server no two answers to swap.
async fn connect_then_log_in(
    settings: &Settings,
    connector: zk::Connector,
    servers: &str,
) -> Result<zk::Client, zk::Error> {
    let mut outcome = connector.clone().connect(servers).await;
    let Some(digest) = &settings.digest else { return outcome };
    // With `enforce.auth.enabled`, the server refuses the ping that ends the transport's handshake.
    if let Err(zk::Error::AuthFailed) = outcome {
        for _ in 0..LOGIN_ATTEMPTS {
            outcome = with_login(settings, connector.clone()).connect(servers).await;
            if !matches!(outcome, Err(zk::Error::NoHosts)) {
                break;
            }
        }
        return outcome;
    }
    let zk = outcome?;
    zk.auth("digest", digest.as_bytes()).await?;
    Ok(zk)
}
