//! What identifies a request: its key, the scope of that key, and its fingerprint.

use std::fmt;

use http::request::Parts;
use http::{HeaderMap, Method};
use sha2::{Digest, Sha256};

use crate::problem::Problem;

const MAX_KEY_CHARACTERS: usize = 255;

/// The request's key, without its quotes. A handler finds it in the request's extensions, and
/// should pass it on to the services that it calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct IdempotencyKey(String);

impl IdempotencyKey {
    /// The key: 1 to 255 characters of printable ASCII.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The IETF draft quotes the key as a structured field, and Stripe's clients send it bare.
    pub(crate) fn read(headers: &HeaderMap) -> Result<Option<Self>, Problem> {
        let mut values = headers.get_all("idempotency-key").into_iter();
        let Some(value) = values.next() else { return Ok(None) };
        if values.next().is_some() {
            return Err(Problem::InvalidKey("is given more than once"));
        }
        let text = value.to_str().ok().map(str::trim).filter(|text| !text.contains('\t'));
        let text = text.ok_or(Problem::InvalidKey("has characters other than printable ASCII"))?;
        let key = if text.starts_with('"') {
            unquote(text).ok_or(Problem::InvalidKey("is not one well-formed quoted string"))?
        } else if text.contains(',') {
            // A proxy may join a repeated header into one, which would pass for a new key.
            return Err(Problem::InvalidKey("has a comma outside quotes, as a repeated one does"));
        } else {
            text.to_owned()
        };
        match key.len() {
            0 => Err(Problem::InvalidKey("is empty")),
            1..=MAX_KEY_CHARACTERS => Ok(Some(Self(key))),
            _ => Err(Problem::InvalidKey("is longer than 255 characters")),
        }
    }
}

impl AsRef<str> for IdempotencyKey {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

fn unquote(text: &str) -> Option<String> {
    let item: sfv::Item = sfv::Parser::new(text).parse().ok()?;
    Some(item.bare_item.as_string()?.as_str().to_owned())
}

/// The run-once scope in which the layer keeps this caller's keys for this operation. With it,
/// [`Client::once`](fencepost::Client::once) can look at a key's record or forget it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// # let client = fencepost::Client::connect("memory:").await?;
/// let scope = fencepost_http::scope("user-7", &http::Method::POST, "/charges");
/// client.once(scope, "8e03978e").forget().await?;
/// # Ok(()) }
/// ```
pub fn scope(caller: impl AsRef<[u8]>, method: &Method, path: &str) -> String {
    // Hashed, since the caller may be known by a secret, and scopes appear in a lock's status.
    format!("http:{}", digest([caller.as_ref(), method.as_str().as_bytes(), path.as_bytes()]))
}

pub(crate) fn fingerprint(request: &Parts, body: &[u8]) -> String {
    digest([request.uri.query().unwrap_or_default().as_bytes(), body])
}

/// The path as the client sent it.
pub(crate) fn full_path(request: &Parts) -> &str {
    // A nested router strips its prefix, which would make `/a/pay` and `/b/pay` one operation.
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri.path();
    }
    request.uri.path()
}

fn digest<const N: usize>(fields: [&[u8]; N]) -> String {
    let mut hash = Sha256::new();
    for field in fields {
        hash.update((field.len() as u64).to_be_bytes());
        hash.update(field);
    }
    hex::encode(hash.finalize())
}

#[cfg(test)]
mod tests {
    use http::HeaderValue;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn read(value: impl AsRef<[u8]>) -> Option<String> {
        let mut headers = HeaderMap::new();
        headers.insert("idempotency-key", HeaderValue::from_bytes(value.as_ref()).unwrap());
        Some(IdempotencyKey::read(&headers).ok()?.unwrap().0)
    }

    fn quoted(key: &str) -> String {
        format!("\"{}\"", key.replace('\\', r"\\").replace('"', "\\\""))
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn any_header_is_refused_or_gives_a_printable_key(
            value in prop_oneof![
                vec(prop_oneof![Just(b'\t'), 0x20..0x7f_u8, 0x80..=0xff_u8], 0..8),
                r#"[a"\\;=:%@, \t]{0,12}|[a-z]{250,260}"#.prop_map(String::into_bytes),
            ],
        ) {
            if let Some(key) = read(value) {
                prop_assert!((1..=255).contains(&key.len()));
                prop_assert!(key.bytes().all(|byte| (0x20..0x7f).contains(&byte)));
            }
        }

        #[test]
        fn any_key_can_be_quoted(key in "[ -~]{1,255}") {
            prop_assert_eq!(read(quoted(&key)), Some(key));
        }

        #[test]
        fn a_folded_header_is_never_a_key(key in "[!#-+.-~]{1,100}", comma in ", ?") {
            prop_assert_eq!(read(&key), Some(key.clone()));
            for form in [quoted(&key), key] {
                prop_assert_eq!(read(format!("{form}{comma}{form}")), None);
            }
        }
    }
}
