//! Reading a token back.

use std::fmt;

use serde::{Deserialize, Deserializer, de};

use super::Token;
use crate::base::error::{Error, Result};

/// Reads a token back from its [`Display`](fmt::Display) form, as in `FENCEPOST_TOKEN`.
impl std::str::FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse().ok().and_then(Self::new).ok_or_else(|| no_token(text))
    }
}

impl<'de> Deserialize<'de> for Token {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = i64::deserialize(deserializer)?;
        Self::new(number).ok_or_else(|| de::Error::custom(no_token(number)))
    }
}

fn no_token(given: impl fmt::Debug) -> Error {
    Error::invalid(format!("{given:?} is not a token: expected 0 to {}", i64::MAX))
}
