//! The locks and run-once for threads with no async runtime.
//!
//! Each type mirrors its async namesake, with `wait()` in place of `.await` on a builder. A
//! client has one background thread, which renews its locks while your threads work or sleep.
//!
//! ```
//! use std::time::Duration;
//!
//! # fn main() -> fencepost::Result<()> {
//! let client = fencepost::blocking::Client::connect("memory:")?;
//!
//! let guard = client.mutex("stock/42").lock().timeout(Duration::from_secs(2)).wait()?;
//! guard.check()?;
//! guard.release()?;
//!
//! let balance = client.once("recharge", "payment-7").run(|_| Ok::<_, fencepost::Error>(1500))?;
//! assert_eq!(balance.into_inner(), 1500);
//!
//! client.close()
//! # }
//! ```
//!
//! A thread cannot be stopped from outside, so work goes on after its lock is lost. Call
//! [`check`](crate::Held::check) between its steps, or sleep by
//! [`wait_lost`](crate::Held::wait_lost).
//!
//! Inside an async runtime, these calls do not panic, but they block that thread like any other
//! blocking call. Dropping a value never blocks.

mod acquire;
mod batch;
mod client;
mod election;
mod faces;
mod guard;
mod once;

pub use self::acquire::{Acquire, LockAll, TryAcquire};
pub use self::batch::{Batch, Submit};
pub use self::client::{Break, Client, ClientBuilder};
pub use self::election::{Campaign, Election, Leadership};
pub use self::faces::{Mutex, RwLock, Semaphore};
pub use self::guard::{Guard, MultiGuard};
pub use self::once::{Begun, Claim, Interrupted, Once};
