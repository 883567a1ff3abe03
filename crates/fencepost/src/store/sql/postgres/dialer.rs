//! Connects to the server that a URL and the `PG*` variables name, as libpq would.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use sqlx::postgres::{PgConnectOptions, PgConnection, PgListener, PgSslMode};
use sqlx::{ConnectOptions, Executor, Row};
use tokio::time::{Instant, timeout_at};

use super::login::{Attempt, Open};
use crate::base::error::{Error, Result};
use crate::store::StoreUrl;
use crate::store::access::{Access, Login};
use crate::store::sql::address::{Address, Spellings};
use crate::store::sql::dial::{Encryption, Endpoint, Security, explain};
use crate::store::tls::{Check, Files};
use crate::store::url::Host;

const OPTIONS: &[Spellings] = &[
    &["sslmode", "ssl-mode"],
    &["sslrootcert", "ssl-root-cert", "ssl-ca"],
    &["sslcert", "ssl-cert"],
    &["sslkey", "ssl-key"],
    &["sslcrl"],
    &["ssl"],
    &["host"],
    &["hostaddr"],
    &["port"],
    &["dbname"],
    &["application_name", "ApplicationName"],
    &["options"],
    &["schema"],
    &["channel_binding", "channelBinding"],
    &["gssencmode"],
    &["target_session_attrs", "targetServerType"],
];
/// A pooler is found out without being told, and only text in UTF-8 is sent.
const IGNORED: &[&str] = &[
    "pgbouncer",
    "supa",
    "prepareThreshold",
    "client_encoding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "load_balance_hosts",
];
/// Options and variables with the values that we can honour, and what to write in place of any other.
const DEMANDS: [(&str, &str, &[&str], &str); 5] = [
    ("channel_binding", "PGCHANNELBINDING", &["disable", "prefer"], "sslmode=verify-full"),
    ("gssencmode", "PGGSSENCMODE", &["disable", "prefer"], "sslmode=verify-full"),
    ("PGREQUIRESSL", "PGREQUIRESSL", &["0"], "PGSSLMODE=require"),
    ("PGSSLCRLDIR", "PGSSLCRLDIR", &[], "PGSSLCRL with one file"),
    ("target_session_attrs", "", &["any", "read-write", "primary", "master"], "primary"),
];
/// The SQLSTATE with which `pg_hba.conf` turns a connection away.
const NO_RULE: &str = "28000";
/// Once a new primary is found among several hosts, the others get this long to claim the same.
const SECOND_OPINION: Duration = Duration::from_secs(1);
/// Whether a server takes writes, and what tells it from another behind whatever pooler.
const ROLE: &str = "SELECT current_setting('transaction_read_only') = 'off', \
                    pg_postmaster_start_time()::text";

#[derive(Clone)]
pub(super) struct Dialer(Arc<Shared>);

struct Shared {
    address: Address,
    /// Never empty.
    servers: Vec<(Endpoint, PgConnectOptions)>,
    /// The index of the server that last took writes, or one past the end.
    primary: AtomicUsize,
    security: Security,
    /// With `sslmode=allow`, TLS is the second choice.
    is_plain_first: bool,
}

impl Dialer {
    pub(super) fn parse(url: StoreUrl, access: Access) -> Result<Self> {
        let address = Address::parse(url, OPTIONS, IGNORED)?;
        for (option, variable, honoured, remedy) in DEMANDS {
            if let Some(value) = setting(&address, option, variable)
                && !honoured.contains(&&*value)
            {
                return Err(Error::invalid(format!(
                    "{option}={} is not supported: use {remedy} instead",
                    value.escape_debug()
                )));
            }
        }
        let hosts = hosts(&address)?;
        let servers = hosts.iter().enumerate().map(|(index, host)| server(&address, host, index));
        let servers = servers.collect::<Result<Vec<_>>>()?;

        let ssl = address.flag("ssl")?;
        // No variable weakens what the URL asks for.
        let variable = if ssl == Some(true) { "" } else { "PGSSLMODE" };
        let mode = match (setting(&address, "sslmode", variable), ssl) {
            (Some(mode), _) => mode.parse().map_err(|_| {
                Error::invalid(format!(
                    "sslmode {mode:?} is not one of disable, allow, prefer, require, verify-ca \
                     and verify-full"
                ))
            })?,
            // As JDBC reads it. libpq checks less.
            (None, Some(true)) => PgSslMode::VerifyFull,
            (None, _) => PgSslMode::Prefer,
        };
        let wanted = match mode {
            PgSslMode::Disable => (Encryption::Off, Check::Nothing),
            PgSslMode::Allow | PgSslMode::Prefer => (Encryption::IfOffered, Check::Nothing),
            PgSslMode::Require => (Encryption::Required, Check::Nothing),
            PgSslMode::VerifyCa => (Encryption::Required, Check::Authority),
            PgSslMode::VerifyFull => (Encryption::Required, Check::AuthorityAndName),
        };
        let security = Security::new(wanted, files(&address, wanted.0), access)?;
        let is_plain_first = matches!(mode, PgSslMode::Allow);
        let primary = servers.len().into();
        Ok(Self(Arc::new(Shared { address, servers, primary, security, is_plain_first })))
    }

