//! TLS for every store: whom to trust, what to show, and the handshake.

mod chain;
mod failure;
mod pem;
mod verify;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use rustls::ClientConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub(super) use self::failure::explain;
#[cfg(feature = "redis")]
pub(super) use self::failure::turned_away;
use self::pem::Pem;
use self::verify::{Roots, Verifier};
use super::access::Access;
#[cfg(any(feature = "redis", feature = "zookeeper"))]
use super::url::StoreUrl;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;

/// The URL's options, on the stores whose own clients have no names for them.
#[cfg(any(feature = "redis", feature = "zookeeper"))]
pub(super) const OPTIONS: [&str; 4] = ["ca", "cert", "key", "verify"];
/// In place of a file of authorities, libpq's word for the system's.
const SYSTEM: &str = "system";

/// What a server's certificate must show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Check {
    Nothing,
    Authority,
    AuthorityAndName,
}

/// The paths of PEM files, or their text. What [`Access`] has in memory takes their place.
#[derive(Default)]
pub(super) struct Files {
    pub roots: Option<String>,
    pub revoked: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Files {
    /// Whether the user has named the only authorities to trust.
    pub(super) fn names_roots(&self, access: &Access) -> bool {
        access.tls_roots.is_some() || self.roots.as_ref().is_some_and(|roots| roots != SYSTEM)
    }
}

#[derive(Clone)]
pub(super) struct Tls {
    sources: Arc<Sources>,
    /// What the sources held when they could last be read.
    loaded: Arc<Mutex<Loaded>>,
    /// The hosts that the URL names, where servers announce others.
    hosts: Arc<[String]>,
}

struct Sources {
    check: Check,
    /// `None` for the system's.
    roots: Option<Pem>,
    revoked: Option<Pem>,
    identity: Option<(Pem, Pem)>,
    provider: Arc<CryptoProvider>,
}

#[derive(Clone, Default)]
struct Loaded {
    roots: Option<Arc<Roots>>,
    identity: Option<Arc<CertifiedKey>>,
}

impl Tls {
    /// Reads the files, so that a mistake in them shows before anything is sent.
    pub(super) fn new(files: Files, access: &Access, check: Check) -> Result<Self> {
        let identity = match (&access.tls_identity, files.certificate, files.key) {
            (Some(given), ..) => {
                Some((Pem::Text(given.certificate.clone()), Pem::Text(given.key.clone())))
            }
            (None, Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None, None) => None,
            _ => return Err(Error::invalid("a client's cert and key must be given together")),
        };
        let named = files.roots.filter(|roots| roots != SYSTEM).map(Pem::from);
        let roots = access.tls_roots.clone().map(Pem::Text).or(named);
        // The application's provider if it has installed one. We install none.
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
        let revoked = files.revoked.map(Pem::from);
        let sources = Sources { check, roots, revoked, identity, provider };
        let loaded = Mutex::new(sources.load(None)?).into();
        Ok(Self { sources: sources.into(), loaded, hosts: [].into() })
    }

    /// Takes [`OPTIONS`] from the URL, whose hosts must still be in it.
    #[cfg(any(feature = "redis", feature = "zookeeper"))]
    pub(super) fn from_url(
        url: &mut StoreUrl,
        access: &Access,
        wanted: bool,
    ) -> Result<Option<Self>> {
        if !wanted && is_implied(url, access) {
            let remedy = if url.scheme == "zk" { "remove tls=false" } else { "write rediss" };
            return Err(Error::invalid(format!(
                "certificates and the options ca, cert, key and verify need TLS: {remedy}"
            )));
        } else if !wanted {
            return Ok(None);
        }
        let [roots, certificate, key, verify] = OPTIONS.map(|option| url.take_option(option));
        let files = Files { roots: roots?, revoked: None, certificate: certificate?, key: key? };
        let verify = verify?.map(|text| text.to_ascii_lowercase());
        let check = match (verify.as_deref(), files.names_roots(access)) {
            (None | Some("full"), _) => Check::AuthorityAndName,
            // Anybody can have a certificate from the system's authorities, for another name.
            (Some("ca"), true) => Check::Authority,
            (Some("none"), false) => Check::Nothing,
            _ => {
                return Err(Error::invalid(
                    "option verify is full, or ca beside ca=FILE, or none without it",
                ));
            }
        };
        let hosts = url.hosts.iter().map(|host| host.name.clone()).collect();
        Ok(Some(Self { hosts, ..Self::new(files, access, check)? }))
    }

