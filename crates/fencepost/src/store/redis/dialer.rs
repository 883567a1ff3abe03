//! Opens connections and logs in, and finds out why a server hangs up.

use std::fmt;
use std::time::Duration;

use redis::aio::AsyncPushSender;
use redis::{AsyncConnectionConfig, Pipeline, ProtocolVersion, RedisConnectionInfo, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::error;
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::tls::{self, Tls};
use crate::store::{Access, socket};

/// How long a TLS handshake may take before we ask whether the port speaks TLS at all, and how long
/// the answer may take.
const PROBE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Default)]
pub(super) struct Dialer {
    pub tls: Option<Tls>,
    pub user: Option<String>,
    pub password: Option<String>,
    /// Its login takes the place of those two.
    pub access: Access,
    pub database: u32,
}

impl Dialer {
    /// Opens a connection, and gets the replies to its first commands. The kernel accepts a
    /// connection also for a server that is full, so only a reply shows that it is open.
    pub(super) async fn dial(
        &self,
        address: &Address,
        first: &Pipeline,
    ) -> Result<(Connection, Vec<Value>)> {
        // All in one round trip.
        let (mut commands, login) = (redis::pipe(), self.login().await?);
        if let Some(password) = login.password() {
            commands.cmd("AUTH").arg(login.username()).arg(password);
        }
        if self.database != 0 {
            commands.cmd("SELECT").arg(self.database);
        }
        first.cmd_iter().for_each(|command| _ = commands.add_command(command.clone()));
        let no_login = RedisConnectionInfo::default().set_skip_set_lib_name();
        let (connection, mut replies) =
            self.open(address, no_login, AsyncConnectionConfig::new(), &commands).await?;
        if login.password().is_some() && !replies.is_empty() {
            error::parse::<()>(replies.remove(0))
                .map_err(|error| if error.is_outage() { error } else { error::bad_login() })?;
        }
        if self.database != 0 && !replies.is_empty() {
            error::parse::<()>(replies.remove(0)).map_err(|error| match error.kind() {
                ErrorKind::Store => {
                    Error::invalid(format!("database {} cannot be used: {error}", self.database))
                }
                _ => error,
            })?;
        }
        Ok((connection, replies))
    }

    /// The same for a connection whose messages go to `receiver`. Channels belong to no database.
    pub(super) async fn dial_subscriber(
        &self,
        address: &Address,
        first: &Pipeline,
        receiver: impl AsyncPushSender,
    ) -> Result<(Connection, Vec<Value>)> {
        let config = AsyncConnectionConfig::new().set_push_sender(receiver);
        self.open(address, self.login().await?.set_protocol(ProtocolVersion::RESP3), config, first)
            .await
    }

    async fn open(
        &self,
        address: &Address,
        login: RedisConnectionInfo,
        config: AsyncConnectionConfig,
        first: &Pipeline,
    ) -> Result<(Connection, Vec<Value>)> {
        let opening = socket::open(&address.host, address.port, self.tls.as_ref());
        // A plain server takes a TLS hello for the start of a command, and waits for its end.
        let not_tls = async {
            sleep(PROBE_TIME).await;
            probe(address).await.filter(|reply| is_resp(reply))
        };
        let stream = tokio::select! {
            stream = opening => stream,
            Some(_) = not_tls, if self.tls.is_some() => return Err(serves_no_tls(address)),
        };
        let opened = match stream {
            Ok(stream) => Connection::start(stream, &login, config, first).await,
            Err(error) if self.tls.is_none() => return Err(error),
            Err(error) => Err(error),
        };
        match opened {
            Err(error) if error.is_outage() => Err(self.explain(address, error).await),
            opened => opened,
        }
    }

    async fn login(&self) -> Result<RedisConnectionInfo> {
        let (user, password) = match self.access.login().await? {
            Some(login) => (login.user.or_else(|| self.user.clone()), Some(login.password)),
            None => (self.user.clone(), self.password.clone()),
        };
        let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
        if let Some(user) = user {
            // A user that needs no password still has to log in.
            login = login.set_username(user).set_password("");
        }
        Ok(password.into_iter().fold(login, |login, password| login.set_password(password)))
    }

    /// A server that turns a client away gives its reason unasked, which the client library drops.
    async fn explain(&self, address: &Address, error: Error) -> Error {
        let hangs_up = |hint| error.noting(format_args!("{address} hangs up at once: {hint}"));
        match (probe(address).await, &self.tls) {
            (Some(reply), _) if error::is_for_every_client(&reply) => error::of_reply(&reply),
            (Some(reply), Some(_)) if is_resp(&reply) => serves_no_tls(address),
            (Some(reply), None) if !is_resp(&reply) => {
                hangs_up("if it serves TLS, write rediss://")
            }
            (Some(_), Some(tls)) => match refusal_of_certificate(address, tls).await {
                Some(refusal) => refusal,
                // Before a handshake, it has no way to say so.
                None => hangs_up("it may have reached maxclients").answered(),
            },
            _ => error,
        }
    }
}

/// What the port says to a `PING` without TLS, which gives nothing away. Empty if it hangs up.
async fn probe(address: &Address) -> Option<String> {
    let asking = async {
        let mut stream = socket::open(&address.host, address.port, None).await.ok()?;
        let _ = stream.write_all(b"PING\r\n").await;
        let mut reply = [0; 256];
        let length = stream.read(&mut reply).await.unwrap_or(0);
        Some(String::from_utf8_lossy(&reply[..length]).into_owned())
    };
    timeout(PROBE_TIME, asking).await.ok()?
}

/// Under TLS 1.3, a server refuses a client's certificate only after the handshake.
async fn refusal_of_certificate(address: &Address, tls: &Tls) -> Option<Error> {
    let asking = async {
        let mut stream = socket::open(&address.host, address.port, Some(tls)).await.ok()?;
        tls::explain(&stream.read_u8().await.err()?).filter(|error| !error.is_outage())
    };
    timeout(PROBE_TIME, asking).await.ok()?
}

fn is_resp(reply: &str) -> bool {
    reply.starts_with(['+', '-'])
}

fn serves_no_tls(address: &Address) -> Error {
    Error::invalid(format!("{address} does not serve TLS: give its TLS port, or write redis://"))
}

impl Address {
    /// From a server's reply, where no host means that of the server itself.
    pub(super) fn announced(host: &str, port: u16, by: &Self) -> Self {
        // Nor may a reply send us to a Unix socket.
        let host = if matches!(host, "" | "?") || host.starts_with('/') { &by.host } else { host };
        Self { host: host.trim_matches(['[', ']']).to_owned(), port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, port) = (self.host.escape_debug(), self.port);
        if self.host.starts_with('/') {
            write!(f, "{host}")
        } else if self.host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
