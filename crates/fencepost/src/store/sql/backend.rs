//! What each database adds to the logic that they share.

use std::fs::File;
use std::sync::Arc;

use async_trait::async_trait;

use super::connection::Link;
use super::dialect::Dialect;
use super::handover::Secret;
use super::lazy::Line;
use super::notice::Notices;
use super::wakeup::Wakeups;
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;

/// Whether locks would exclude on the server at the end of one connection.
#[derive(Clone, Default)]
pub(super) struct Fitness {
    /// Why they would not. The connection then only reads.
    pub obstacle: Option<Error>,
    /// What `doctor` says of it.
    #[cfg_attr(not(feature = "_sql_server"), allow(dead_code))]
    pub findings: Vec<Finding>,
    /// Statements that yield no rows, and fail if an obstacle has come up since.
    pub recheck: String,
    /// Tells the server from others that have had, or will have, the same address. Empty for a
    /// server that takes no writes.
    pub server: String,
}

#[async_trait]
pub(super) trait Backend: Dialect + 'static {
    fn kind(&self) -> &'static str;

    async fn open(&self) -> sqlx::Result<Box<dyn Link>>;

    /// Called for each new connection, before any table is used.
    async fn examine(&self, _link: &mut dyn Link) -> Result<Fitness> {
        Ok(Fitness::default())
    }

    /// Creates whichever tables are missing, safely while other clients do the same.
    async fn create_tables(&self, link: &mut dyn Link) -> sqlx::Result<()>;

    /// Starts to listen for notices if it has not yet, and says what arrives at present.
    fn listen(&self, _line: &Arc<Line>) -> Wakeups {
        Wakeups::None
    }

    /// Whether notices arrive, but count only with [proof](super::handover).
    fn needs_proof(&self) -> bool {
        false
    }

    /// A query that tells the head of each queue that it holds, unless that is one of our own
    /// tickets, and yields a row with [`tag::TOLD`](super::statements::tag::TOLD) for each. Where
    /// there is one, a hand-off needs no round trip for [`tell`](Self::tell).
    fn tell_heads(&self, _vacated: &[(&Name, Option<Secret>)]) -> String {
        String::new()
    }

    /// Passes notices to other clients, as far as it can.
    async fn tell(&self, _line: &Line, _notices: &Notices) {}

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

    async fn diagnose(&self, line: &Arc<Line>) -> Result<(String, Vec<Finding>)>;

    /// Called once this client has no tickets left.
    async fn close(&self) {}
}