    /// Whether the client shows a certificate of its own.
    #[cfg(any(feature = "_sql_server", feature = "zookeeper"))]
    pub(super) fn has_identity(&self) -> bool {
        self.sources.identity.is_some()
    }

    pub(super) async fn handshake<S>(&self, socket: S, host: &str) -> Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let names = self.names_of(host);
        // For a server that serves several names. An address is not sent.
        let sent = names.iter().find(|name| matches!(name, ServerName::DnsName(_))).cloned();
        let sent = sent.unwrap_or_else(|| Ipv4Addr::LOCALHOST.into());
        let connector = TlsConnector::from(Arc::new(self.config(host, names)?));
        connector.connect(sent, socket).await.map_err(|error| {
            explain(&error).unwrap_or_else(|| {
                let cause = "check that this port serves TLS";
                Error::unreachable(format_args!("TLS with {host} was cut off ({error}): {cause}"))
                    .caused_by(error)
            })
        })
    }

    /// Hosted clusters announce their nodes by address, with a certificate for the URL's name.
    fn names_of(&self, host: &str) -> Vec<ServerName<'static>> {
        let is_announced =
            host.parse::<IpAddr>().is_ok() && !self.hosts.iter().any(|given| given == host);
        let others = self.hosts.iter().filter(|given| given.parse::<IpAddr>().is_err());
        let names = others.filter(|_| is_announced).map(String::as_str).chain([host]);
        names.filter_map(|name| name.to_owned().try_into().ok()).collect()
    }

    fn config(&self, host: &str, names: Vec<ServerName<'static>>) -> Result<ClientConfig> {
        let Sources { check, provider, .. } = &*self.sources;
        let Loaded { roots, identity } = self.reload();
        let verifier = Verifier {
            roots,
            host: host.to_owned(),
            names: (*check == Check::AuthorityAndName).then_some(names),
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::invalid(format!("TLS cannot be set up: {error}")))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match identity {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        })
    }

    /// Files are replaced while a client runs, and seldom a certificate and its key at once.
    fn reload(&self) -> Loaded {
        let last = lock(&self.loaded).clone();
        match self.sources.load(last.roots.clone()) {
            Ok(loaded) => {
                *lock(&self.loaded) = loaded.clone();
                loaded
            }
            Err(error) => {
                tracing::warn!(%error, "TLS goes on with the files as they were last read");
                last
            }
        }
    }
}

/// Whether anything is given that only TLS can use.
#[cfg(any(feature = "redis", feature = "zookeeper"))]
pub(super) fn is_implied(url: &StoreUrl, access: &Access) -> bool {
    OPTIONS.iter().any(|option| url.has_option(option))
        || access.tls_roots.is_some()
        || access.tls_identity.is_some()
}

impl Sources {
    /// The system's authorities are many, so those that were read before are kept.
    fn load(&self, before: Option<Arc<Roots>>) -> Result<Loaded> {
        let roots = match (self.check, &self.roots, before) {
            (Check::Nothing, ..) => None,
            (_, None, Some(system)) => Some(system),
            (_, named, _) => {
                Some(Roots::load(named.as_ref(), self.revoked.as_ref(), &self.provider)?.into())
            }
        };
        let identity = self.identity.as_ref();
        let identity = identity.map(|(chain, key)| pem::identity(chain, key, &self.provider));
        Ok(Loaded { roots, identity: identity.transpose()?.map(Arc::new) })
    }
}

#[cfg(all(test, feature = "redis"))]
#[test]
fn only_an_announced_address_may_show_a_name_from_the_url() {
    let mut url = StoreUrl::parse("rediss+cluster://cache.example,10.0.0.1?verify=none").unwrap();
    let tls = Tls::from_url(&mut url, &Access::default(), true).unwrap().unwrap();
    let names =
        |host| tls.names_of(host).iter().map(|it| it.to_str().into()).collect::<Vec<String>>();
    assert_eq!(names("10.0.0.2"), ["cache.example", "10.0.0.2"]);
    assert_eq!(names("10.0.0.1"), ["10.0.0.1"]);
    assert_eq!(names("node.example"), ["node.example"]);
}
