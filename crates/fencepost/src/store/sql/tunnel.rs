//! A connection that sqlx speaks through, but that we open.
//!
//! sqlx adds a named authority to the system's, and takes neither a verifier nor a socket. So it
//! connects to a port on the loopback, which is open for that one connection, and we carry its
//! bytes to the server.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use futures_util::future::{Either, select};
use tokio::net::{TcpListener, TcpStream};

use crate::store::socket::{self, Socket};

/// The near end of a tunnel.
pub(super) struct Entrance {
    pub address: SocketAddr,
    /// Any local user could connect, and be taken for us by our certificate. So sqlx is given
    /// this in front of the database's name, and a first message without it goes no further.
    pub nonce: String,
}

impl Entrance {
    pub(super) async fn bind() -> io::Result<(Self, TcpListener)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
        Ok((Self { address: listener.local_addr()?, nonce: hex::encode(nonce) }, listener))
    }

    /// Takes the nonce out of sqlx's first message.
    pub(super) fn admit(&self, message: &mut Vec<u8>) -> io::Result<()> {
        let nonce = self.nonce.as_bytes();
        let start = message.windows(nonce.len()).position(|window| window == nonce);
        let start = start.ok_or_else(|| io::Error::other("another process took our local port"))?;
        message.drain(start..start + nonce.len());
        Ok(())
    }
}

/// `connecting` is sqlx at the entrance. `logging_in` passes the login between it and the server,
/// and gives both back once bytes can pass as they are.
pub(super) async fn carry<T>(
    connecting: impl Future<Output = sqlx::Result<T>>,
    logging_in: impl Future<Output = io::Result<(TcpStream, Box<dyn Socket>)>>,
) -> sqlx::Result<T> {
    match select(Box::pin(logging_in), Box::pin(connecting)).await {
        Either::Left((ends, connecting)) => {
            let (driver, server) = ends?;
            tokio::spawn(socket::relay(driver, server));
            connecting.await
        }
        // sqlx has given up: at a greeting that is an error, or a way to log in that it lacks.
        Either::Right((outcome, _)) => outcome,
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
