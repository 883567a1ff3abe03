//! Connects to the server that a URL names.

use std::io;

use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlConnection, MySqlSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::base::error::{Error, Result};
use crate::store::sql::address::Address;
use crate::store::sql::tls::{self, Entrance, Pem, TlsStream, Trust, Tunnel};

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

pub(super) struct Dialer {
    options: MySqlConnectOptions,
    password: String,
    tunnel: Option<Tunnel>,
}

impl Dialer {
    pub(super) fn new(address: Address) -> Result<Self> {
        let file = |option| address.get(option).map(|path| Pem(path.to_owned()));
        let (authority, identity) = (file("ssl-ca"), [file("ssl-cert"), file("ssl-key")]);
        let password = address.password.clone().unwrap_or_default();
        let options = options(address)?;
        let (mode, tunnel) = match (options.get_ssl_mode(), authority) {
            (MySqlSslMode::Disabled, _) => (MySqlSslMode::Disabled, None),
            // The file system says who is at the other end.
            (_, Some(_)) if options.get_socket().is_some() => (MySqlSslMode::Preferred, None),
            (mode, Some(authority)) => {
                let checks_name = matches!(mode, MySqlSslMode::VerifyIdentity);
                let trust = Trust::new(authority, checks_name, identity)?;
                let host = options.get_host().trim_matches(['[', ']']).to_owned();
                let tunnel = Tunnel { host, address: None, port: options.get_port(), trust };
                (MySqlSslMode::Disabled, Some(tunnel))
            }
            // Anybody can have a certificate from the system's authorities, for another name.
            (MySqlSslMode::VerifyCa, None) => (MySqlSslMode::VerifyIdentity, None),
            (mode, None) => (mode, None),
        };
        Ok(Self { options: options.ssl_mode(mode), password, tunnel })
    }

    pub(super) async fn dial(&self) -> sqlx::Result<MySqlConnection> {
        let Some(tunnel) = &self.tunnel else { return self.options.connect().await };
        let enter = |Entrance { address, nonce }: &Entrance| {
            let database = nonce.clone() + self.options.get_database().unwrap_or_default();
            let options = self.options.clone().host(&address.ip().to_string());
            let options = options.port(address.port()).database(&database);
            async move { options.connect().await }
        };
        let upgrade = |entrance, client, server| self.upgrade(tunnel, entrance, client, server);
        tunnel.carry(enter, upgrade).await
    }

    async fn upgrade(
        &self,
        tunnel: &Tunnel,
        entrance: Entrance,
        mut client: TcpStream,
        mut server: TcpStream,
    ) -> sqlx::Result<(TcpStream, TlsStream)> {
        let (_, greeting) = read(&mut server).await?;
        write(&mut client, 0, &greeting).await?;
        // sqlx reports a greeting that is an error, and sends nothing.
        let (_, mut login) = read(&mut client).await?;
        entrance.admit(&mut login)?;
        if !offers_tls(&greeting) {
            return Err(tls::not_offered());
        }
        let request = login.first_chunk_mut::<TLS_REQUEST_BYTES>();
        let request = request.ok_or_else(|| io::Error::other("the login is cut short"))?;
        request[1] |= TLS;
        write(&mut server, 1, request).await?;
        let mut server = tunnel.secure(server).await?;
        write(&mut server, 2, &login).await?;

        // sqlx numbers each packet after the last that it got, so the extra one does not show.
        loop {
            let (number, packet) = read(&mut server).await?;
            // Knowing of no TLS, sqlx would ask for a key, which the server takes for the password.
            if PASSWORD_REQUESTS.iter().any(|request| packet.starts_with(request)) {
                let password = [self.password.as_bytes(), &[0]].concat();
                write(&mut server, number.wrapping_add(1), &password).await?;
                continue;
            }
            write(&mut client, number, &packet).await?;
            if let Some(&(ACCEPTED | FAILED)) = packet.first() {
                return Ok((client, server));
            } else if packet != CACHED {
                let (number, answer) = read(&mut client).await?;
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

fn options(address: Address) -> Result<MySqlConnectOptions> {
    let database = address.database.ok_or_else(|| {
        Error::invalid("the store URL names no database: write mysql://USER@HOST/DATABASE")
    })?;
    let mut options = MySqlConnectOptions::new()
        .host(address.host.as_deref().unwrap_or("localhost"))
        .port(address.port.unwrap_or(3306))
        .database(&database)
        // With these off, sqlx spends no round trip on a session that we set up ourselves.
        .pipes_as_concat(false)
        .no_engine_substitution(false)
        .timezone(None)
        .set_names(false)
        .disable_statement_logging();
    if let Some(user) = &address.user {
        options = options.username(user);
    }
    if let Some(password) = &address.password {
        options = options.password(password);
    }
    for (key, value) in address.options {
        options = match key {
            "ssl-mode" => options.ssl_mode(value.replace('-', "_").parse().map_err(|_| {
                Error::invalid(format!(
                    "ssl-mode {value:?} is not one of disabled, preferred, required, verify_ca \
                     and verify_identity"
                ))
            })?),
            "ssl-cert" => options.ssl_client_cert(value),
            "ssl-key" => options.ssl_client_key(value),
            "socket" => options.socket(value),
            _ => options,
        };
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    use super::super::{FILES, OPTIONS};
    use super::*;
    use crate::store::StoreUrl;
    use crate::store::sql::{address, seeded};

    fn dialer(url: &str) -> Result<Dialer> {
        Dialer::new(Address::of(StoreUrl::parse(url)?, OPTIONS, FILES)?)
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_url_is_taken_or_invalid(url in address::urls("mysql", &[OPTIONS, FILES])) {
            if let Err(error) = dialer(&url) {
                assert_eq!(error.kind(), crate::ErrorKind::Invalid);
                assert!(!error.to_string().contains("secret"), "{error}");
            }
        }

        #[test]
        fn names_reach_the_driver_as_they_are(user in "[^\0]{1,9}", database in "[^\0/]{1,9}") {
            let [u, d] = [&user, &database].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
            let options = dialer(&format!("mysql://{u}:secret@db/{d}")).unwrap().options;
            assert_eq!((options.get_username(), options.get_database()), (&*user, Some(&*database)));
        }
    }
}
