//! `zk://`: queues of ephemeral sequential nodes, laid out as Apache Curator's are.
//!
//! ZooKeeper runs no code of ours, so each client works out its own grants from the order of the
//! nodes. All of a client's tickets live and die with its one session. `zookeeper-client` is only
//! the transport: it sends a request when its future is made, not when it is polled, and the
//! server takes a session's requests in order. That is how several share one round trip.

mod breaking;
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
mod reconnect;
mod records;

mod server_clock;
mod session;
mod session_manager;
mod settings;
mod sweep;
mod tickets;
mod tls;
mod tunnels;
mod waiting;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{OptionFuture, join_all};

use self::session_manager::Link;
use self::settings::Settings;
use self::sweep::Sweeper;
use super::{
    Capabilities, Context, Extent, Queue, Record, RecordOp, RecordReply, RecordRequest, Renewal,
    Request, Standing, Store, StoreUrl,
};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::lease;
use crate::base::name::Name;

struct ZooKeeper {
    link: Link,
    sweeper: Sweeper,
}

pub(super) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let link = Link::open(Settings::new(url)?, context).await?;
    Ok(Arc::new(ZooKeeper { link, sweeper: Sweeper::default() }))
}

#[async_trait]
impl Store for ZooKeeper {
    fn kind(&self) -> &'static str {
        "zookeeper"
    }

    /// Renewals share the connection, so this bounds what they can find ahead of them.
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            batch: 32,
            renewals: 256,
            in_flight: 8,
            record_bytes: crate::store::MAX_RECORD_BYTES,
        }
    }

    fn session(&self) -> Option<lease::SessionLease> {
        Some(self.link.terms())
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        Ok(tickets::apply(&self.link.session().await?, batch).await)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        tickets::renew(&*self.link.session().await?, batch).await
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        let session = self.link.session().await?;
        // A server that lags may still have a record that was forgotten. Behind a write it has not.
        let reads = batch.iter().any(|request| matches!(request.op, RecordOp::Read));
        let pulse = OptionFuture::from((reads && !session.stands_alone()).then(|| session.pulse()));
        let replies = join_all(batch.iter().map(|request| records::apply(&session, request)));
        let (pulse, replies) = tokio::join!(pulse, replies);
        pulse.transpose()?;
        // Only writers sweep, so that a replay stays one round trip.
        if batch.iter().any(|request| matches!(request.op, RecordOp::Swap { .. })) {
            self.sweeper.step(&session).await;
        }
        Ok(replies)
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        inspect::inspect(&*self.link.session().await?, name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        inspect::list(&*self.link.session().await?, prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        records::find(&*self.link.session().await?, prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        breaking::revoke(&*self.link.session().await?, name, handle).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        breaking::evict(&*self.link.session().await?, name, handle).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        diagnose::diagnose(&*self.link.session().await?).await
    }

    async fn close(&self) {
        self.link.close().await;
    }
}
