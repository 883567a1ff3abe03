//! Judges a server's certificate as the servers' own clients do.
//!
//! webpki has the say wherever it can read the certificate. It keeps to the rules of the web, so
//! what is usual only among databases goes to [`chain`].

use std::cmp::Reverse;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_parser::prelude::{
    CertificateRevocationList, FromDer, GeneralName, X509Certificate, X509Version,
};

use super::chain;
use super::failure::flaw;
use super::pem::Pem;
use crate::base::error::{Error, Result};

#[derive(Debug)]
pub(super) struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    /// Named beside their issuers. They count as if the server had sent them.
    intermediates: Vec<CertificateDer<'static>>,
    /// `None` if none of them may sign others.
    webpki: Option<Arc<WebPkiServerVerifier>>,
    has_revocations: bool,
}

impl Roots {
    /// Those that are named, or else the system's.
    pub(super) fn load(
        named: Option<&Pem>,
        revoked: Option<&Pem>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self> {
        let certificates = match named {
            Some(named) => named.certificates("the authority's certificate")?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        if certificates.is_empty() {
            return Err(Error::invalid(
                "this system has no root certificate to trust: install them (ca-certificates), \
                 or name the server's authority in the store URL",
            ));
        }
        let mut lists: Vec<CertificateRevocationListDer<'_>> = Vec::new();
        for source in named.iter().chain(&revoked) {
            lists.extend(source.any("the list of revoked certificates")?);
        }
        if revoked.is_some() && lists.is_empty() {
            return Err(Error::invalid("the list of revoked certificates is not in PEM form"));
        }
        // webpki goes by the first list of each authority.
        lists.sort_by_cached_key(|list| {
            let parsed = CertificateRevocationList::from_der(list).ok();
            Reverse(parsed.map(|(_, list)| list.last_update().timestamp()))
        });
        // webpki looks only at an authority's name and key.
        let may_sign = |root: &&CertificateDer<'_>| {
            chain::parse(root).is_ok_and(|root| chain::may_be_root(&root, UnixTime::now()))
        };
        let (certificates, intermediates) =
            if named.is_some() { split(certificates) } else { (certificates, Vec::new()) };
        let mut anchors = RootCertStore::empty();
        anchors.add_parsable_certificates(certificates.iter().filter(may_sign).cloned());
        let has_revocations = !lists.is_empty();
        let webpki = (!anchors.is_empty()).then(|| {
            let builder =
                WebPkiServerVerifier::builder_with_provider(anchors.into(), provider.clone());
            builder.with_crls(lists).enforce_revocation_expiration().build().map_err(|error| {
                Error::invalid("the list of revoked certificates is damaged, or not of version 2")
                    .caused_by(error)
            })
        });
        Ok(Self { certificates, intermediates, webpki: webpki.transpose()?, has_revocations })
    }
}

/// The roots, and the certificates whose issuer is there too. Taken as roots, those would escape
/// their issuer's limits and its list of revoked certificates.
fn split(
    all: Vec<CertificateDer<'static>>,
) -> (Vec<CertificateDer<'static>>, Vec<CertificateDer<'static>>) {
    let parsed: Vec<_> = all.iter().filter_map(|der| chain::parse(der).ok()).collect();
    all.iter().cloned().partition(|der| {
        !chain::parse(der).is_ok_and(|own| {
            let issuer = own.issuer().as_raw();
            own.subject().as_raw() != issuer
                && parsed.iter().any(|other| other.subject().as_raw() == issuer)
        })
    })
}

/// For one handshake.
#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any certificate.
    pub roots: Option<Arc<Roots>>,
    pub host: String,
    /// The certificate must be for one of these. `None` accepts any name.
    pub names: Option<Vec<ServerName<'static>>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        sent: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let leaf = chain::parse(der)?;
        let mut known: Vec<CertificateDer<'_>> = intermediates.to_vec();
        known.extend(roots.intermediates.iter().map(|der| CertificateDer::from(&der[..])));
        let intermediates = &known[..];
        let has_name = self.names.as_ref().is_none_or(|names| {
            let parsed = ParsedCertificate::try_from(der);
            parsed.is_ok_and(|it| names.iter().any(|name| verify_server_name(&it, name).is_ok()))
        });
        let has_common_name =
            !has_name && self.names.iter().flatten().any(|name| is_common_name(&leaf, name));

        let is_root = roots.certificates.iter().any(|root| **root == **der);
        if is_root && leaf.subject() == leaf.issuer() {
            chain::check_leaf(&leaf, now)?;
        } else if leaf.version() != X509Version::V3 || leaf.is_ca() || has_common_name {
            // An authority's limits on names are not applied to a common name by webpki.
            if roots.has_revocations {
                return Err(flaw(
                    "is of a kind whose revocation cannot be checked: issue it anew, \
                                 with the host as a subjectAltName",
                ));
            }
            chain::verify(&leaf, intermediates, &roots.certificates, now, &self.algorithms)?;
        } else {
            let webpki = roots.webpki.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            match webpki.verify_server_cert(der, intermediates, sent, ocsp, now) {
                // It looks at the name last.
                Ok(_)
                | Err(rustls::Error::InvalidCertificate(
                    CertificateError::NotValidForName
                    | CertificateError::NotValidForNameContext { .. },
                )) => {}
                Err(error) => return Err(error),
            }
        }
        if has_name || has_common_name {
            return Ok(ServerCertVerified::assertion());
        }
        Err(flaw(format_args!(
            "is for {:?}, not for {:?}: use such a name in the store URL, or have only the \
             authority checked",
            shown_names(&leaf),
            self.host,
        )))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let mut schemes = self.algorithms.mapping.iter();
        let found = schemes.find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = found.map_or(&[][..], |(_, algorithms)| algorithms);
        if !chain::has_signed(&chain::parse(der)?, message, signed.signature(), algorithms) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = chain::parse(der)?.public_key().raw.to_vec().into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn alternative_names<'a>(leaf: &'a X509Certificate<'_>) -> &'a [GeneralName<'a>] {
    leaf.subject_alternative_name().ok().flatten().map_or(&[], |it| &it.value.general_names)
}

fn common_name<'a>(leaf: &'a X509Certificate<'_>) -> Option<&'a str> {
    leaf.subject().iter_common_name().next()?.as_str().ok()
}

/// The common name counts only where no alternative name is of the host's kind, as in libpq.
fn is_common_name(leaf: &X509Certificate<'_>, name: &ServerName<'_>) -> bool {
    let is_address = matches!(name, ServerName::IpAddress(_));
    let is_replaced = alternative_names(leaf).iter().any(|other| match other {
        GeneralName::IPAddress(_) => is_address,
        GeneralName::DNSName(_) => !is_address,
        _ => false,
    });
    let (Some(common), false) = (common_name(leaf), is_replaced) else { return false };
    let name = name.to_str();
    match (common.strip_prefix("*."), name.split_once('.')) {
        (Some(domain), Some((_, rest))) => !is_address && domain.eq_ignore_ascii_case(rest),
        _ => common.eq_ignore_ascii_case(&name),
    }
}

fn shown_names(leaf: &X509Certificate<'_>) -> String {
    let names = alternative_names(leaf).iter().filter_map(|name| match name {
        GeneralName::DNSName(name) => Some(*name),
        _ => None,
    });
    let names: Vec<_> = names.take(5).collect();
    if names.is_empty() { common_name(leaf).unwrap_or_default().into() } else { names.join(", ") }
}
