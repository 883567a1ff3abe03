//! Asks one server about itself outside any session, with a four-letter command.

use std::error::Error as _;
use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::settings::{Settings, port_of};
use crate::base::error::{Error, Result};
use crate::store::url::Host;
use crate::store::{socket, tls};

const PATIENCE: Duration = Duration::from_secs(4);
const LONGEST_REPLY: u64 = 64 * 1024;

/// What each server says to `command`, in the URL's order.
pub(super) async fn ask_all(settings: &Settings, command: &str) -> Vec<Result<String>> {
    join_all(settings.servers.iter().map(|server| async move {
        timeout(PATIENCE, ask(settings, server, command)).await.unwrap_or_else(|_| {
            Err(failed(server, "it does not answer; check the port and the tls option"))
        })
    }))
    .await
}

/// Fails with the reason why no server can open a session, which the transport does not give.
pub(super) async fn any_serves(settings: &Settings) -> Result<()> {
    let mut failures = Vec::new();
    for (server, reply) in settings.servers.iter().zip(ask_all(settings, "srvr").await) {
        let error = match reply.as_deref() {
            Err(error) if !error.is_outage() => return Err(error.clone()),
            Err(error) => error.clone(),
            Ok(reply) if reply.contains("Mode:") || reply.contains("whitelist") => return Ok(()),
            Ok(reply) if reply.contains("not currently serving") => {
                failed(server, "it is starting, or has no quorum").answered()
            }
            Ok("") => failed(
                server,
                "it hangs up at once, as it does at its connection limit (maxClientCnxns, 60 for \
                 each client address by default) or if the tls option does not fit the port",
            )
            .answered(),
            Ok(_) => failed(
                server,
                "it does not answer as ZooKeeper does; check the port and the tls option",
            ),
        };
        failures.push(error);
    }
    failures.sort_by_key(|error| !error.was_answered());
    failures.into_iter().reduce(|first, other| first.noting(other)).map_or(Ok(()), Err)
}

async fn ask(settings: &Settings, server: &Host, command: &str) -> Result<String> {
    let mut socket = match socket::open(&server.name, port_of(server), settings.tls()).await {
        Err(error) if error.source().and_then(|it| it.downcast_ref()).is_some_and(is_hang_up) => {
            return Ok(String::new());
        }
        socket => socket?,
    };
    let mut reply = Vec::new();
    let exchange = async {
        socket.write_all(command.as_bytes()).await?;
        socket.take(LONGEST_REPLY).read_to_end(&mut reply).await
    };
    match exchange.await {
        // The server ends its reply by hanging up, and not always politely.
        Err(error) if !is_hang_up(&error) => {
            Err(tls::explain(&error).unwrap_or_else(|| failed(server, &error.to_string())))
        }
        _ => Ok(String::from_utf8_lossy(&reply).into_owned()),
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

fn failed(server: &Host, cause: &str) -> Error {
    Error::unreachable(format_args!("{server}: {cause}"))
}