    pub(super) fn address(&self) -> &Address {
        &self.0.address
    }

    pub(super) async fn connect(&self) -> Result<PgConnection> {
        let login = self.0.security.login().await?;
        match &self.0.servers[..] {
            [only] => self.0.dial(only, &login).await.map_err(explain),
            _ => self.0.find_primary(&login).await,
        }
    }

    /// On the server that [`connect`](Self::connect) last found. It does not reconnect by itself.
    pub(super) async fn listener(&self) -> Result<PgListener> {
        let Shared { servers, primary, security, .. } = &*self.0;
        let server = servers.get(primary.load(Ordering::Relaxed)).unwrap_or(&servers[0]);
        self.0.dial(server, &security.login().await?).await.map_err(explain)
    }
}

impl Shared {
    async fn dial<T: Open>(
        &self,
        (endpoint, options): &(Endpoint, PgConnectOptions),
        login: &Option<Login>,
    ) -> sqlx::Result<T> {
        let mut options = options.clone();
        if let Some(Login { user, password }) = login {
            options = user.iter().fold(options.password(password), |it, user| it.username(user));
        }
        let attempt = Attempt::<T>::new(options);
        let (first, second) = match self.security.encryption {
            // The server has no TLS there, and the file system says who is at the other end.
            _ if endpoint.host.starts_with('/') => (Encryption::Off, None),
            Encryption::IfOffered if self.is_plain_first => {
                (Encryption::Off, Some(Encryption::IfOffered))
            }
            Encryption::IfOffered => (Encryption::IfOffered, Some(Encryption::Off)),
            only => (only, None),
        };
        match (self.security.dial(&attempt, endpoint, first).await, second) {
            (Err(refusal), Some(second)) if has_no_rule(&refusal) => {
                let outcome = self.security.dial(&attempt, endpoint, second).await;
                outcome.map_err(|error| if has_no_rule(&error) { refusal } else { error })
            }
            (outcome, _) => outcome,
        }
    }

    /// Asks all hosts at once, so that a silent one delays nothing. Two that both take writes
    /// would each grant the same lock, so a new primary is used only if no other answers as one.
    async fn find_primary(&self, login: &Option<Login>) -> Result<PgConnection> {
        let mut answers = FuturesUnordered::new();
        for (index, server) in self.servers.iter().enumerate() {
            answers.push(async move { (index, self.dial_primary(server, login).await) });
        }
        let name = |index: usize| {
            let Endpoint { host, port, .. } = &self.servers[index].0;
            Host { name: host.clone(), port: Some(*port) }
        };
        let mut failures = Vec::new();
        let (found, connection, started) = loop {
            match answers.next().await {
                Some((index, Ok((connection, started)))) => break (index, connection, started),
                Some((index, Err(error))) => failures.push((name(index), error)),
                None => return Err(no_primary(failures)),
            }
        };
        let deadline = Instant::now() + SECOND_OPINION;
        while self.primary.load(Ordering::Relaxed) != found
            && let Ok(Some((index, answer))) = timeout_at(deadline, answers.next()).await
        {
            if answer.is_ok_and(|(_, other)| other != started) {
                return Err(Error::unreachable(format_args!(
                    "{} and {} both take writes, so each would grant the same lock: list only \
                     one primary and its standbys",
                    name(found),
                    name(index),
                )));
            }
        }
        self.primary.store(found, Ordering::Relaxed);
        Ok(connection)
    }

    /// The connection, and when its server started.
    async fn dial_primary(
        &self,
        server: &(Endpoint, PgConnectOptions),
        login: &Option<Login>,
    ) -> Result<(PgConnection, String)> {
        let mut connection: PgConnection = self.dial(server, login).await.map_err(explain)?;
        let row = connection.fetch_one(sqlx::raw_sql(ROLE)).await.map_err(explain)?;
        if !row.try_get::<bool, _>(0).map_err(explain)? {
            return Err(Error::unreachable("it is read-only").answered());
        }
        Ok((connection, row.try_get(1).map_err(explain)?))
    }
}

/// A refusal stands only if no host may yet come up as the primary.
fn no_primary(mut failures: Vec<(Host, Error)>) -> Error {
    if !failures.iter().any(|(_, error)| error.is_outage())
        && let Some((host, error)) = failures.pop()
    {
        return error.noting(host);
    }
    let causes = failures.iter().map(|(host, error)| {
        format!("{host}: {}", error.to_string().trim_start_matches("the store is unreachable: "))
    });
    let causes = causes.collect::<Vec<_>>().join("; ");
    let error = Error::unreachable(format_args!("no host takes writes ({causes})"));
    if failures.iter().any(|(_, it)| it.was_answered()) { error.answered() } else { error }
}

