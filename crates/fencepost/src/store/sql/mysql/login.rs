//! One attempt to log in to a MySQL server.

use std::io;

use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlConnection, MySqlSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::store::socket::Socket;
use crate::store::sql::dial::{Encryption, Protocol, Upgrade};
use crate::store::sql::tunnel::Entrance;

/// The capability of TLS, in the second byte of the flags.
const TLS: u8 = 0x08;
/// A request for TLS is this much of the login that follows it.
const TLS_REQUEST_BYTES: usize = 32;
/// The first bytes of the packets that end a login.
const ACCEPTED: u8 = 0x00;
const FAILED: u8 = 0xff;
/// `caching_sha2_password` has the password in its cache, and the verdict follows.
const CACHED: &[u8] = &[0x01, 0x03];
/// The packets that ask for the password itself.
const PASSWORD_REQUESTS: [&[u8]; 2] = [&[0x01, 0x04], b"\xfesha256_password\0"];

pub(super) struct Attempt<'a> {
    /// Without the socket, which sqlx would not let go of for a tunnel.
    pub options: MySqlConnectOptions,
    pub socket: Option<&'a str>,
    pub password: &'a str,
}

impl Protocol for Attempt<'_> {
    type Connection = MySqlConnection;

    async fn connect(&self, encryption: Encryption) -> sqlx::Result<MySqlConnection> {
        let options = self.options.clone().ssl_mode(match encryption {
            Encryption::Off => MySqlSslMode::Disabled,
            Encryption::IfOffered => MySqlSslMode::Preferred,
            Encryption::Required => MySqlSslMode::Required,
        });
        let options = self.socket.into_iter().fold(options, MySqlConnectOptions::socket);
        options.connect().await
    }

    async fn enter(&self, Entrance { address, nonce }: &Entrance) -> sqlx::Result<MySqlConnection> {
        let database = nonce.clone() + self.options.get_database().unwrap_or_default();
        let options = self.options.clone().host(&address.ip().to_string()).port(address.port());
        options.database(&database).ssl_mode(MySqlSslMode::Disabled).connect().await
    }

    async fn log_in(
        &self,
        entrance: &Entrance,
        driver: &mut TcpStream,
        mut server: Box<dyn Socket>,
        upgrade: Upgrade<'_>,
    ) -> io::Result<Box<dyn Socket>> {
        let (_, greeting) = read(&mut server).await?;
        write(driver, 0, &greeting).await?;
        // sqlx reports a greeting that is an error, and sends nothing.
        let (_, mut login) = read(driver).await?;
        entrance.admit(&mut login)?;
        if !upgrade.is_due(offers_tls(&greeting))? {
            write(&mut server, 1, &login).await?;
            return Ok(server);
        }
        let request = login.first_chunk_mut::<TLS_REQUEST_BYTES>();
        let request = request.ok_or_else(|| io::Error::other("the login is cut short"))?;
        request[1] |= TLS;
        write(&mut server, 1, request).await?;
        let mut server = upgrade.handshake(server).await?;
        // A server that refuses our certificate has hung up, and the next read says why.
        let _ = write(&mut server, 2, &login).await;

        // sqlx numbers each packet after the last that it got, so the extra one does not show.
        loop {
            let (number, packet) = read(&mut server).await?;
            // Knowing of no TLS, sqlx would ask for a key, which the server takes for the password.
            if PASSWORD_REQUESTS.iter().any(|request| packet.starts_with(request)) {
                let password = [self.password.as_bytes(), &[0]].concat();
                write(&mut server, number.wrapping_add(1), &password).await?;
                continue;
            }
            write(driver, number, &packet).await?;
            if let Some(&(ACCEPTED | FAILED)) = packet.first() {
                return Ok(server);
            } else if packet != CACHED {
                let (number, answer) = read(driver).await?;
                write(&mut server, number, &answer).await?;
            }
        }
    }
}

/// The flags follow the protocol's number, the server's version with a NUL, and 13 more bytes.
fn offers_tls(greeting: &[u8]) -> bool {
    let end = greeting.iter().position(|byte| *byte == 0);
    end.and_then(|end| greeting.get(end + 15)).is_some_and(|flags| flags & TLS != 0)
}

/// A packet's number and its payload, after a header of the length in three bytes and that number.
async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let header = from.read_u32_le().await?;
    let mut payload = vec![0; header as usize & 0xff_ffff];
    from.read_exact(&mut payload).await?;
    Ok(((header >> 24) as u8, payload))
}

async fn write(to: &mut (impl AsyncWrite + Unpin), number: u8, payload: &[u8]) -> io::Result<()> {
    let header = payload.len() as u32 | u32::from(number) << 24;
    to.write_all(&[&header.to_le_bytes()[..], payload].concat()).await?;
    to.flush().await
}
