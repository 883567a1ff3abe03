//! How servers are set up, and the URL that follows from it.

use std::net::SocketAddr;
use std::sync::Arc;

use super::layout::with_option;
use crate::tls::Certificates;

/// The user, and its password, by which the test kit, replicas and Sentinels log in. So a test
/// can take any right from the clients' users.
pub(super) const ADMIN: &str = "testkit";

/// Settings for every server of a deployment. The default has no TLS or password, and syncs every
/// write, so that a client with default settings is granted locks as soon as it has started.
#[derive(Clone, Default)]
pub struct Options {
    lines: Vec<String>,
    certificates: Option<Arc<Certificates>>,
    client_certificates: bool,
    ignore_data_loss: bool,
    login: Option<(String, String)>,
}

impl Options {
    /// The default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps nothing when the server is killed. So clients wait for a lease after each start.
    pub fn volatile(self) -> Self {
        self.config("appendonly no")
    }

    /// URLs have `ignore_data_loss=true`, so that any server grants at once.
    pub fn ignore_data_loss(mut self) -> Self {
        self.ignore_data_loss = true;
        self
    }

    /// Adds a line to `redis.conf`. Later lines win.
    pub fn config(mut self, line: impl Into<String>) -> Self {
        self.lines.push(line.into());
        self
    }

    /// Serves TLS only. URLs name the authority.
    pub fn tls(mut self, certificates: &Arc<Certificates>) -> Self {
        self.certificates = Some(certificates.clone());
        self
    }

    /// With [`tls`](Self::tls), demands a certificate from clients. URLs name one.
    pub fn client_certificates(mut self) -> Self {
        self.client_certificates = true;
        self
    }

    /// Turns the default user off, and adds one with these ACL rules. URLs log in as that user.
    pub fn user(mut self, name: &str, password: &str, rules: &str) -> Self {
        self.login = Some((name.to_owned(), password.to_owned()));
        self.config("user default off").config(format!("user {name} on >{password} {rules}"))
    }

    /// The same TLS, and nothing else.
    pub(super) fn for_sentinel(&self) -> Self {
        Self { lines: Vec::new(), login: None, ..self.clone() }
    }

    pub(super) fn lines(&self, port: u16) -> Vec<String> {
        let mut lines = vec![format!("user {ADMIN} on >{ADMIN} ~* &* +@all")];
        match &self.certificates {
            None => lines.push(format!("port {port}")),
            Some(files) => lines.extend([
                "port 0".to_owned(),
                format!("tls-port {port}"),
                format!("tls-ca-cert-file {:?}", files.ca),
                format!("tls-cert-file {:?}", files.server_cert),
                format!("tls-key-file {:?}", files.server_key),
                format!("tls-auth-clients {}", if self.client_certificates { "yes" } else { "no" }),
                "tls-replication yes".to_owned(),
                "tls-cluster yes".to_owned(),
            ]),
        }
        lines.extend(self.lines.iter().cloned());
        lines
    }

    /// `topology` is what follows `redis` in the scheme.
    pub(super) fn url(&self, topology: &str, addresses: &[SocketAddr], path: &str) -> String {
        let scheme = if self.certificates.is_some() { "rediss" } else { "redis" };
        let login = self.login.as_ref().map(|(name, password)| format!("{name}:{password}@"));
        let hosts: Vec<_> = addresses.iter().map(SocketAddr::to_string).collect();
        let mut url =
            format!("{scheme}{topology}://{}{}{path}", login.unwrap_or_default(), hosts.join(","));
        if let Some(files) = &self.certificates {
            url += &format!("?ca={}", files.ca.display());
            if self.client_certificates {
                url += &format!("&cert={}", files.client_cert.display());
                url += &format!("&key={}", files.client_key.display());
            }
        }
        if self.ignore_data_loss { with_option(&url, "ignore_data_loss=true") } else { url }
    }
}
