//! All that a fence needs, as one string. `docs/formats/transactions.md` gives its format.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::guard::Held;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::token::Token;

const PREFIX: &str = "fence";
const FORMAT: u32 = 1;

/// The widths of a fence row's columns.
const MAX_ISSUER_BYTES: usize = 32;
const MAX_NAME_BYTES: usize = 640;

/// The name, issuer and token of an exclusive grant, as one ASCII string with a checksum.
///
/// Pass it to the database routine `fencepost_fence` from any driver or language, or call
/// [`fence`](Self::fence). **Take stamps only from those you trust.** The checksum finds accidents
/// and is no signature, and a stamp with a huge token blocks its name.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// let client = fencepost::Client::connect("memory:").await?;
/// let guard = client.mutex("stock/42").lock().await?;
/// let text = guard.stamp()?.to_string();
///
/// let stamp: fencepost::Stamp = text.parse()?;
/// stamp.check_name("stock/42")?;
/// assert_eq!(stamp.token(), guard.token());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Stamp {
    text: String,
    issuer: String,
    token: Token,
    /// With its namespace, as the fence row has it.
    full_name: Name,
    /// Where in that the name starts as its holder gave it.
    name_start: usize,
}

impl Held {
    /// This grant as a [`Stamp`], by which another driver or program can fence.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a shared guard, whose token orders nothing, and
    /// [`Lost`](crate::ErrorKind::Lost) if the guard knows itself lost.
    pub fn stamp(&self) -> Result<Stamp> {
        let (full_name, name) = (self.full_name(), self.name());
        if !self.is_exclusive() {
            let message = format!(
                "lock {full_name} is held together with others, and only an exclusive guard can fence"
            );
            return Err(Error::invalid(message).about(name));
        }
        self.check()?;
        let namespace = full_name.as_str().strip_suffix(name).unwrap_or_default();
        Ok(Stamp::new(self.issuer(), self.token(), namespace, name))
    }
}

impl Stamp {
    fn new(issuer: &str, token: Token, namespace: &str, name: &str) -> Self {
        let fields = format!(
            "{PREFIX}{FORMAT}.{issuer}.{token}.{}.{}",
            hex::encode(namespace),
            hex::encode(name)
        );
        Self {
            text: format!("{fields}.{}", hex::encode(&Sha256::digest(&fields)[..8])),
            issuer: issuer.to_owned(),
            token,
            full_name: Name::stored(&[namespace, name].concat()),
            name_start: namespace.len(),
        }
    }

    /// The string. It has only lower-case letters, digits and dots, so it needs no escaping.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The lock's name as its holder gave it, without the namespace.
    pub fn name(&self) -> &str {
        &self.full_name.as_str()[self.name_start..]
    }

    /// The kind of store that granted the lock, as [`Held::issuer`] gives it.
    pub fn issuer(&self) -> &str {
        &self.issuer
    }

    /// The grant's fencing token.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Fails with [`Invalid`](crate::ErrorKind::Invalid) unless the stamp is for the lock `expected`,
    /// which may have the namespace before it.
    pub fn check_name(&self, expected: &str) -> Result<()> {
        if expected == self.name() || expected == self.full_name.as_str() {
            return Ok(());
        }
        let message = format!("the stamp is for lock {}, not for {expected:?}", self.full_name);
        Err(Error::invalid(message).about(expected))
    }

    pub(crate) fn full_name(&self) -> &Name {
        &self.full_name
    }

    /// The stamp that has the fields of `text`, whatever checksum `text` has.
    fn with_fields_of(text: &str) -> Option<Self> {
        let [_, issuer, token, namespace, name, _] = text.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let decode = |field| String::from_utf8(hex::decode(field).ok()?).ok();
        let (namespace, name) = (decode(namespace)?, decode(name)?);
        // The issuer goes into statements as it is.
        let is_sound = issuer.bytes().all(|byte| byte.is_ascii_lowercase())
            && (1..=MAX_ISSUER_BYTES).contains(&issuer.len())
            && !name.is_empty()
            && namespace.len() + name.len() <= MAX_NAME_BYTES;
        is_sound.then_some(Self::new(issuer, token.parse().ok()?, &namespace, &name))
    }
}

