//! TLS that trusts one authority and no other.
//!
//! sqlx adds a named authority to the system's, and takes neither a verifier nor a socket. So it
//! connects to a port on the loopback, which is open for that one connection, and we carry its
//! bytes to the server over TLS of our own.

#[path = "../tls/verify.rs"]
mod trust;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use futures_util::future::{Either, select};
use rustls::pki_types::ServerName;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

pub(super) use self::trust::{Pem, Trust};

pub(super) type TlsStream = tokio_rustls::client::TlsStream<TcpStream>;

/// A server, and what its certificate must show.
#[derive(Clone)]
pub(super) struct Tunnel {
    pub host: String,
    /// Where to connect, if not to what `host` resolves to.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub trust: Trust,
}

/// The near end of a tunnel.
pub(super) struct Entrance {
    pub address: SocketAddr,
    /// Any local user could connect, and be taken for us by our certificate. So sqlx is given
    /// this in front of the database's name, and a first message without it goes no further.
    pub nonce: String,
}

impl Entrance {
    /// Takes the nonce out of sqlx's first message.
    pub(super) fn admit(&self, message: &mut Vec<u8>) -> io::Result<()> {
        let nonce = self.nonce.as_bytes();
        let start = message.windows(nonce.len()).position(|window| window == nonce);
        let start = start.ok_or_else(|| io::Error::other("another process took our local port"))?;
        message.drain(start..start + nonce.len());
        Ok(())
    }
}

impl Tunnel {
    /// `connect` has sqlx connect to the entrance. `upgrade` gets that connection and the
    /// server's, and speaks the database's protocol until bytes can pass as they are.
    pub(super) async fn carry<T, C, U>(
        &self,
        connect: impl FnOnce(&Entrance) -> C,
        upgrade: impl FnOnce(Entrance, TcpStream, TcpStream) -> U,
    ) -> sqlx::Result<T>
    where
        C: Future<Output = sqlx::Result<T>>,
        U: Future<Output = sqlx::Result<(TcpStream, TlsStream)>>,
    {
        let server = match self.address {
            Some(address) => TcpStream::connect((address, self.port)).await?,
            None => TcpStream::connect((self.host.as_str(), self.port)).await?,
        };
        server.set_nodelay(true)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
        let entrance = Entrance { address: listener.local_addr()?, nonce: hex::encode(nonce) };

        let connecting = Box::pin(connect(&entrance));
        let upgrading = Box::pin(async {
            let (client, _) = listener.accept().await?;
            client.set_nodelay(true)?;
            upgrade(entrance, client, server).await
        });
        let (streams, connecting) = match select(upgrading, connecting).await {
            Either::Left((streams, connecting)) => (streams?, connecting),
            // The server has turned us away in its greeting.
            Either::Right((outcome, _)) => return outcome,
        };
        let relay = tokio::spawn(relay(streams));
        match connecting.await {
            // All that sqlx saw is that the relay has ended, which knows why.
            Err(sqlx::Error::Io(error)) => {
                Err(relay.await.ok().and_then(Result::err).unwrap_or(error).into())
            }
            outcome => outcome,
        }
    }

    pub(super) async fn secure(&self, server: TcpStream) -> sqlx::Result<TlsStream> {
        let name = ServerName::try_from(self.host.clone()).map_err(sqlx::Error::config)?;
        let connector = TlsConnector::from(self.trust.config().map_err(sqlx::Error::config)?);
        Ok(connector.connect(name, server).await?)
    }
}

pub(super) fn not_offered() -> sqlx::Error {
    sqlx::Error::Tls("an authority is named, but the server offers no TLS".into())
}

/// Ends with either side, since a server that has gone silent would never close its own.
async fn relay((mut client, server): (TcpStream, TlsStream)) -> io::Result<()> {
    let (mut requests, mut to_client) = client.split();
    let (mut replies, mut to_server) = tokio::io::split(server);
    tokio::select! {
        outcome = tokio::io::copy(&mut requests, &mut to_server) => outcome.map(drop),
        outcome = tokio::io::copy(&mut replies, &mut to_client) => outcome.map(drop),
    }
}

#[test]
fn a_first_message_without_the_nonce_is_not_passed_on() {
    let entrance = Entrance { address: (Ipv4Addr::LOCALHOST, 0).into(), nonce: "c0ffee".into() };
    assert!(entrance.admit(&mut b"database\0c0ffeshop\0".to_vec()).is_err());
    let mut message = b"database\0c0ffeeshop\0".to_vec();
    entrance.admit(&mut message).unwrap();
    assert_eq!(message, b"database\0shop\0");
}
