//! Work that runs once for each key, however often it is asked for.
//!
//! Start with [`Client::once`](crate::Client::once). The first caller runs the work under a lock,
//! and its result is kept in the store. Duplicates wait for it, and get the same result.
//!
//! ```
//! use fencepost::{Client, Error, Outcome};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fencepost::Result<()> {
//! let client = Client::connect("memory:").await?;
//! let recharge = client.once("recharge", "payment-7").fingerprint(&("account-1", 500));
//!
//! let first = recharge.clone().run(async |_| Ok::<_, Error>(1500)).await?;
//! assert_eq!(first, Outcome::Ran(1500));
//!
//! let second = recharge.run(async |_| Ok::<_, Error>(2000)).await?;
//! assert_eq!(second, Outcome::Replayed(1500));
//! # Ok(()) }
//! ```
//!
//! The effect and the record are two writes, so a crash can fall between them. Later callers are
//! then refused, unless they [choose to retry](IfInterrupted). If the effect is a write to a SQL
//! database, `transaction::once` has no such gap.

mod admission;
mod body;
mod call;
mod claim;
mod handle;
mod history;
mod interrupted;
mod job;
mod key;
mod record;
mod run;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use self::call::Decision;
pub use self::call::{IfInterrupted, Once};
pub(crate) use self::claim::conclude;
pub use self::claim::{Attempt, Begun, Claim};
pub use self::history::{History, PastRun, RunStatus};
pub use self::interrupted::Interrupted;
pub use self::record::{Record, State};
pub(crate) use self::{
    body::RecordBody,
    key::{Fingerprint, Key, check_keep},
};

/// What became of a run-once call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome<T> {
    /// This call ran the work.
    Ran(T),
    /// An earlier call ran it, and this is the result that was kept.
    Replayed(T),
}

impl<T> Outcome<T> {
    /// The result, whichever call produced it.
    pub fn into_inner(self) -> T {
        match self {
            Self::Ran(value) | Self::Replayed(value) => value,
        }
    }

    /// Whether an earlier call ran the work.
    pub fn is_replayed(&self) -> bool {
        matches!(self, Self::Replayed(_))
    }
}
