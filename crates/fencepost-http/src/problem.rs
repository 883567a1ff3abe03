//! The layer's own answers, as RFC 9457 problem details.

use fencepost::ErrorKind;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use crate::body::Body;

#[derive(Debug)]
pub(crate) enum Problem {
    MissingKey,
    /// With what is wrong with the header.
    InvalidKey(&'static str),
    UnknownCaller,
    BrokenRequest,
    RequestTooLarge {
        limit: usize,
    },
    InProgress,
    KeyReused,
    /// With the status that the handler gave, if that was kept.
    ResponseNotKept(Option<u16>),
    OutcomeUnknown,
    Interrupted,
    Unavailable,
    Internal,
}

/// The store's words go to the log, and never to the client.
impl From<fencepost::Error> for Problem {
    fn from(error: fencepost::Error) -> Self {
        let problem = match error.kind() {
            ErrorKind::Busy => return Self::InProgress,
            ErrorKind::FingerprintMismatch => return Self::KeyReused,
            ErrorKind::ResultNotKept => Self::ResponseNotKept(None),
            ErrorKind::Lost => Self::Interrupted,
            ErrorKind::Incompatible | ErrorKind::Invalid => Self::Internal,
            _ => Self::Unavailable,
        };
        tracing::warn!(%error, "a request with an Idempotency-Key could not be served");
        problem
    }
}

impl Problem {
    pub(crate) fn into_response(self) -> Response<Body> {
        let (status, code) = self.kind();
        let json = serde_json::json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": self.detail(),
        });
        let mut response = Response::new(Body::whole(json.to_string(), HeaderMap::new()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        if matches!(self, Self::InProgress | Self::Interrupted | Self::Unavailable) {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }

    fn kind(&self) -> (StatusCode, &'static str) {
        match self {
            Self::MissingKey => (StatusCode::BAD_REQUEST, "missing_key"),
            Self::InvalidKey(_) => (StatusCode::BAD_REQUEST, "invalid_key"),
            Self::BrokenRequest => (StatusCode::BAD_REQUEST, "broken_request"),
            Self::UnknownCaller => (StatusCode::FORBIDDEN, "unknown_caller"),
            Self::InProgress => (StatusCode::CONFLICT, "in_progress"),
            Self::ResponseNotKept(_) => (StatusCode::GONE, "response_not_kept"),
            Self::RequestTooLarge { .. } => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, "key_reused"),
            Self::OutcomeUnknown => (StatusCode::INTERNAL_SERVER_ERROR, "outcome_unknown"),
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            Self::Interrupted => (StatusCode::SERVICE_UNAVAILABLE, "interrupted"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        }
    }

    fn detail(&self) -> String {
        let fixed = match self {
            Self::InvalidKey(fault) => return format!("The Idempotency-Key header {fault}."),
            Self::RequestTooLarge { limit } => {
                return format!("With an Idempotency-Key, a body may have {limit} bytes at most.");
            }
            Self::ResponseNotKept(Some(status)) => {
                return format!(
                    "This request was handled with status {status}, but the response was not kept."
                );
            }
            Self::ResponseNotKept(None) => {
                "This request was handled, but the response was not kept."
            }
            Self::MissingKey => "This request needs an Idempotency-Key header.",
            Self::UnknownCaller => "An Idempotency-Key is accepted only from a known caller.",
            Self::BrokenRequest => "The body of the request could not be read to its end.",
            Self::InProgress => "A request with this Idempotency-Key is still being handled.",
            Self::KeyReused => "This Idempotency-Key was used with another query or body.",
            Self::OutcomeUnknown => {
                "A request with this Idempotency-Key stopped midway, and may have taken effect."
            }
            Self::Interrupted => {
                "This request stopped midway, and may have taken effect. Send it again unchanged."
            }
            Self::Unavailable => "This request was not handled. Send it again unchanged.",
            Self::Internal => "This Idempotency-Key cannot be checked. The server's log says why.",
        };
        fixed.to_owned()
    }
}
