//! The types and rules that every other layer uses. Nothing here does I/O.

pub(crate) mod clock;
pub(crate) mod diagnosis;
pub(crate) mod error;
pub(crate) mod lazy;
pub(crate) mod lease;
pub(crate) mod name;
pub(crate) mod request;
pub(crate) mod status;
pub(crate) mod sync;
pub(crate) mod telemetry;
pub(crate) mod ticket;
pub(crate) mod timeout;
pub(crate) mod token;
pub(crate) mod wait;
