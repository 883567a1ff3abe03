//! Why TLS failed, in words that say what to change. rustls's own are the names of its types.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

use rustls::{AlertDescription, CertificateError, OtherError};

use crate::base::error::{Error, ErrorKind};

/// The error for a failure of TLS, if there is one among these causes.
pub(in crate::store) fn explain(error: &(dyn StdError + 'static)) -> Option<Error> {
    let cause = std::iter::successors(Some(error), |error| inner(*error))
        .find_map(|error| error.downcast_ref::<rustls::Error>())?;
    let no_common_ground = "the server offers neither TLS 1.3 nor TLS 1.2 with ECDHE and AES-GCM \
                            or ChaCha20: turn one of them on";
    let explained = match cause {
        rustls::Error::InvalidCertificate(flaw) => {
            refusal(format_args!("the server's certificate {}", describe(flaw)))
        }
        rustls::Error::PeerIncompatible(_)
        | rustls::Error::AlertReceived(
            AlertDescription::ProtocolVersion | AlertDescription::InsufficientSecurity,
        ) => refusal(no_common_ground),
        rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) => {
            refusal(format_args!("the server wants a client certificate, or {no_common_ground}"))
        }
        rustls::Error::AlertReceived(AlertDescription::UnrecognisedName) => {
            refusal("the server has no certificate for the host's name in the store URL")
        }
        rustls::Error::AlertReceived(_) => turned_away(),
        _ => Error::unreachable("the server's answer is not TLS: check that this port serves TLS"),
    };
    Some(explained.caused_by(cause.clone()))
}

/// The server has ended TLS with an alert.
pub(in crate::store) fn turned_away() -> Error {
    refusal(
        "the server turned the client away: give a client certificate and its key, from an \
         authority that the server trusts",
    )
}

/// A flaw of the server's certificate that rustls has no name for.
pub(super) fn flaw(words: impl Display) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(Error::invalid(words.to_string())))).into()
}

fn refusal(cause: impl Display) -> Error {
    Error::new(ErrorKind::Refused, format!("TLS was refused: {cause}"))
}

/// An I/O error's `source` skips the error that it wraps.
fn inner<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a (dyn StdError + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(error) => Some(error.get_ref()?),
        None => error.source(),
    }
}

fn describe(flaw: &CertificateError) -> String {
    use CertificateError as Flaw;
    if let Flaw::Other(OtherError(other)) = flaw
        && let Some(ours) = other.downcast_ref::<Error>()
    {
        return ours.to_string();
    }
    match flaw {
        Flaw::UnknownIssuer => {
            "is not from an authority that is trusted for it: name the file of that authority, \
             or of the certificate itself if it is self-signed, and check that it has not expired"
        }
        Flaw::Expired | Flaw::ExpiredContext { .. } => {
            "has expired: renew it, or set this host's clock"
        }
        Flaw::NotValidYet | Flaw::NotValidYetContext { .. } => {
            "is not valid yet: set this host's clock"
        }
        Flaw::Revoked => "has been revoked: replace it",
        Flaw::ExpiredRevocationList | Flaw::ExpiredRevocationListContext { .. } => {
            "cannot be checked, since the list of revoked certificates has expired: fetch a new one"
        }
        Flaw::UnknownRevocationStatus => {
            "is not covered by the lists of revoked certificates: give one for each authority"
        }
        Flaw::InvalidPurpose | Flaw::InvalidPurposeContext { .. } => {
            "is not meant for a server: issue it with extendedKeyUsage=serverAuth"
        }
        Flaw::BadSignature => {
            "has a signature that does not match, or an RSA key under 2048 bits: check the \
             authority's file, or issue it anew"
        }
        Flaw::UnsupportedSignatureAlgorithmContext { .. }
        | Flaw::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "is signed in a way that is too weak or unknown: issue it anew, with SHA-256"
        }
        _ => "is damaged, or breaks a limit of its authority: `openssl verify` says how",
    }
    .to_owned()
}
