//! `fencepost extend`

use std::time::Duration;

use clap::Args;

use crate::exit::{Exit, Failure};
use crate::options::HandleArg;
use crate::store::Store;
use crate::{connect, duration};

const EXAMPLES: &str = "\
Examples:
  fencepost extend \"$handle\" --for 30m && ./deploy.sh  # only if it still holds";

/// Make a lock from acquire last longer
///
/// The handle stays the same. The exit status is 76 if the lock has run out, or was released or
/// broken.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Extend {
    #[command(flatten)]
    handle: HandleArg,

    /// How long it is held from now, at least. It is never shortened
    #[arg(long = "for", value_name = "DURATION")]
    #[arg(value_parser = duration::parse_hold, allow_negative_numbers = true)]
    duration: Duration,
}

impl Extend {
    pub(super) async fn execute(self, store: Store) -> Result<Exit, Failure> {
        let handle = self.handle.parse()?;
        let store = &store.for_handle(&handle);
        let outcome =
            connect::with(store, async |client| client.extend(&handle, self.duration).await);
        outcome.await.map_err(|failure| store.remind_on_loss(failure))?;
        Ok(Exit::SUCCESS)
    }
}
