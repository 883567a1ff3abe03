//! TLS for `rediss://`.

use std::fmt::Display;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::base::error::{Error, ErrorKind, Result};
use crate::store::StoreUrl;

/// Takes the URL's `ca`, `cert` and `key`, and reads their files.
pub(super) fn configure(url: &mut StoreUrl, wanted: bool) -> Result<Option<TlsConnector>> {
    let (ca, cert, key) =
        (url.take_option("ca")?, url.take_option("cert")?, url.take_option("key")?);
    if !wanted {
        return match ca.or(cert).or(key) {
            Some(_) => Err(Error::invalid("options ca, cert and key need TLS: write rediss")),
            None => Ok(None),
        };
    }
    if cert.is_some() != key.is_some() {
        return Err(Error::invalid("a client certificate needs both options: cert and key"));
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::invalid(format!("TLS cannot be set up: {error}")))?
        .with_root_certificates(roots(ca.as_deref())?);
    let config = match cert.zip(key) {
        Some((cert, key)) => {
            let secret = PrivateKeyDer::from_pem_slice(&read("key", &key)?)
                .map_err(|error| bad_file("key", &key, error))?;
            builder
                .with_client_auth_cert(certificates("cert", &cert)?, secret)
                .map_err(|error| bad_file("key", &key, error))?
        }
        None => builder.with_no_client_auth(),
    };
    Ok(Some(Arc::new(config).into()))
}

/// The application's, if it has installed one. rustls picks none itself where two are linked in.
fn provider() -> Arc<CryptoProvider> {
    let installed = CryptoProvider::get_default().cloned();
    installed.unwrap_or_else(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
}

fn roots(ca: Option<&str>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(path) => certificates("ca", path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(Error::invalid("there is no root certificate to trust: give one with ca=FILE"));
    }
    Ok(roots)
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(&read(option, path)?)
        .collect::<Result<_, _>>()
        .map_err(|error| bad_file(option, path, error))?;
    if found.is_empty() {
        return Err(bad_file(option, path, "it has no PEM certificate"));
    }
    Ok(found)
}

/// Without the byte order mark that some editors add.
fn read(option: &str, path: &str) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|error| bad_file(option, path, error))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn bad_file(option: &str, path: &str, cause: impl Display) -> Error {
    Error::invalid(format!("cannot use {path:?}, the store URL's {option}: {cause}"))
}

pub(super) async fn handshake(
    connector: &TlsConnector,
    host: &str,
    stream: TcpStream,
) -> Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(host.to_owned())
        .map_err(|_| Error::invalid(format!("no certificate can be valid for host {host:?}")))?;
    connector.connect(name, stream).await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)) => {
                refusal(error)
            }
            _ => Error::unreachable(format_args!("the TLS handshake failed: {error}")),
        }
    })
}

pub(super) fn refusal(cause: impl Display) -> Error {
    Error::new(ErrorKind::Refused, format!("TLS was refused ({cause}): check ca, cert and key"))
}
