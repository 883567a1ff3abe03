//! Notices between the clients of one directory, as datagrams on Unix sockets.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;

use tokio::task::AbortHandle;

use super::clients::Clients;
use crate::store::sql::notice::{Notices, message};
use crate::store::sql::wakeup::Inbox;

/// Listens until it is dropped.
pub(super) struct Listener(AbortHandle);

impl Listener {
    /// `None` if no socket can be made there, as when the path is too long for one.
    pub(super) fn bind(path: &Path, inbox: Arc<Inbox>) -> Option<Self> {
        let socket = tokio::net::UnixDatagram::bind(path)
            .inspect_err(|error| tracing::debug!(%error, "no socket, so waiters will poll"))
            .ok()?;
        super::directory::share(path);
        let task = tokio::spawn(async move {
            let mut buffer = [0; message::MAX_BYTES];
            while let Ok(length) = socket.recv(&mut buffer).await {
                let text = String::from_utf8_lossy(&buffer[..length]);
                // Only those who could write the database can send here.
                message::read(&text).for_each(|(serial, notice)| inbox.deliver(serial, notice));
            }
        });
        Some(Self(task.abort_handle()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Never waits: a client that is frozen or has no socket finds out when it polls.
pub(super) fn send(clients: &Clients, notices: &Notices) -> std::io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    for (client, text) in message::write(notices) {
        let _ = socket.send_to(text.as_bytes(), clients.socket(client));
    }
    Ok(())
}
