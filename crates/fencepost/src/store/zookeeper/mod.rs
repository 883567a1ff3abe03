//! `zk://`: queues of ephemeral sequential nodes, laid out as Apache Curator's are.
//!
//! ZooKeeper runs no code of ours, so each client works out its own grants from the order of the
//! nodes. All of a client's tickets live and die with its one session. `zookeeper-client` is only
//! the transport: it sends a request when its future is made, not when it is polled, and the
//! server takes a session's requests in order. That is how several share one round trip.

mod breaking;
mod connection;
mod diagnose;
mod dial;
mod directories;
mod failure;
mod heartbeats;
mod inspect;
mod joining;
mod late_nodes;
mod layout;

mod listing;
mod nodelay;
mod own_nodes;
mod probe;
#[cfg(test)]
mod properties;
mod records;

mod server_clock;
mod session;
mod session_manager;
mod settings;
mod sweep;
mod tickets;
mod tunnels;
mod waiting;
mod walk;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::future::{OptionFuture, join_all};

use self::session_manager::SessionManager;
use self::settings::Settings;
use self::sweep::Sweeper;
use super::{
    Capabilities, Context, Extent, MAX_RECORD_BYTES, Queue, Record, RecordOp, RecordReply,
    RecordRequest, Renewal, Request, Standing, Store, StoreUrl,
};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::lease::SessionLease;
use crate::base::name::Name;

struct ZooKeeper {
    sessions: SessionManager,
    sweeper: Sweeper,
}

pub(super) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let sessions = SessionManager::new(Settings::new(url, &context.access)?, context);
    Ok(Arc::new(ZooKeeper { sessions, sweeper: Sweeper::default() }))
}

#[async_trait]
impl Store for ZooKeeper {
    fn kind(&self) -> &'static str {
        "zookeeper"
    }

    /// Renewals share the connection, so this bounds what they can find ahead of them.
    fn capabilities(&self) -> Capabilities {
        Capabilities { batch: 32, renewals: 256, in_flight: 8, record_bytes: MAX_RECORD_BYTES }
    }

    fn session(&self) -> Option<SessionLease> {
        Some(self.sessions.terms())
    }

    async fn ping(&self) -> Result<()> {
        let start = connection::now();
        let session = self.sessions.session().await?;
        // Connecting has proved as much.
        if session.opened >= start {
            return Ok(());
        }
        session.run(session.ping()).await
    }

    async fn time(&self) -> Result<SystemTime> {
        let session = self.sessions.session().await?;
        let millis = session.run(session.clock.exactly(&session)).await?;
        Ok(SystemTime::UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0)))
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        let session = self.sessions.session().await?;
        session.run(tickets::apply(&session, batch)).await
    }

    /// A session has one connection, so a second renewal cannot take another way than the first.
    /// Both fail once the server has been silent for too long, and the next call moves the session.
    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let session = self.sessions.session().await?;
        session.run(tickets::renew(&session, batch)).await
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        let session = self.sessions.session().await?;
        // A server that lags may still have a record that was forgotten. Behind a write it has not.
        let reads = batch.iter().any(|request| matches!(request.op, RecordOp::Read));
        let pulse = OptionFuture::from((reads && !session.stands_alone()).then(|| session.pulse()));
        let replies = join_all(batch.iter().map(|request| records::apply(&session, request)));
        let (pulse, replies) = session.run(async { Ok(tokio::join!(pulse, replies)) }).await?;
        pulse.transpose()?;
        // Only writers sweep, so that a replay stays one round trip.
        if batch.iter().any(|request| matches!(request.op, RecordOp::Swap { .. })) {
            self.sweeper.step(&session).await;
        }
        Ok(replies)
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        let session = self.sessions.session().await?;
        session.run(inspect::inspect(&session, name, extent)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        let session = self.sessions.session().await?;
        session.run(inspect::list(&session, prefix)).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        let session = self.sessions.session().await?;
        session.run(records::find(&session, prefix, marker)).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let session = self.sessions.session().await?;
        session.run(breaking::revoke(&session, name, handle)).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let session = self.sessions.session().await?;
        session.run(breaking::evict(&session, name, handle)).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        let session = self.sessions.session().await?;
        session.run(diagnose::diagnose(&session)).await
    }

    async fn close(&self) {
        self.sessions.close().await;
    }
}
