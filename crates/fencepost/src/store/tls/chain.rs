//! Follows a certificate to its authority, where webpki will not.
//!
//! OpenSSL and Java accept a server's certificate of X.509 version 1, one that is marked as an
//! authority's, and one with the host only in its common name. The servers' manuals make all
//! three. Whatever limit an authority sets that is not checked here refuses the chain.

use rustls::CertificateError;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use webpki::RawPublicKeyEntity;
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Version};

/// So many authorities may stand between a server's certificate and a root.
const MAX_INTERMEDIATES: usize = 6;

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, CertificateError> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) if certificate.extensions_map().is_ok() => Ok(certificate),
        _ => Err(CertificateError::BadEncoding),
    }
}

pub(super) fn verify(
    leaf: &X509Certificate<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &[CertificateDer<'_>],
    now: UnixTime,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<(), CertificateError> {
    check_leaf(leaf, now)?;
    let roots = roots.iter().filter_map(|der| parse(der).ok());
    let roots: Vec<_> = roots.filter(|root| may_be_root(root, now)).collect();
    let sent = intermediates.iter().filter_map(|der| parse(der).ok());
    let sent: Vec<_> = sent.filter(|it| it.is_ca() && check_dates(it, now).is_ok()).collect();

    let (mut message, mut signature) = (leaf.tbs_certificate.as_ref(), &*leaf.signature_value.data);
    let mut issuer = leaf.issuer().as_raw();
    for below in 0..=sent.len().min(MAX_INTERMEDIATES) {
        let issued = |authority: &X509Certificate<'_>| {
            authority.subject().as_raw() == issuer
                && may_sign(authority, below)
                && has_signed(authority, message, signature, algorithms.all)
        };
        if roots.iter().any(issued) {
            return Ok(());
        }
        let Some(next) = sent.iter().find(|authority| issued(authority)) else { break };
        (message, signature) = (next.tbs_certificate.as_ref(), &*next.signature_value.data);
        issuer = next.issuer().as_raw();
    }
    Err(CertificateError::UnknownIssuer)
}

/// What a server's own certificate must keep to, whoever signed it.
pub(super) fn check_leaf(
    leaf: &X509Certificate<'_>,
    now: UnixTime,
) -> Result<(), CertificateError> {
    check_dates(leaf, now)?;
    leaf.extensions().iter().try_for_each(|extension| match extension.parsed_extension() {
        ParsedExtension::ExtendedKeyUsage(usage) if !usage.server_auth => {
            Err(CertificateError::InvalidPurpose)
        }
        ParsedExtension::ExtendedKeyUsage(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::BasicConstraints(_)
        | ParsedExtension::SubjectAlternativeName(_) => Ok(()),
        ParsedExtension::ParseError { .. } => Err(CertificateError::BadEncoding),
        _ if extension.critical => Err(CertificateError::UnhandledCriticalExtension),
        _ => Ok(()),
    })
}

/// A server's own certificate may be among those that are trusted, and must not vouch for others.
pub(super) fn may_be_root(root: &X509Certificate<'_>, now: UnixTime) -> bool {
    let (Ok(limits), Ok(usage), Ok(purposes)) =
        (root.basic_constraints(), root.key_usage(), root.extended_key_usage())
    else {
        return false;
    };
    // Version 1 cannot say that it is an authority, so there it is enough to have signed itself.
    let is_old_root = root.version() == X509Version::V1 && root.subject() == root.issuer();
    check_dates(root, now).is_ok()
        && limits.map_or(is_old_root || usage.is_some(), |it| it.value.ca)
        && usage.is_none_or(|it| it.value.key_cert_sign())
        && purposes.is_none_or(|it| it.value.server_auth)
}

/// `below` counts the authorities between this one and the server's certificate.
fn may_sign(authority: &X509Certificate<'_>, below: usize) -> bool {
    authority.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(limits) => {
            limits.path_len_constraint.is_none_or(|most| below <= most as usize)
        }
        ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        _ => !extension.critical,
    })
}

fn check_dates(certificate: &X509Certificate<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let (validity, now) = (certificate.validity(), now.as_secs().cast_signed());
    if now < validity.not_before.timestamp() {
        Err(CertificateError::NotValidYet)
    } else if now > validity.not_after.timestamp() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

pub(super) fn has_signed(
    signer: &X509Certificate<'_>,
    message: &[u8],
    signature: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
        algorithms.iter().any(|it| key.verify_signature(*it, message, signature).is_ok())
    })
}
