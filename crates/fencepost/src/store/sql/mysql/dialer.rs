//! Connects to the server that a URL names.

use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlConnection};

use super::login::Attempt;
use crate::base::error::{Error, Result};
use crate::store::StoreUrl;
use crate::store::access::Access;
use crate::store::sql::address::{Address, Spellings};
use crate::store::sql::dial::{Encryption, Endpoint, Security, explain};
use crate::store::tls::{Check, Files};

const OPTIONS: &[Spellings] = &[
    &["ssl-mode", "sslmode", "ssl_mode"],
    &["ssl-ca", "sslca", "ssl_ca"],
    &["ssl-cert", "sslcert", "ssl_cert"],
    &["ssl-key", "sslkey", "ssl_key"],
    &["ssl-crl"],
    &["ssl", "tls"],
    &["sslaccept"],
    &["useSSL"],
    &["socket", "unix_socket"],
    &["enable-cleartext-plugin"],
    &["ignore_other_primaries"],
];
/// All text is sent as bytes, and times as numbers.
const IGNORED: &[&str] = &[
    "charset",
    "collation",
    "characterEncoding",
    "useUnicode",
    "timezone",
    "time-zone",
    "serverTimezone",
    "parseTime",
    "reconnect",
    "autoReconnect",
    "allowPublicKeyRetrieval",
];

pub(super) struct Dialer {
    address: Address,
    endpoint: Endpoint,
    options: MySqlConnectOptions,
    security: Security,
}

impl Dialer {
    pub(super) fn parse(url: StoreUrl, mut access: Access) -> Result<Self> {
        let address = Address::parse(url, OPTIONS, IGNORED)?;
        let (host, port) = match &address.hosts[..] {
            [] => ("localhost", 3306),
            [host] => (&*host.name, host.port.unwrap_or(3306)),
            _ => {
                return Err(Error::invalid(
                    "mysql: takes one host; use a name or a proxy that follows the primary",
                ));
            }
        };
        let database = address.database.as_deref().ok_or_else(|| {
            Error::invalid("the store URL names no database: write mysql://USER@HOST/DATABASE")
        })?;
        let socket = address.get("socket").or(host.starts_with('/').then_some(host));
        let socket = socket.map(std::path::absolute).transpose();
        let socket = socket.map_err(|error| Error::invalid(format!("option socket: {error}")))?;
        let socket = socket.map(|path| path.to_string_lossy().into_owned());

        let [roots, revoked, certificate, key] = ["ssl-ca", "ssl-crl", "ssl-cert", "ssl-key"]
            .map(|option| address.get(option).map(str::to_owned));
        let (mut files, mut mode) = (Files { roots, revoked, certificate, key }, mode(&address)?);
        // The file system says who is at the other end.
        if socket.is_some() && mode.0 != Encryption::Off {
            (files.roots, access.tls_roots) = (None, None);
            mode = (Encryption::IfOffered, Check::Nothing);
        }
        let security = Security::new(mode, files, access)?;
        let is_cleartext = address.flag("enable-cleartext-plugin")?.unwrap_or(false);
        if is_cleartext && socket.is_none() && security.encryption != Encryption::Required {
            return Err(Error::invalid(
                "enable-cleartext-plugin sends the password as it is: add ssl-mode=verify_identity",
            ));
        }
        let options = MySqlConnectOptions::new()
            .host(if socket.is_some() { "localhost" } else { host })
            .port(port)
            .database(database)
            .enable_cleartext_plugin(is_cleartext)
            // With these off, sqlx spends no round trip on a session that we set up ourselves.
            .pipes_as_concat(false)
            .no_engine_substitution(false)
            .timezone(None)
            .set_names(false)
            .disable_statement_logging();
        let options = address.user.iter().fold(options, |options, user| options.username(user));
        let endpoint = Endpoint { host: socket.unwrap_or(host.to_owned()), address: None, port };
        Ok(Self { address, endpoint, options, security })
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    pub(super) async fn connect(&self) -> Result<MySqlConnection> {
        let login = self.security.login().await?;
        let user = login.as_ref().and_then(|login| login.user.as_deref());
        let password = login.as_ref().map(|login| &*login.password);
        let password = password.or(self.address.password.as_deref());
        let options = user.into_iter().fold(self.options.clone(), MySqlConnectOptions::username);
        let attempt = Attempt {
            options: password.into_iter().fold(options, MySqlConnectOptions::password),
            socket: Some(&*self.endpoint.host).filter(|host| host.starts_with('/')),
            password: password.unwrap_or_default(),
        };
        let Self { security, endpoint, .. } = self;
        security.dial(&attempt, endpoint, security.encryption).await.map_err(explain)
    }
}

/// Each driver has its own words for this. `ssl-mode` goes before them all.
fn mode(address: &Address) -> Result<(Encryption, Check)> {
    let implied = match (address.get("sslaccept"), address.flag("ssl")?, address.flag("useSSL")?) {
        (Some("accept_invalid_certs"), ..) | (None, None, Some(true)) => "required",
        (Some(_), ..) | (_, Some(true), _) => "verify_identity",
        (_, Some(false), _) | (.., Some(false)) => "disabled",
        (None, None, None) => "preferred",
    };
    let mode = address.get("ssl-mode").unwrap_or(implied);
    Ok(match &*mode.to_ascii_lowercase().replace('-', "_") {
        "disabled" | "disable" => (Encryption::Off, Check::Nothing),
        "preferred" | "prefer" => (Encryption::IfOffered, Check::Nothing),
        "required" | "require" | "trust" => (Encryption::Required, Check::Nothing),
        "verify_ca" => (Encryption::Required, Check::Authority),
        "verify_identity" | "verify_full" => (Encryption::Required, Check::AuthorityAndName),
        _ => {
            return Err(Error::invalid(format!(
                "ssl-mode {mode:?} is not one of disabled, preferred, required, verify_ca and \
                 verify_identity"
            )));
        }
    })
}

#[test]
fn a_url_is_invalid_or_reaches_the_driver_as_it_is() {
    crate::store::sql::address::check_urls("mysql", OPTIONS, |url| {
        let options = Dialer::parse(url, Access::default())?.options;
        Ok([options.get_username(), options.get_database().unwrap()].map(Into::into))
    });
}
