//! Asks one server about itself outside any session, with a four-letter command.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::settings::{Settings, address_of};
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::url::Host;

const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_REPLY: u64 = 64 * 1024;

/// What each server says to `command`, in the URL's order.
pub(super) async fn ask_all(settings: &Settings, command: &'static str) -> Vec<io::Result<String>> {
    join_all(settings.servers.iter().cloned().map(|server| {
        let tls = settings.tls.as_ref().map(|tls| tls.probe.clone());
        async move { tokio::task::spawn_blocking(move || ask(&server, tls, command)).await? }
    }))
    .await
}

/// Fails with the reason why no server can open a session, which the transport does not give.
pub(super) async fn any_serves(settings: &Settings) -> Result<()> {
    let mut causes = Vec::new();
    for (server, reply) in settings.servers.iter().zip(ask_all(settings, "srvr").await) {
        let cause = match reply {
            Err(error) if is_about_certificates(&error) => {
                let message = format!("TLS with {server} failed: {error}");
                return Err(Error::new(ErrorKind::Refused, message));
            }
            Err(error) => error.to_string(),
            Ok(reply) if reply.contains("not currently serving") => "it has no quorum".to_owned(),
            Ok(reply) if reply.contains("Mode:") => return Ok(()),
            Ok(_) => "it does not answer as ZooKeeper does; check the port, the tls option and \
                      the server's maxClientCnxns"
                .to_owned(),
        };
        causes.push(format!("{server}: {cause}"));
    }
    Err(Error::unreachable(causes.join("; ")))
}

fn is_about_certificates(error: &io::Error) -> bool {
    use rustls::Error::{AlertReceived, InvalidCertificate};
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(InvalidCertificate(_) | AlertReceived(_)))
}

fn ask(server: &Host, tls: Option<Arc<ClientConfig>>, command: &str) -> io::Result<String> {
    let mut socket = Err(io::Error::other("the name has no address"));
    for address in address_of(server).to_socket_addrs()? {
        socket = socket.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    let socket = socket?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let Some(tls) = tls else { return converse(socket, command) };
    let name = server.name.clone().try_into().map_err(io::Error::other)?;
    let connection = ClientConnection::new(tls, name).map_err(io::Error::other)?;
    converse(StreamOwned::new(connection, socket), command)
}

fn converse(mut stream: impl Read + Write, command: &str) -> io::Result<String> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    let mut reply = Vec::new();
    let outcome = stream
        .write_all(command.as_bytes())
        .and_then(|()| stream.take(LONGEST_REPLY).read_to_end(&mut reply));
    match outcome {
        Err(error) if matches!(error.kind(), WouldBlock | TimedOut) => Err(io::Error::new(
            TimedOut,
            "it accepts a connection but does not answer; check the port and the tls option",
        )),
        // The server ends its reply by hanging up, and not always politely.
        Err(error) if !matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
            Err(error)
        }
        _ => Ok(String::from_utf8_lossy(&reply).into_owned()),
    }
}
