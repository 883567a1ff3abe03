//! Connects to the server that a URL and the `PG*` variables name.

use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::base::error::{Error, Result};
use crate::store::sql::address::Address;
use crate::store::sql::tls::{self, Entrance, Pem, TlsStream, Trust, Tunnel};

/// A message of 8 bytes, with the code that asks for TLS.
const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
/// The server takes no longer first message.
const MAX_STARTUP_BYTES: u32 = 10_000;

#[derive(Clone)]
pub(super) struct Dialer {
    options: PgConnectOptions,
    tunnel: Option<Tunnel>,
}

impl Dialer {
    pub(super) fn new(address: Address) -> Result<Self> {
        let given = |option, variable| {
            let value = address.get(option).map(str::to_owned);
            value.or_else(|| std::env::var(variable).ok()).filter(|value| !value.is_empty())
        };
        let authority = given("sslrootcert", "PGSSLROOTCERT");
        let identity =
            [given("sslcert", "PGSSLCERT").map(Pem), given("sslkey", "PGSSLKEY").map(Pem)];
        let ip = given("hostaddr", "PGHOSTADDR").and_then(|ip| ip.parse().ok());
        let options = options(address)?;
        let is_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
        let (mode, tunnel) = match (options.get_ssl_mode(), authority) {
            (PgSslMode::Disable, _) => (PgSslMode::Disable, None),
            // The server has no TLS there.
            (_, Some(_)) if is_socket => (PgSslMode::Disable, None),
            (mode, Some(authority)) if authority != "system" => {
                let checks_name = matches!(mode, PgSslMode::VerifyFull);
                let trust = Trust::new(Pem(authority), checks_name, identity)?;
                let host = options.get_host().trim_matches(['[', ']']).to_owned();
                let tunnel = Tunnel { host, address: ip, port: options.get_port(), trust };
                (PgSslMode::Disable, Some(tunnel))
            }
            // Anybody can have a certificate from the system's authorities, for another name.
            (_, Some(_)) | (PgSslMode::VerifyCa, None) => (PgSslMode::VerifyFull, None),
            (mode, None) => (mode, None),
        };
        // sqlx would take "system", or an empty variable, for a file's name.
        Ok(Self { options: options.ssl_mode(mode).ssl_root_cert_from_pem(Vec::new()), tunnel })
    }

    /// The options that `connect` gets are good for one connection.
    pub(super) async fn dial<T, C>(
        &self,
        connect: impl FnOnce(PgConnectOptions) -> C,
    ) -> sqlx::Result<T>
    where
        C: Future<Output = sqlx::Result<T>>,
    {
        let options = self.options.clone();
        let Some(tunnel) = &self.tunnel else { return connect(options).await };
        let enter = |Entrance { address, nonce }: &Entrance| {
            let database = nonce.clone() + options.get_database().unwrap_or(options.get_username());
            connect(options.hostaddr(address.ip()).port(address.port()).database(&database))
        };
        tunnel
            .carry(enter, |entrance, client, server| upgrade(tunnel, entrance, client, server))
            .await
    }
}

async fn upgrade(
    tunnel: &Tunnel,
    entrance: Entrance,
    mut client: TcpStream,
    mut server: TcpStream,
) -> sqlx::Result<(TcpStream, TlsStream)> {
    // A message's length counts its own four bytes.
    let length = client.read_u32().await?.clamp(4, MAX_STARTUP_BYTES);
    let mut startup = vec![0; length as usize - 4];
    client.read_exact(&mut startup).await?;
    entrance.admit(&mut startup)?;

    server.write_all(&TLS_REQUEST).await?;
    match server.read_u8().await? {
        b'S' => {}
        b'N' => return Err(tls::not_offered()),
        _ => return Err(sqlx::Error::Protocol("the server takes no connection now".into())),
    }
    let mut server = tunnel.secure(server).await?;
    let length = (startup.len() as u32 + 4).to_be_bytes();
    server.write_all(&[&length[..], &startup].concat()).await?;
    server.flush().await?;
    Ok((client, server))
}

/// Goes through sqlx's own parser, which adds the `PG*` variables and the password file.
fn options(mut address: Address) -> Result<PgConnectOptions> {
    if address.options.contains(&("channel_binding", "require".to_owned())) {
        return Err(Error::invalid(
            "channel_binding=require is not supported: use sslmode=verify-full instead",
        ));
    }
    // The first two are libpq's, and often in a pasted URL. Connecting has our own time limit.
    address
        .options
        .retain(|(key, _)| !["connect_timeout", "channel_binding", "schema"].contains(key));
    let parts = [
        ("host", address.host),
        ("port", address.port.map(|port| port.to_string())),
        ("user", address.user),
        ("password", address.password),
        ("dbname", address.database),
    ];
    let parts = parts.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let parts: Vec<_> = parts.chain(address.options).collect();
    let invalid = |error: &dyn std::fmt::Display| {
        Error::invalid(format!("an option in the store URL has a bad value: {error}"))
    };
    let url = url::Url::parse_with_params("postgres://", parts).map_err(|error| invalid(&error))?;
    let mut options = PgConnectOptions::from_url(&url).map_err(|error| invalid(&error))?;
    if options.get_application_name().is_none() {
        options = options.application_name("fencepost");
    }
    // PgBouncer refuses a client that asks for extra digits.
    Ok(options.extra_float_digits(None).disable_statement_logging())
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
        fn a_url_is_taken_or_invalid(url in address::urls("postgres", &[OPTIONS, FILES])) {
            if let Err(error) = dialer(&url) {
                assert_eq!(error.kind(), crate::ErrorKind::Invalid);
                assert!(!error.to_string().contains("secret"), "{error}");
            }
        }

        #[test]
        fn names_reach_the_driver_as_they_are(user in "[^\0]{1,9}", database in "[^\0/]{1,9}") {
            let [u, d] = [&user, &database].map(|it| utf8_percent_encode(it, NON_ALPHANUMERIC));
            let options = dialer(&format!("postgres://{u}:secret@db/{d}")).unwrap().options;
            assert_eq!((options.get_username(), options.get_database()), (&*user, Some(&*database)));
        }
    }
}
