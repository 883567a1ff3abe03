//! A connection to a server: TCP or a Unix socket, with or without TLS.

use std::io;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::tls::Tls;
use super::url::Host;
use crate::base::error::{Error, Result};

pub(super) trait Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Socket for T {}

/// A host that starts with `/` is a Unix socket. The caller sets the time limit.
pub(super) async fn open(host: &str, port: u16, tls: Option<&Tls>) -> Result<Box<dyn Socket>> {
    let socket = connect(host, port).await.map_err(|error| {
        let server = Host { name: host.to_owned(), port: (!host.starts_with('/')).then_some(port) };
        Error::unreachable(format_args!("{server}: {error}")).caused_by(error)
    })?;
    match tls {
        Some(tls) => Ok(Box::new(tls.handshake(socket, host).await?)),
        None => Ok(socket),
    }
}

async fn connect(host: &str, port: u16) -> io::Result<Box<dyn Socket>> {
    #[cfg(unix)]
    if host.starts_with('/') {
        return Ok(Box::new(tokio::net::UnixStream::connect(host).await?));
    }
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// Carries bytes both ways, for a driver that takes no socket of ours. It ends with either side,
/// since a server that has gone silent would never close its own.
#[cfg(any(feature = "_sql_server", feature = "zookeeper"))]
pub(super) async fn relay(mut driver: TcpStream, server: Box<dyn Socket>) {
    let (mut requests, mut to_driver) = driver.split();
    let (mut replies, mut to_server) = tokio::io::split(server);
    let outcome = tokio::select! {
        outcome = tokio::io::copy(&mut requests, &mut to_server) => outcome,
        outcome = tokio::io::copy(&mut replies, &mut to_driver) => outcome,
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a connection to the store has ended");
    }
}
