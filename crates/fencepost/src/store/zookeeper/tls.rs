//! The certificates of a secure connection.

use std::fmt::Display;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use zookeeper_client::TlsOptions;

use crate::base::error::{Error, Result};
use crate::store::url::Host;

pub(super) struct Tls {
    pub transport: TlsOptions,
    /// The same for [`super::probe`], since the transport hides why a handshake failed.
    pub probe: Arc<ClientConfig>,
}

impl Tls {
    pub(super) fn load([ca, cert, key]: [Option<String>; 3], servers: &[Host]) -> Result<Self> {
        // The transport panics on a host that no certificate could name.
        for server in servers {
            ServerName::try_from(server.name.as_str()).map_err(unusable("host"))?;
        }
        // It also takes the process's provider, and rustls picks none when two are linked in.
        // One that the application has installed stays.
        let _ = aws_lc_rs::default_provider().install_default();
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));

        let identity = match (cert, key) {
            (Some(cert), Some(key)) => Some((read("cert", &cert)?, read("key", &key)?)),
            (None, None) => None,
            _ => return Err(Error::invalid("the store URL's options cert and key go together")),
        };
        let ca = ca.map_or_else(|| Ok(system_roots()), |path| read("ca", &path))?;
        let mut transport = TlsOptions::new().with_pem_ca(&ca).map_err(unusable("ca"))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&ca));
        let probe =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let probe = probe.map_err(unusable("provider"))?.with_root_certificates(roots);
        let probe = match identity {
            None => probe.with_no_client_auth(),
            Some((cert, key)) => {
                let secret = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| {
                    Error::invalid("the store URL's key is not an unencrypted PEM private key")
                })?;
                transport = transport.with_pem_identity(&cert, &key).map_err(unusable("cert"))?;
                let chain = certificates(&cert).collect();
                probe.with_client_auth_cert(chain, secret).map_err(unusable("cert or key"))?
            }
        };
        Ok(Self { transport, probe: Arc::new(probe) })
    }
}

fn read(option: &str, path: &str) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| {
        Error::invalid(format!("cannot read the store URL's {option} file {path:?}: {error}"))
    })?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

fn certificates(pem: &str) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()
}

/// As PEM, which is all that the transport takes.
fn system_roots() -> String {
    let pem = |der| {
        let text = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
    };
    rustls_native_certs::load_native_certs().certs.into_iter().map(pem).collect()
}

fn unusable<E: Display>(what: &'static str) -> impl Fn(E) -> Error {
    move |error| Error::invalid(format!("the store URL's {what} is of no use for TLS: {error}"))
}
