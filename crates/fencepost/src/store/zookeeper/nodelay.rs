//! Turns off Nagle's algorithm on the transport's socket.
//!
//! With it on, a request that closely follows another waits for the first one's reply, which
//! undoes the pipelining. The transport neither sets `TCP_NODELAY` nor lends its socket, so the
//! socket is found by its peer among the process's open files. If that fails, locks are slower
//! and nothing else.

use super::settings::{Settings, port_of};
use crate::store::url::Host;

pub(super) async fn set(settings: &Settings, server: &Host) {
    // With TLS the socket leads to a tunnel, which sees to this.
    if settings.tls().is_some() {
        return;
    }
    let (host, port) = (server.name.clone(), port_of(server));
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || set_now(&host, port)).await {
        tracing::debug!(%error, "cannot set TCP_NODELAY, so requests may wait for each other");
    }
}

#[cfg(unix)]
fn set_now(host: &str, port: u16) -> std::io::Result<()> {
    use std::net::{SocketAddr, ToSocketAddrs};
    use std::os::fd::{BorrowedFd, RawFd};

    use rustix::net::{getpeername, sockopt};

    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    for entry in std::fs::read_dir("/dev/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        let Some(number) = number.filter(|number| *number >= 0) else { continue };
        #[allow(unsafe_code)]
        // SAFETY: its owner may close the descriptor meanwhile, and the number may be reused. It
        // is never read, written, duplicated or closed here, so the worst outcomes are an error
        // and `TCP_NODELAY` on some other socket.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        let peer = getpeername(file).ok().flatten().and_then(|it| SocketAddr::try_from(it).ok());
        if peer.is_some_and(|peer| addresses.contains(&peer)) {
            // It fails only for a socket that has just been closed.
            let _ = sockopt::set_tcp_nodelay(file, true);
        }
    }
    Ok(())
}

#[cfg(not(unix))]
fn set_now(_: &str, _: u16) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
