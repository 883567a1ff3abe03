//! The cases, written against the `Db` and `KIND` of the module that includes them.

pub(super) mod bench;
pub(super) mod cancel;
pub(super) mod crash;
pub(super) mod driver;
pub(super) mod fence;
pub(super) mod lock;
pub(super) mod once;
pub(super) mod pause;
pub(super) mod server;
pub(super) mod stamp;
pub(super) mod stored;
pub(super) mod upkeep;

use super::{Db, KIND};
