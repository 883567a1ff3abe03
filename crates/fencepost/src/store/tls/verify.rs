//! Whose certificates are accepted, and which one we show.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::base::error::{Error, Result};

/// The path of a PEM file, or its text, which sqlx takes from the `PG*` variables too.
#[derive(Clone)]
pub(in crate::store::sql) struct Pem(pub String);

impl Pem {
    /// Everything of one kind in it, which is at least one thing.
    fn read<T: PemObject>(&self, what: &str) -> Result<Vec<T>> {
        let is_text = self.0.contains("-----BEGIN");
        let items = if is_text {
            T::pem_slice_iter(self.0.as_bytes()).collect()
        } else {
            T::pem_file_iter(&self.0).and_then(Iterator::collect::<Result<Vec<_>, _>>)
        };
        let cause = match items {
            Ok(items) if !items.is_empty() => return Ok(items),
            Ok(_) => "there is none in PEM form".to_owned(),
            Err(rustls::pki_types::pem::Error::Io(error)) => error.to_string(),
            // Its message may quote a part of a key.
            Err(_) => "it is not valid PEM".to_owned(),
        };
        let place = if is_text { "the text given".to_owned() } else { format!("{:?}", self.0) };
        Err(Error::invalid(format!("{what} cannot be read from {place}: {cause}")))
    }
}

#[derive(Clone)]
pub(in crate::store::sql) struct Trust {
    authority: Pem,
    checks_name: bool,
    /// Our certificate and its key.
    identity: Option<(Pem, Pem)>,
}

impl Trust {
    pub(in crate::store::sql) fn new(
        authority: Pem,
        checks_name: bool,
        [certificate, key]: [Option<Pem>; 2],
    ) -> Result<Self> {
        if certificate.is_some() != key.is_some() {
            return Err(Error::invalid("a client certificate and its key must be given together"));
        }
        let trust = Self { authority, checks_name, identity: certificate.zip(key) };
        trust.config().map(|_| trust)
    }

    /// Reads the files anew, since certificates are replaced while a client runs.
    pub(super) fn config(&self) -> Result<Arc<ClientConfig>> {
        let unusable = |error: &dyn std::fmt::Display| {
            Error::invalid(format!("a certificate or key for TLS cannot be used: {error}"))
        };
        let mut roots = RootCertStore::empty();
        for certificate in self.authority.read("the authority's certificate")? {
            roots.add(certificate).map_err(|error| unusable(&error))?;
        }
        #[allow(deprecated, reason = "ring is the provider that sqlx uses for the rest")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let chain = chain.build().map_err(|error| unusable(&error))?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| unusable(&error))?;
        let builder = if self.checks_name {
            builder.with_webpki_verifier(chain)
        } else {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyName(chain)))
        };
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth().into());
        };
        let key = key.read::<PrivateKeyDer<'_>>("the client's key")?.swap_remove(0);
        let config =
            builder.with_client_auth_cert(certificate.read("the client's certificate")?, key);
        config.map(Arc::new).map_err(|error| unusable(&error))
    }
}

/// Checks all but the name, which rustls looks at last.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.0.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
