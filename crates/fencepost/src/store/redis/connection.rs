//! One connection to one server.

use std::sync::atomic::{AtomicBool, Ordering};

use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, ProtocolVersion, RedisConnectionInfo,
    Value,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_rustls::TlsConnector;

use super::settings::Address;
use super::{error, tls};
use crate::base::error::{Error, ErrorKind, Result};

/// How to open connections and log in.
#[derive(Clone)]
pub(super) struct Dialer {
    pub tls: Option<TlsConnector>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: u32,
}

/// It never reconnects or resends, so a WAIT on it speaks for what was sent on it before.
pub(super) struct Connection {
    inner: MultiplexedConnection,
    pump: Task,
    /// Its sender goes with the pump.
    open: watch::Receiver<()>,
    retired: AtomicBool,
    /// The node's epoch in which it was opened.
    pub epoch: u64,
}

/// A background task that ends with its owner.
pub(super) struct Task(JoinHandle<()>);

/// Retires the connection unless it is forgotten: a call that is dropped has timed out.
struct Unanswered<'a>(&'a Connection);

impl Dialer {
    pub(super) async fn dial(&self, address: &Address) -> Result<Connection> {
        let connection = self.open(address, ProtocolVersion::RESP2, config()).await?;
        if self.database != 0 {
            let selected = connection.query::<()>(redis::cmd("SELECT").arg(self.database)).await;
            selected.map_err(|error| match error.kind() {
                ErrorKind::Store => {
                    Error::invalid(format!("database {} cannot be used: {error}", self.database))
                }
                _ => error,
            })?;
        }
        Ok(connection)
    }

    /// Opens a connection whose messages go to `receiver`. Channels belong to no database.
    pub(super) async fn dial_subscriber(
        &self,
        address: &Address,
        receiver: impl AsyncPushSender,
    ) -> Result<Connection> {
        self.open(address, ProtocolVersion::RESP3, config().set_push_sender(receiver)).await
    }

    async fn open(
        &self,
        address: &Address,
        protocol: ProtocolVersion,
        config: AsyncConnectionConfig,
    ) -> Result<Connection> {
        let mut login =
            RedisConnectionInfo::default().set_protocol(protocol).set_skip_set_lib_name();
        if let Some(user) = &self.user {
            // A user that needs no password still has to log in.
            login = login.set_username(user).set_password("");
        }
        if let Some(password) = &self.password {
            login = login.set_password(password);
        }
        let stream = TcpStream::connect((address.host.as_str(), address.port))
            .await
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|error| Error::unreachable(format_args!("{address}: {error}")))?;
        match &self.tls {
            Some(connector) => {
                let stream = tls::handshake(connector, &address.host, stream).await?;
                Connection::over(stream, &login, config).await
            }
            None => Connection::over(stream, &login, config).await,
        }
    }
}

/// Callers set the time limits.
fn config() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_response_timeout(None)
}

impl Connection {
    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &RedisConnectionInfo,
        config: AsyncConnectionConfig,
    ) -> Result<Self> {
        let (inner, pump) = MultiplexedConnection::new_with_config(login, stream, config)
            .await
            .map_err(|error| error::of_link(&error))?;
        let (sender, open) = watch::channel(());
        let pump = Task::spawn(async move {
            pump.await;
            drop(sender);
        });
        Ok(Self { inner, pump, open, retired: AtomicBool::new(false), epoch: 0 })
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.retired.load(Ordering::Relaxed) && !self.pump.0.is_finished()
    }

    /// Ends when the connection does, and does not keep it open.
    pub(super) fn closing(&self) -> impl Future<Output = ()> + use<> {
        let mut open = self.open.clone();
        async move { drop(open.changed().await) }
    }

    /// Calls in flight may still finish, but the next one gets a new connection.
    pub(super) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    /// Sends the commands and reads so many replies. Error replies are among the values.
    pub(super) async fn exchange(&self, commands: &Pipeline, replies: usize) -> Result<Vec<Value>> {
        let unanswered = Unanswered(self);
        let values = self.inner.clone().send_packed_commands(commands, 0, replies).await;
        let values = values.map_err(|error| error::of_link(&error))?;
        std::mem::forget(unanswered);
        Ok(values)
    }

    /// The reply to one command, which may be an error reply.
    pub(super) async fn ask(&self, command: &Cmd) -> Result<Value> {
        let mut replies = self.exchange(redis::pipe().add_command(command.clone()), 1).await?;
        replies.pop().ok_or_else(error::unexpected)
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        error::parse(self.ask(command).await?)
    }
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.retire();
    }
}

impl Task {
    pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    pub(super) fn stop(&self) {
        self.0.abort();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop();
    }
}