fn has_no_rule(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == NO_RULE)
}

fn setting(address: &Address, option: &str, variable: &str) -> Option<String> {
    let value = address.get(option).map(str::to_owned);
    value.or_else(|| std::env::var(variable).ok()).filter(|value| !value.is_empty())
}

/// Of a list with commas. A single value stands for all hosts.
fn nth(list: &str, index: usize) -> Option<&str> {
    if list.contains(',') { list.split(',').nth(index).map(str::trim) } else { Some(list) }
}

/// At least one. An empty name stands for sqlx's default.
fn hosts(address: &Address) -> Result<Vec<Host>> {
    let mut hosts = address.hosts.clone();
    if address.get("host").is_some() || hosts.is_empty() {
        let port = hosts.first().and_then(|host| host.port);
        let names = setting(address, "host", "PGHOST").unwrap_or_default();
        hosts = names.split(',').map(|name| Host { name: name.trim().into(), port }).collect();
    }
    let ports = setting(address, "port", "PGPORT").unwrap_or_default();
    for (index, host) in hosts.iter_mut().enumerate() {
        if !ports.is_empty() && (host.port.is_none() || address.get("port").is_some()) {
            host.port =
                Some(nth(&ports, index).and_then(|port| port.parse().ok()).ok_or_else(|| {
                    Error::invalid("option port, or PGPORT, is not one port or one for each host")
                })?);
        }
    }
    Ok(hosts)
}

/// Goes through sqlx's own parser, which adds the other `PG*` variables and the password file.
fn server(address: &Address, host: &Host, index: usize) -> Result<(Endpoint, PgConnectOptions)> {
    let ip = setting(address, "hostaddr", "PGHOSTADDR").map(|list| {
        nth(&list, index).and_then(|ip| ip.parse::<IpAddr>().ok()).ok_or_else(|| {
            Error::invalid("option hostaddr is not one IP address or one for each host")
        })
    });
    let (ip, port) = (ip.transpose()?, host.port.unwrap_or(5432));
    let (name, port_text) = (host.name.trim_matches(['[', ']']), port.to_string());
    let parts = [
        // Of a socket that it is given here, sqlx would not let go for a tunnel.
        ("host", Some(name).filter(|name| !name.is_empty() && !name.starts_with('/'))),
        ("port", Some(&*port_text)),
        ("user", address.user.as_deref()),
        ("password", address.password.as_deref()),
        ("dbname", address.get("dbname").or(address.database.as_deref())),
        ("application_name", address.get("application_name")),
        ("options", address.get("options")),
    ];
    let parts = parts.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let options = url::Url::parse_with_params("postgres://", parts).ok();
    let mut options = options
        .and_then(|url| PgConnectOptions::from_url(&url).ok())
        .ok_or_else(|| Error::invalid("the store URL is not one that the driver takes"))?;
    let name = if name.is_empty() { options.get_host() } else { name };
    let name = ip.filter(|_| name.starts_with('/')).map_or(name.to_owned(), |ip| ip.to_string());
    // A login that rotates to another user must not move to that user's database.
    let database = options.get_database().unwrap_or(options.get_username()).to_owned();
    options =
        ip.into_iter().fold(options.host(&name).database(&database), |it, ip| it.hostaddr(ip));
    if options.get_application_name().is_none() {
        options = options.application_name("fencepost");
    }
    let host = if name.starts_with('/') { format!("{name}/.s.PGSQL.{port}") } else { name };
    // PgBouncer refuses a client that asks for extra digits.
    let options = options.extra_float_digits(None).disable_statement_logging();
    Ok((Endpoint { host, address: ip, port }, options))
}

/// libpq's defaults count if they exist. Its default authority does not make TLS required.
fn files(address: &Address, encryption: Encryption) -> Files {
    let default = |name: &str| {
        let path = std::env::home_dir()?.join(".postgresql").join(name);
        path.is_file().then(|| path.to_string_lossy().into_owned())
    };
    let if_required = |name| default(name).filter(|_| encryption == Encryption::Required);
    let certificate =
        setting(address, "sslcert", "PGSSLCERT").or_else(|| default("postgresql.crt"));
    let key = setting(address, "sslkey", "PGSSLKEY");
    Files {
        roots: setting(address, "sslrootcert", "PGSSLROOTCERT").or_else(|| if_required("root.crt")),
        revoked: setting(address, "sslcrl", "PGSSLCRL").or_else(|| if_required("root.crl")),
        key: key.or_else(|| certificate.as_ref().and_then(|_| default("postgresql.key"))),
        certificate,
    }
}

#[test]
fn a_url_is_invalid_or_reaches_the_driver_as_it_is() {
    crate::store::sql::address::check_urls("postgres", OPTIONS, |url| {
        let dialer = Dialer::parse(url, Access::default())?;
        let options = &dialer.0.servers[0].1;
        Ok([options.get_username(), options.get_database().unwrap()].map(Into::into))
    });
}