/// Fails with [`Invalid`](crate::ErrorKind::Invalid) if the text is cut short or edited, and with
/// [`Incompatible`](crate::ErrorKind::Incompatible) if a newer fencepost wrote it.
impl FromStr for Stamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let head = text.split('.').next().and_then(|head| head.strip_prefix(PREFIX));
        match head.and_then(|format| format.parse().ok()) {
            Some(FORMAT) => Self::with_fields_of(text)
                .filter(|stamp| stamp.text == text)
                .ok_or_else(|| Error::invalid("the stamp has been cut short or edited")),
            Some(found) if found > FORMAT => Err(Error::newer_format("the stamp", found, FORMAT)),
            _ => Err(Error::invalid(format!(
                "this is not a stamp: one starts with \"{PREFIX}{FORMAT}.\""
            ))),
        }
    }
}

impl TryFrom<String> for Stamp {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Stamp> for String {
    fn from(stamp: Stamp) -> Self {
        stamp.text
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Client, ErrorKind};

    const FIRST_FORMAT: &str = "fence1.redis.33.73686f703a.73746f636b2f3432.39243742300f515f";

    #[test]
    fn the_first_format_is_written_and_read() {
        let stamp = Stamp::new("redis", Token::new(33).unwrap(), "shop:", "stock/42");
        assert_eq!(stamp.as_str(), FIRST_FORMAT);
        assert_eq!(format!("{FIRST_FORMAT}\n").parse::<Stamp>().unwrap(), stamp);
        let json = serde_json::to_string(&stamp).unwrap();
        assert_eq!(json, format!("{FIRST_FORMAT:?}"));
        assert_eq!(serde_json::from_str::<Stamp>(&json).unwrap(), stamp);
    }

    #[test]
    fn every_cut_and_every_edit_is_refused() {
        for at in 0..FIRST_FORMAT.len() {
            let (before, after) = (&FIRST_FORMAT[..at], &FIRST_FORMAT[at + 1..]);
            let edits = ["", "0", "a", "F", ".", "'", "é"].map(|it| [before, it, after].concat());
            for text in edits.iter().map(String::as_str).chain([before]) {
                if text != FIRST_FORMAT {
                    assert_eq!(text.parse::<Stamp>().unwrap_err().kind(), ErrorKind::Invalid);
                }
            }
        }
        let quoting = Stamp::new("a' OR 'b", Token::ZERO, "", "stock");
        assert!(quoting.as_str().parse::<Stamp>().is_err());
    }

    #[test]
    fn a_newer_format_and_another_name_are_refused() {
        let newer = "fence2.anything".parse::<Stamp>().unwrap_err();
        assert_eq!(newer.kind(), ErrorKind::Incompatible);
        let stamp: Stamp = FIRST_FORMAT.parse().unwrap();
        let fits = ["stock/42", "shop:stock/42", "42", ""].map(|it| stamp.check_name(it).is_ok());
        assert_eq!(fits, [true, true, false, false]);
    }

    #[tokio::test]
    async fn only_a_live_exclusive_guard_has_a_stamp() {
        let client = Client::builder("memory:").namespace("shop").connect().await.unwrap();
        let reader = client.rwlock("config").read().await.unwrap();
        assert_eq!(reader.stamp().unwrap_err().kind(), ErrorKind::Invalid);
        for name in ["stöck", "/locks/a"] {
            let guard = client.mutex(name).lock().await.unwrap();
            let (held, stamp) = (guard.held(), guard.stamp().unwrap());
            assert_eq!((stamp.name(), stamp.full_name().as_str()), (name, held.fence_name()));
            assert_eq!((stamp.issuer(), stamp.token()), ("memory", held.token()));
            guard.release().await.unwrap();
            assert_eq!(held.stamp().unwrap_err().kind(), ErrorKind::Lost);
        }
    }
}
