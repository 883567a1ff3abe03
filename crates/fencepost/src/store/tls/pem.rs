//! Certificates and keys, from a file or from memory. No error quotes what they hold.

use std::fmt::Display;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::chain;
use crate::base::error::{Error, Result};

pub(super) enum Pem {
    File(String),
    Text(Arc<[u8]>),
}

/// sqlx takes the text itself from the `PG*` variables too.
impl From<String> for Pem {
    fn from(given: String) -> Self {
        if given.contains("-----BEGIN") {
            Self::Text(given.into_bytes().into())
        } else {
            Self::File(given)
        }
    }
}

impl Pem {
    /// Everything of one kind in it.
    pub(super) fn any<T: PemObject>(&self, what: &str) -> Result<Vec<T>> {
        let bytes = match self {
            Self::File(path) => std::fs::read(path).map_err(|error| self.unusable(what, error))?,
            Self::Text(text) => text.to_vec(),
        };
        // Some editors add a byte order mark.
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let items: Result<_, _> = T::pem_slice_iter(text).collect();
        items.map_err(|_| self.unusable(what, "it is not valid PEM, or is encrypted"))
    }

    pub(super) fn certificates(&self, what: &str) -> Result<Vec<CertificateDer<'static>>> {
        let found: Vec<CertificateDer<'_>> = self.any(what)?;
        if found.is_empty() {
            return Err(self.unusable(what, "there is none in PEM form"));
        } else if found.iter().any(|certificate| chain::parse(certificate).is_err()) {
            return Err(self.unusable(what, "a certificate in it is damaged"));
        }
        Ok(found)
    }

    fn unusable(&self, what: &str, cause: impl Display) -> Error {
        let place = match self {
            Self::File(path) => format!("{path:?}"),
            Self::Text(_) => "the text given".to_owned(),
        };
        Error::invalid(format!("{what} cannot be read from {place}: {cause}"))
    }
}

/// rustls would compare the key with the certificate itself, but reads only X.509 version 3.
pub(super) fn identity(chain: &Pem, key: &Pem, provider: &CryptoProvider) -> Result<CertifiedKey> {
    const KEY: &str = "the client's key";
    let certificates = chain.certificates("the client's certificate")?;
    let secret = key.any::<PrivateKeyDer<'_>>(KEY)?.into_iter().next().ok_or_else(|| {
        key.unusable(KEY, "there is none in PEM form. Decrypt or convert it with `openssl pkey`")
    })?;
    let signer = provider.key_provider.load_private_key(secret).map_err(|_| {
        key.unusable(KEY, "it is not RSA of 2048 bits or more, ECDSA on a NIST curve, or Ed25519")
    })?;
    let own = certificates.first().and_then(|certificate| chain::parse(certificate).ok());
    if own.zip(signer.public_key()).is_some_and(|(own, public)| own.public_key().raw != &*public) {
        return Err(key.unusable(KEY, "it belongs to another certificate than the client's"));
    }
    Ok(CertifiedKey::new(certificates, signer))
}
