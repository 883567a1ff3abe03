//! What each database adds to the logic that they share.

use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;

use super::connector::Connector;
use super::handover::Secret;
use super::lazy::LazyConnection;
use super::notice::Notices;
use super::wakeup::Wakeups;
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;

#[async_trait]
pub(super) trait Backend: Connector {
    fn kind(&self) -> &'static str;

    /// The longest message that the server takes, as far as is known.
    fn message_bytes(&self) -> usize {
        usize::MAX
    }

    /// Starts to listen for notices if it has not yet, and says what arrives at present.
    fn listen(&self, _connection: &Arc<LazyConnection>) -> Wakeups {
        Wakeups::None
    }

    /// Whether notices arrive, but count only with [proof](super::handover).
    fn needs_proof(&self) -> bool {
        false
    }

    /// A query that tells the head of each queue that it holds, unless that is one of our own
    /// tickets, and yields a row with [`tag::NOTIFIED`](super::statements::tag::NOTIFIED) for
    /// each. Where there is one, a hand-off needs no round trip for [`notify`](Self::notify).
    fn notify_heads(&self, _vacated: &[(&Name, Option<Secret>)]) -> String {
        String::new()
    }

    /// Passes notices to other clients. Those that it does not reach find out when they poll.
    async fn notify(&self, _connection: &LazyConnection, _notices: &Notices) -> Result<()> {
        Ok(())
    }

    /// Whether there is proof that the client can never act again.
    fn is_dead(&self, _client: u64) -> bool {
        false
    }

    /// Every client of which [`is_dead`](Self::is_dead) is true.
    fn dead_clients(&self) -> Vec<u64> {
        Vec::new()
    }

    /// Removes the traces of a dead client whose tickets have gone.
    fn forget(&self, _client: u64) {}

    fn liveness_file(&self) -> Option<&File> {
        None
    }

    async fn diagnose(&self, connection: &Arc<LazyConnection>) -> Result<(String, Vec<Finding>)>;

    /// Called once this client has no tickets left.
    fn close(&self) {}
}
