//! One attempt to log in to one PostgreSQL server.

use std::io;
use std::marker::PhantomData;

use futures_util::future::BoxFuture;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgConnection, PgListener, PgPoolOptions, PgSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::store::socket::Socket;
use crate::store::sql::dial::{Encryption, Protocol, Upgrade};
use crate::store::sql::tunnel::Entrance;

/// A message of 8 bytes, with the code that asks for TLS.
const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
/// No message of a login is longer.
const MAX_MESSAGE_BYTES: u32 = 65_536;
/// The codes with which the server says that a login is done, and waits for no answer.
const LOGGED_IN: [[u8; 4]; 2] = [[0, 0, 0, 0], [0, 0, 0, 12]];

/// A connection or a listener, from options that are good for one connection.
pub(super) trait Open: Sized + Send {
    fn open(options: PgConnectOptions) -> BoxFuture<'static, sqlx::Result<Self>>;
}

impl Open for PgConnection {
    fn open(options: PgConnectOptions) -> BoxFuture<'static, sqlx::Result<Self>> {
        Box::pin(async move { options.connect().await })
    }
}

impl Open for PgListener {
    fn open(options: PgConnectOptions) -> BoxFuture<'static, sqlx::Result<Self>> {
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        Box::pin(async {
            let mut listener = Self::connect_with(&pool.connect_lazy_with(options)).await?;
            listener.eager_reconnect(false);
            Ok(listener)
        })
    }
}

pub(super) struct Attempt<T> {
    options: PgConnectOptions,
    opens: PhantomData<fn() -> T>,
}

impl<T> Attempt<T> {
    pub(super) fn new(options: PgConnectOptions) -> Self {
        Self { options, opens: PhantomData }
    }
}

impl<T: Open> Protocol for Attempt<T> {
    type Connection = T;

    async fn connect(&self, encryption: Encryption) -> sqlx::Result<T> {
        T::open(self.options.clone().ssl_mode(match encryption {
            Encryption::Off => PgSslMode::Disable,
            Encryption::IfOffered => PgSslMode::Prefer,
            Encryption::Required => PgSslMode::Require,
        }))
        .await
    }

    async fn enter(&self, Entrance { address, nonce }: &Entrance) -> sqlx::Result<T> {
        let database = nonce.clone() + self.options.get_database().unwrap_or_default();
        let options = self.options.clone().host("localhost").hostaddr(address.ip());
        T::open(options.port(address.port()).database(&database).ssl_mode(PgSslMode::Disable)).await
    }

    async fn log_in(
        &self,
        entrance: &Entrance,
        driver: &mut TcpStream,
        mut server: Box<dyn Socket>,
        upgrade: Upgrade<'_>,
    ) -> io::Result<Box<dyn Socket>> {
        let mut startup = read(driver).await?;
        entrance.admit(&mut startup)?;
        if upgrade.encryption != Encryption::Off {
            server.write_all(&TLS_REQUEST).await?;
            let answer = server.read_u8().await?;
            if !b"SN".contains(&answer) {
                return Err(io::Error::other("the server takes no connection now"));
            } else if upgrade.is_due(answer == b'S')? {
                server = upgrade.handshake(server).await?;
            }
        }
        // A server that refuses our certificate has hung up, and the next read says why.
        let _ = write(&mut server, &[], &startup).await;
        loop {
            let (kind, body) = (server.read_u8().await?, read(&mut server).await?);
            // Text is in the server's own encoding so far, and sqlx takes only UTF-8.
            let is_text = matches!(kind, b'E' | b'N');
            let body =
                if is_text { String::from_utf8_lossy(&body).as_bytes().into() } else { body };
            write(driver, &[kind], &body).await?;
            if matches!(kind, b'E' | b'Z') {
                return Ok(server);
            } else if kind == b'R' && !LOGGED_IN.iter().any(|code| body.starts_with(code)) {
                let (kind, answer) = (driver.read_u8().await?, read(driver).await?);
                write(&mut server, &[kind], &answer).await?;
            }
        }
    }
}

/// A message's body. Its length comes first, and counts its own four bytes.
async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await?;
    if !(4..=MAX_MESSAGE_BYTES).contains(&length) {
        return Err(io::Error::other("the server does not answer as PostgreSQL does"));
    }
    let mut body = vec![0; length as usize - 4];
    from.read_exact(&mut body).await?;
    Ok(body)
}

/// Only the first message has no kind.
async fn write(to: &mut (impl AsyncWrite + Unpin), kind: &[u8], body: &[u8]) -> io::Result<()> {
    to.write_all(&[kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()).await?;
    to.flush().await
}
