//! TLS for the transport, whose own would install a crypto provider in the user's process and
//! takes no verifier. It connects to a port on the loopback for each server instead, and we carry
//! its bytes on.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use crate::base::error::{Error, Result};
use crate::base::timeout::{OPENING, within};
use crate::store::socket;
use crate::store::tls::Tls;
use crate::store::url::Host;

/// Accepting fails while the process is out of files, and would at once fail again.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Tunnels(Vec<(Arc<Tunnel>, OnceLock<AbortHandle>)>);

struct Tunnel {
    server: Host,
    tls: Tls,
    listener: std::net::TcpListener,
    address: SocketAddr,
}

impl Tunnels {
    /// Sends nothing, and needs no runtime.
    pub(super) fn bind(tls: &Tls, servers: &[Host]) -> Result<Self> {
        let bind = |server: &Host| {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            let address = listener.local_addr()?;
            let tunnel = Tunnel { server: server.clone(), tls: tls.clone(), listener, address };
            Ok((Arc::new(tunnel), OnceLock::new()))
        };
        if tls.has_identity() && !std::path::Path::new(OPEN_FILES).is_dir() {
            return Err(Error::invalid(format!(
                "a client certificate for ZooKeeper needs a system with {OPEN_FILES}"
            )));
        }
        servers.iter().map(bind).collect::<io::Result<_>>().map(Self).map_err(|error| {
            Error::unreachable(format_args!("TLS needs a port on 127.0.0.1: {error}"))
        })
    }

    /// Where the transport is to connect for one of the servers that were bound.
    pub(super) fn endpoint(&self, server: &Host) -> String {
        let found = self.0.iter().find(|(tunnel, _)| tunnel.server == *server);
        let Some((tunnel, task)) = found else { return String::new() };
        task.get_or_init(|| tokio::spawn(tunnel.clone().serve()).abort_handle());
        format!("tcp://{}", tunnel.address)
    }
}

/// Connections that are open go on, so that a session can still be closed.
impl Drop for Tunnels {
    fn drop(&mut self) {
        self.0.iter().filter_map(|(_, task)| task.get()).for_each(AbortHandle::abort);
    }
}

impl Tunnel {
    async fn serve(self: Arc<Self>) {
        loop {
            let Err(error) = self.accept().await;
            tracing::debug!(%error, "a connection to ZooKeeper cannot be opened");
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn accept(self: &Arc<Self>) -> io::Result<std::convert::Infallible> {
        let listener = TcpListener::from_std(self.listener.try_clone()?)?;
        loop {
            let (transport, peer) = listener.accept().await?;
            transport.set_nodelay(true)?;
            tokio::spawn(self.clone().carry(transport, peer));
        }
    }

    async fn carry(self: Arc<Self>, transport: TcpStream, peer: SocketAddr) {
        // Any local user could connect, and be taken for us by our certificate.
        let address = self.address;
        let is_ours = tokio::task::spawn_blocking(move || claim(peer, address)).await;
        if self.tls.has_identity() && !is_ours.unwrap_or(false) {
            return tracing::warn!(%peer, "another process was kept from our port for ZooKeeper");
        }
        let (host, port) = (&self.server.name, self.server.port.unwrap_or_default());
        match within(OPENING, socket::open(host, port, Some(&self.tls))).await {
            Ok(server) => socket::relay(transport, server).await,
            Err(error) => tracing::debug!(%error, "a connection to ZooKeeper cannot be opened"),
        }
    }
}

const OPEN_FILES: &str = "/dev/fd";

/// Whether this process has the socket between these two addresses. If so, it turns off Nagle's
/// algorithm there, which the transport leaves on.
#[cfg(unix)]
fn claim(from: SocketAddr, to: SocketAddr) -> bool {
    use std::os::fd::{BorrowedFd, RawFd};

    use rustix::net::{getpeername, getsockname, sockopt};

    let files = std::fs::read_dir(OPEN_FILES).into_iter().flatten().flatten();
    let numbers = files.filter_map(|file| file.file_name().to_str()?.parse::<RawFd>().ok());
    numbers.filter(|number| *number >= 0).any(|number| {
        #[allow(unsafe_code)]
        // SAFETY: its owner may close the descriptor meanwhile, and the number may be reused. It
        // is never read, written, duplicated or closed here, so the worst outcomes are an error
        // and `TCP_NODELAY` on some other socket.
        let file = unsafe { BorrowedFd::borrow_raw(number) };
        getsockname(file).is_ok_and(|own| own == from.into())
            && getpeername(file).is_ok_and(|peer| peer == Some(to.into()))
            && sockopt::set_tcp_nodelay(file, true).is_ok()
    })
}

#[cfg(not(unix))]
fn claim(_: SocketAddr, _: SocketAddr) -> bool {
    false
}

#[cfg(all(test, unix))]
#[test]
fn only_a_socket_of_this_process_is_claimed() {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let ours = std::net::TcpStream::connect(address).unwrap();
    assert!(claim(listener.accept().unwrap().1, address));
    assert!(ours.nodelay().unwrap());

    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{}; read -u 3", address.port());
    let mut other = std::process::Command::new("bash").args(["-c", &connect]).spawn().unwrap();
    let (theirs, peer) = listener.accept().unwrap();
    assert!(!claim(peer, address));
    drop(theirs);
    other.wait().unwrap();
}
