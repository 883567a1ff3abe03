//! What connecting to PostgreSQL and to MySQL have in common.
//!
//! sqlx connects by itself where no certificate is checked or shown, since that is quickest. Else,
//! and where it fails to read what the server sent, it goes through a [tunnel](super::tunnel).

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::net::TcpStream;

use super::address::refuse_nul;
use super::failure::to_error;
use super::tunnel::{self, Entrance};
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::access::{Access, Login};
use crate::store::socket::{self, Socket};
use crate::store::tls::{self, Check, Files, Tls};

/// How sqlx says that it lacks a way to log in, such as ed25519 or GSSAPI.
const UNSUPPORTED_LOGIN: [&str; 3] = [
    "unknown authentication plugin",
    "unknown authentication method",
    "unsupported authentication method",
];

/// Whether a connection has TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encryption {
    Off,
    IfOffered,
    Required,
}

pub(super) struct Endpoint {
    /// A name, an address, or the path of a socket.
    pub host: String,
    /// Where to connect, if not to what `host` resolves to.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// One attempt to connect, in one database's protocol.
pub(super) trait Protocol: Sync {
    type Connection: Send;

    /// Has sqlx connect to the server, and check no certificate.
    fn connect(
        &self,
        encryption: Encryption,
    ) -> impl Future<Output = sqlx::Result<Self::Connection>> + Send;

    /// Has sqlx connect to a tunnel.
    fn enter(
        &self,
        entrance: &Entrance,
    ) -> impl Future<Output = sqlx::Result<Self::Connection>> + Send;

    /// Passes the login between sqlx and the server, and starts TLS on the way.
    fn log_in(
        &self,
        entrance: &Entrance,
        driver: &mut TcpStream,
        server: Box<dyn Socket>,
        upgrade: Upgrade<'_>,
    ) -> impl Future<Output = io::Result<Box<dyn Socket>>> + Send;
}

/// What a URL asks of TLS, and who logs in.
pub(super) struct Security {
    pub encryption: Encryption,
    tls: Tls,
    needs_tunnel: AtomicBool,
    access: Access,
}

impl Security {
    /// An authority that is named is checked, whatever the mode asks for.
    pub(super) fn new(mode: (Encryption, Check), files: Files, access: Access) -> Result<Self> {
        let (encryption, check) = match (mode, files.names_roots(&access)) {
            ((Encryption::Off, _), _) => (Encryption::Off, Check::Nothing),
            ((_, Check::Nothing | Check::Authority), true) => {
                (Encryption::Required, Check::Authority)
            }
            ((encryption, Check::Nothing), false) if files.roots.is_none() => {
                (encryption, Check::Nothing)
            }
            // Anybody can have a certificate from the system's authorities, for another name.
            _ => (Encryption::Required, Check::AuthorityAndName),
        };
        let files = if encryption == Encryption::Off { Files::default() } else { files };
        let tls = Tls::new(files, &access, check)?;
        let needs_tunnel = (check != Check::Nothing || tls.has_identity()).into();
        Ok(Self { encryption, tls, needs_tunnel, access })
    }

    /// The login that takes the place of the URL's, if any.
    pub(super) async fn login(&self) -> Result<Option<Login>> {
        let login = self.access.login().await?;
        if let Some(Login { user, password }) = &login {
            user.iter().chain([password]).try_for_each(|text| refuse_nul("login", text))?;
        }
        Ok(login)
    }

    pub(super) async fn dial<P: Protocol>(
        &self,
        protocol: &P,
        endpoint: &Endpoint,
        encryption: Encryption,
    ) -> sqlx::Result<P::Connection> {
        if encryption == Encryption::Off || !self.needs_tunnel.load(Ordering::Relaxed) {
            match protocol.connect(encryption).await {
                // Even where it checks nothing, sqlx reads only X.509 version 3.
                Err(error) if is_about_tls(&error) => {
                    self.needs_tunnel.store(true, Ordering::Relaxed);
                }
                // Before the login PostgreSQL writes in its own locale, and sqlx drops the code.
                Err(sqlx::Error::Protocol(words)) if words.contains("non-UTF-8") => {}
                outcome => return outcome,
            }
        }
        let host = endpoint.address.map_or_else(|| endpoint.host.clone(), |ip| ip.to_string());
        let server = socket::open(&host, endpoint.port, None).await.map_err(io::Error::other)?;
        let (entrance, listener) = Entrance::bind().await?;
        let logging_in = async {
            let (mut driver, _) = listener.accept().await?;
            driver.set_nodelay(true)?;
            let upgrade = Upgrade { tls: &self.tls, host: &endpoint.host, encryption };
            // The driver's end stays open until the outcome is known, or sqlx would report that.
            let server = protocol.log_in(&entrance, &mut driver, server, upgrade).await?;
            Ok((driver, server))
        };
        tunnel::carry(protocol.enter(&entrance), logging_in).await
    }
}

/// The step from a plain connection to TLS.
pub(super) struct Upgrade<'a> {
    tls: &'a Tls,
    host: &'a str,
    pub encryption: Encryption,
}

impl Upgrade<'_> {
    /// Whether to take the step, given what the server offers.
    pub(super) fn is_due(&self, is_offered: bool) -> io::Result<bool> {
        if !is_offered && self.encryption == Encryption::Required {
            let words = "TLS was refused: the server offers none. Turn it on there, or name no \
                         authority and no mode that needs TLS";
            return Err(io::Error::other(Error::new(ErrorKind::Refused, words)));
        }
        Ok(is_offered && self.encryption != Encryption::Off)
    }

    pub(super) async fn handshake(&self, server: Box<dyn Socket>) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(self.tls.handshake(server, self.host).await.map_err(io::Error::other)?))
    }
}

fn is_about_tls(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Tls(_)) || tls::explain(error).is_some()
}

/// Why a connection could not be opened.
pub(super) fn explain(error: sqlx::Error) -> Error {
    let refusal =
        |words| Error::new(ErrorKind::Refused, format!("database access refused: {words}"));
    let explained = match &error {
        sqlx::Error::Io(cause) => {
            let ours = cause.get_ref().and_then(|cause| cause.downcast_ref::<Error>());
            ours.cloned().or_else(|| tls::explain(cause))
        }
        sqlx::Error::Protocol(words) if UNSUPPORTED_LOGIN.iter().any(|it| words.contains(it)) => {
            Some(refusal(
                "the server asks for a way to log in that is not supported. Give this user a \
                 password (SCRAM or MD5 on PostgreSQL; mysql_native_password or \
                 caching_sha2_password on MySQL), or a client certificate",
            ))
        }
        sqlx::Error::Protocol(words) if words.contains("cleartext_plugin disabled") => {
            Some(refusal(
                "the server asks for the password as it is. Allow that with \
             enable-cleartext-plugin=true, over TLS or a socket",
            ))
        }
        _ => None,
    };
    explained.unwrap_or_else(|| to_error(error))
}
