//! The stored form of a response, which `docs/formats/http.md` describes.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::CONNECTION;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Deserializer, Serialize};

use crate::body::Body;
use crate::problem::Problem;

const FORMAT: u32 = 1;
/// In base64, this leaves about 64 kB of a run-once result for the headers.
pub(crate) const MAX_BODY_BYTES: usize = 700_000;

/// Cookies belong to one session, and the rest to one connection or moment.
const NEVER_REPLAYED: [&str; 11] = [
    "set-cookie",
    "set-cookie2",
    "connection",
    "content-length",
    "date",
    "keep-alive",
    "proxy-authenticate",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Names, and values in base64: a header's value need not be UTF-8.
type Fields = Vec<(String, String)>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    #[serde(deserialize_with = "known_format")]
    format: u32,
    status: u16,
    /// `None` if the body could not be kept.
    content: Option<Content>,
}

#[derive(Serialize, Deserialize)]
struct Content {
    headers: Fields,
    body: String,
    trailers: Fields,
}

fn known_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        known @ ..=FORMAT => Ok(known),
        newer => Err(serde::de::Error::custom(format_args!(
            "it has format version {newer}, and this fencepost-http reads up to {FORMAT}: upgrade it"
        ))),
    }
}

impl Stored {
    /// `is_whole`: the body has been read ahead to its end.
    pub(crate) fn of(response: &Response<Body>, is_whole: bool) -> Self {
        let content = is_whole.then(|| Content {
            headers: encode(response.headers()),
            body: BASE64_STANDARD.encode(response.body().data()),
            trailers: response.body().trailers().map(encode).unwrap_or_default(),
        });
        Self { format: FORMAT, status: response.status().as_u16(), content }
    }

    pub(crate) fn replay(self) -> Result<Response<Body>, Problem> {
        // An upgrade belongs to its connection.
        let content = self.content.filter(|_| !(100..200).contains(&self.status));
        let content = content.ok_or(Problem::ResponseNotKept(Some(self.status)))?;
        let mut response = content.decode(self.status).ok_or_else(|| {
            tracing::warn!("the stored response for an Idempotency-Key is damaged");
            Problem::Internal
        })?;
        let replayed = HeaderValue::from_static("true");
        let marked = response.headers_mut().try_insert("idempotent-replayed", replayed);
        marked.map(|_| response).map_err(|_| Problem::Internal)
    }
}

impl Content {
    fn decode(self, status: u16) -> Option<Response<Body>> {
        let data = BASE64_STANDARD.decode(self.body).ok()?;
        let mut response = Response::new(Body::whole(data, decode(self.trailers)?));
        *response.status_mut() = StatusCode::from_u16(status).ok()?;
        *response.headers_mut() = decode(self.headers)?;
        Some(response)
    }
}

fn encode(headers: &HeaderMap) -> Fields {
    let hop_by_hop: Vec<_> = headers
        .get_all(CONNECTION)
        .iter()
        .flat_map(|value| value.to_str().unwrap_or_default().split(','))
        .map(str::trim)
        .chain(NEVER_REPLAYED)
        .collect();
    headers
        .iter()
        .filter(|(name, _)| !hop_by_hop.iter().any(|hop| hop.eq_ignore_ascii_case(name.as_str())))
        .map(|(name, value)| (name.to_string(), BASE64_STANDARD.encode(value)))
        .collect()
}

fn decode(fields: Fields) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in fields {
        let value = HeaderValue::try_from(BASE64_STANDARD.decode(value).ok()?).ok()?;
        headers.try_append(HeaderName::try_from(name).ok()?, value).ok()?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn headers() -> impl Strategy<Value = HeaderMap> {
        vec(("x-[a-c]", vec(prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8], 0..20)), 0..6).prop_map(
            |fields| {
                let field = |(name, value): (String, Vec<u8>)| {
                    (name.try_into().unwrap(), value.try_into().unwrap())
                };
                fields.into_iter().map(field).collect()
            },
        )
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_response_comes_back_as_it_was_but_for_its_cookies(
            status in 200..1000_u16,
            mut headers in headers(),
            trailers in headers(),
            data in vec(any::<u8>(), 0..200),
        ) {
            let mut response = Response::new(Body::whole(data.clone(), trailers.clone()));
            *response.status_mut() = StatusCode::from_u16(status).unwrap();
            *response.headers_mut() = headers.clone();
            response.headers_mut().insert("set-cookie", HeaderValue::from_static("session=1"));
            let json = serde_json::to_string(&Stored::of(&response, true)).unwrap();

            let replay = serde_json::from_str::<Stored>(&json).unwrap().replay().unwrap();
            headers.insert("idempotent-replayed", HeaderValue::from_static("true"));
            prop_assert_eq!((replay.status().as_u16(), replay.headers()), (status, &headers));
            prop_assert_eq!(replay.body().data(), data);
            prop_assert_eq!(replay.body().trailers().cloned().unwrap_or_default(), trailers);
        }

        #[test]
        fn a_damaged_record_is_refused_or_gives_a_final_response(
            status in prop_oneof![0..1100_u16, any::<u16>()],
            headers in vec(("[a-z]{0,3}|.{0,3}", "([a-zA-Z0-9+/]{4}){0,2}|.{0,4}"), 0..3),
            body in "([a-zA-Z0-9+/]{4}){0,2}|.{0,4}",
        ) {
            let is_base64 = BASE64_STANDARD.decode(&body).is_ok();
            let content = Some(Content { trailers: headers.clone(), headers, body });
            if let Ok(replay) = (Stored { format: FORMAT, status, content }).replay() {
                prop_assert!(is_base64 && (200..1000).contains(&replay.status().as_u16()));
            }
        }
    }
}
