//! What tells one piece of work from another, and the limits on it.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::base::error::{Error, Result};

const MAX_SCOPE_BYTES: usize = 1024;
const MAX_KEY_BYTES: usize = 4096;
/// How much of a scope or key appears in messages and labels.
const SHOWN_BYTES: usize = 256;

/// Payment providers resend a callback for three days and more.
pub(super) const DEFAULT_KEEP: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const SHORTEST_KEEP: Duration = Duration::from_millis(1);
pub(super) const LONGEST_KEEP: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);

pub(crate) fn check_keep(keep: Duration) -> Result<()> {
    if (SHORTEST_KEEP..=LONGEST_KEEP).contains(&keep) {
        return Ok(());
    }
    Err(Error::invalid(format!("a result can be kept from 1 ms to 10 years, not for {keep:?}")))
}

/// A checked scope and key.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    digest: [u8; 32],
    pub(super) scope: Arc<str>,
    pub(super) key: Arc<str>,
}

impl Key {
    pub(crate) fn new(scope: &str, key: &str) -> Result<Self> {
        check_length("scope", scope, MAX_SCOPE_BYTES)?;
        check_length("key", key, MAX_KEY_BYTES)?;
        // The length keeps ("ab", "c") apart from ("a", "bc").
        let length = (scope.len() as u64).to_be_bytes();
        let digest = Sha256::new().chain_update(length).chain_update(scope).chain_update(key);
        Ok(Self { digest: digest.finalize().into(), scope: scope.into(), key: key.into() })
    }

    /// For a mark that does not say whose it is. Messages show the digest in place of the key.
    pub(super) fn unknown(digest: [u8; 32]) -> Self {
        Self { digest, scope: "an unknown scope".into(), key: hex::encode(digest).into() }
    }

    pub(crate) fn digest(&self) -> &[u8; 32] {
        &self.digest
    }

    /// For the lock's status, where its name is only a digest.
    pub(super) fn label(&self) -> String {
        format!("{}: {}", shorten(&self.scope), shorten(&self.key))
    }
}

/// Quoted and escaped, since keys come from outside.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key {:?} of {:?}", shorten(&self.key), shorten(&self.scope))
    }
}

fn check_length(what: &str, text: &str, limit: usize) -> Result<()> {
    match text.len() {
        0 => Err(Error::invalid(format!("the run-once {what} is empty"))),
        bytes if bytes > limit => Err(Error::invalid(format!(
            "the run-once {what} is too long: {bytes} bytes, and the limit is {limit}"
        ))),
        _ => Ok(()),
    }
}

fn shorten(text: &str) -> Cow<'_, str> {
    match text.split_at(text.floor_char_boundary(SHOWN_BYTES)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}...").into(),
    }
}

/// The SHA-256 of a request's JSON, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Fingerprint(String);

impl Fingerprint {
    pub(crate) fn of(request: &(impl Serialize + ?Sized)) -> Result<Self> {
        let mut json = serde_json::to_value(request).map_err(|error| {
            Error::invalid(format!("the fingerprint cannot be written as JSON: {error}"))
        })?;
        // A HashMap has another order in every process.
        json.sort_all_objects();
        Ok(Self(hex::encode(Sha256::digest(json.to_string()))))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_border_between_scope_and_key_counts() {
        assert_ne!(Key::new("ab", "c").unwrap().digest(), Key::new("a", "bc").unwrap().digest());
    }

    #[test]
    fn a_long_key_is_shown_short_and_escaped() {
        let key = Key::new(&"é".repeat(512), &format!("\x1b{}", "é".repeat(2000))).unwrap();
        assert!(key.label().len() <= 1024);
        assert!(!key.to_string().contains('\x1b'));
    }

    #[test]
    fn the_order_of_a_map_is_not_part_of_its_fingerprint() {
        let map = || (0..64).map(|n| (n.to_string(), n)).collect::<HashMap<_, _>>();
        assert_eq!(Fingerprint::of(&[map()]).unwrap(), Fingerprint::of(&[map()]).unwrap());
    }
}
