//! The sessions that do the I/O.

pub(super) mod other;
#[cfg(feature = "_sql")]
mod sqlx_09;
