//! `fencepost release`

use clap::Args;

use crate::connect;
use crate::exit::{Exit, Failure};
use crate::options::HandleArg;
use crate::store::Store;

const EXAMPLES: &str = "\
Examples:
  fencepost release \"$handle\"";

/// Release a lock from acquire
///
/// The exit status is 76 if the lock has run out, or was released or broken. Whoever holds it by
/// then is left alone.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Release {
    #[command(flatten)]
    handle: HandleArg,
}

impl Release {
    pub(super) async fn execute(self, store: Store) -> Result<Exit, Failure> {
        let handle = self.handle.parse()?;
        let store = &store.for_handle(&handle);
        let outcome = connect::with(store, async |client| client.release(&handle).await);
        outcome.await.map_err(|failure| store.remind_on_loss(failure))?;
        Ok(Exit::SUCCESS)
    }
}
