//! Lock names, and how a namespace becomes part of them.

use std::fmt;
use std::sync::Arc;

use crate::base::error::{Error, Result};

const MAX_NAME_BYTES: usize = 512;
const MAX_NAMESPACE_BYTES: usize = 64;

/// Names that start with this are fencepost's own, on every store.
const RESERVED: &str = "fencepost:";
/// How the lock and the record of a run-once key are named.
const RUN_ONCE: &str = "fencepost:once:";

/// A checked name as stores see it, namespace included: at most 577 bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(Arc<str>);

impl Name {
    /// Takes a name that a store has listed.
    pub(crate) fn stored(text: &str) -> Self {
        Self(text.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is a run-once key's, in any namespace.
    #[cfg(feature = "redis")]
    pub(crate) fn is_run_once(&self) -> bool {
        self.0.rsplit_once(RUN_ONCE).is_some_and(|(_, digest)| digest.len() == 64)
    }
}

/// Quoted and escaped, since names end up in logs and on terminals.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A prefix for every name of a client: `shop:` as Redis users write it, or `/shop` before a
/// path as Curator does.
#[derive(Clone, Debug, Default)]
pub(crate) struct Namespace(Option<Box<str>>);

impl Namespace {
    pub(crate) fn new(text: &str) -> Result<Self> {
        let allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if text.is_empty() || text.len() > MAX_NAMESPACE_BYTES {
            return Err(Error::invalid(format!(
                "a namespace has 1 to {MAX_NAMESPACE_BYTES} bytes, and this one has {}",
                text.len()
            )));
        }
        if let Some(bad) = text.chars().find(|c| !allowed(*c)) {
            return Err(Error::invalid(format!(
                "namespace {text:?} contains {bad:?}: use letters, digits, '-', '_' and '.'"
            )));
        }
        if [".", "..", "fencepost"].contains(&text) {
            return Err(Error::invalid(format!("namespace {text:?} is reserved")));
        }
        Ok(Self(Some(text.into())))
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// Checks a name that the caller wants to lock.
    pub(crate) fn name(&self, text: &str) -> Result<Name> {
        if text.is_empty() {
            return Err(Error::invalid("the lock name is empty"));
        }
        if text.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "the lock name is too long: {} bytes, and the limit is {MAX_NAME_BYTES}",
                text.len()
            )));
        }
        if text.starts_with(RESERVED) {
            return Err(Error::invalid(format!(
                "lock name {text:?} starts with {RESERVED:?}, which is reserved"
            )));
        }
        Ok(self.qualify(text))
    }

    /// Checks a name that the caller wants to look at or break, which may be a run-once lock's.
    pub(crate) fn listed_name(&self, text: &str) -> Result<Name> {
        match text.strip_prefix(RUN_ONCE).map(hex::decode) {
            Some(Ok(digest)) if digest.len() == 32 => Ok(self.run_once_name(&digest)),
            _ => self.name(text),
        }
    }

    /// The name of a run-once key's lock and record, from the SHA-256 of its scope and key.
    pub(crate) fn run_once_name(&self, digest: &[u8]) -> Name {
        self.qualify(&format!("{RUN_ONCE}{}", hex::encode(digest)))
    }

    /// The digest in a name from [`run_once_name`](Self::run_once_name).
    pub(crate) fn run_once_digest(&self, name: &Name) -> Option<[u8; 32]> {
        hex::FromHex::from_hex(self.strip(name).strip_prefix(RUN_ONCE)?).ok()
    }

    /// The stored prefixes that together cover the caller's names that start with `prefix`.
    pub(crate) fn prefixes(&self, prefix: &str) -> Vec<Name> {
        let mut prefixes = vec![self.qualify(prefix)];
        if prefix.is_empty() && self.0.is_some() {
            prefixes.push(self.qualify("/"));
        }
        prefixes
    }

    /// The name as the caller knows it.
    pub(crate) fn strip<'a>(&self, name: &'a Name) -> &'a str {
        let full = name.as_str();
        // Either form adds the namespace and one separator.
        self.0.as_ref().and_then(|namespace| full.get(namespace.len() + 1..)).unwrap_or(full)
    }

    fn qualify(&self, text: &str) -> Name {
        Name(match &self.0 {
            None => text.into(),
            Some(namespace) if text.starts_with('/') => format!("/{namespace}{text}").into(),
            Some(namespace) => format!("{namespace}:{text}").into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_prefixes_keys_and_paths_reversibly() {
        let shop = Namespace::new("shop").unwrap();
        for (given, stored) in [("stock/42", "shop:stock/42"), ("/locks/a", "/shop/locks/a")] {
            let name = shop.name(given).unwrap();
            assert_eq!(name.as_str(), stored);
            assert_eq!(shop.strip(&name), given);
        }
    }

    #[test]
    fn separators_cannot_make_two_namespaces_meet() {
        for bad in ["a:b", "a/b", "{a}", "", "..", "fencepost", &"x".repeat(65)] {
            assert!(Namespace::new(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn run_once_locks_can_be_looked_at_but_not_taken() {
        let plain = Namespace::default();
        let name = plain.run_once_name(&[7; 32]);
        assert!(plain.name(name.as_str()).is_err());
        assert_eq!(plain.listed_name(name.as_str()).unwrap(), name);
        assert!(plain.listed_name("fencepost:other").is_err());
    }
}
