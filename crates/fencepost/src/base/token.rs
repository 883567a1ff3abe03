//! The fencing token.

mod parse;

use std::fmt;

use serde::Serialize;

/// A fencing token. Each exclusive grant of a name has a greater one than every earlier grant.
///
/// It always fits an `i64`, so a `BIGINT` column can keep it. Tokens of different names, or from
/// different stores, say nothing about each other. With serde it is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct Token(i64);

impl Token {
    /// Takes a number from a store. A negative one is no token.
    pub(crate) fn new(number: i64) -> Option<Self> {
        (number >= 0).then_some(Self(number))
    }

    /// The least token that is above this one and not below `floor`.
    pub(crate) fn next(self, floor: i64) -> Self {
        Self(self.0.saturating_add(1).max(floor))
    }

    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const MAX: Self = Self(i64::MAX);
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0.unsigned_abs()
    }
}

impl From<Token> for i64 {
    fn from(token: Token) -> Self {
        token.0
    }
}
