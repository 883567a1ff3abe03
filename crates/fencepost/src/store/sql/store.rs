//! The store that all three databases share.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;

use super::backend::Backend;
use super::batch::{Batch, ClientState};
use super::dialect::{Durability, span};
use super::lazy::LazyConnection;
use super::pool::Pool;
use super::snapshot::TicketRow;
use super::statements::{SWEEP_STEP, Statements};
use super::wakeup::{Inbox, Pacer};
use super::{inspect, records, sweep};
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::TicketId;
use crate::store::{
    Capabilities, Extent, Identity, Queue, Record, RecordReply, RecordRequest, Renewal, Request,
    Standing, Store,
};

/// How often a working client looks for tickets that were left on names that nobody uses.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct SqlStore {
    client: ClientState,
    pool: Arc<Pool>,
    tickets: Arc<LazyConnection>,
    renewals: LazyConnection,
    /// For records, inspection and all else, whose replies may be large.
    others: Arc<LazyConnection>,
    sweep_at: Mutex<Instant>,
}

impl SqlStore {
    pub(super) fn open(
        backend: Arc<dyn Backend>,
        identity: Identity,
        inbox: Arc<Inbox>,
    ) -> Arc<dyn Store> {
        let pool = Pool::new(backend.clone());
        Arc::new(Self {
            client: ClientState { backend, identity, inbox, pacer: Pacer::default() },
            tickets: LazyConnection::new(&pool),
            renewals: LazyConnection::for_renewals(&pool),
            others: LazyConnection::new(&pool),
            pool,
            sweep_at: Mutex::new(Instant::now()),
        })
    }

    fn backend(&self) -> &dyn Backend {
        self.client.backend.as_ref()
    }

    /// A failure is no reason to fail the batch that found the tickets.
    async fn sweep(&self, expired: &[TicketId]) {
        *lock(&self.sweep_at) = Instant::now() + SWEEP_INTERVAL;
        self.client.inbox.handovers.prune();
        self.client.pacer.prune(SWEEP_INTERVAL);
        let swept = async {
            sweep::dead_clients(self.backend(), &self.tickets).await?;
            sweep::expired(&self.tickets, expired).await
        };
        match swept.await {
            Ok(()) if expired.len() == SWEEP_STEP => *lock(&self.sweep_at) = Instant::now(),
            Ok(()) => {}
            Err(error) => tracing::debug!(%error, "expired tickets were left for later"),
        }
    }

    /// If this fails, the holder finds out when it renews and the waiters when they poll, whereas
    /// a second attempt at the eviction would find nobody.
    async fn announce_eviction(&self, name: &Name, id: TicketId) {
        let _ = Batch::new(&self.client, &self.others, &[]).after_evicting(name, id).apply().await;
    }
}

fn id_of(handle: &[u8]) -> Option<TicketId> {
    str::from_utf8(handle).ok().and_then(TicketId::parse)
}

#[async_trait]
impl Store for SqlStore {
    fn kind(&self) -> &'static str {
        self.backend().kind()
    }

    fn capabilities(&self) -> Capabilities {
        let record_bytes = records::largest_body(self.backend().message_bytes());
        // From 1000 values on, MariaDB turns a list into a subquery.
        Capabilities { batch: 256, renewals: 999, in_flight: 1, record_bytes }
    }

    fn liveness_file(&self) -> Option<&File> {
        self.backend().liveness_file()
    }

    async fn ping(&self) -> Result<()> {
        self.others.ping().await
    }

    async fn time(&self) -> Result<SystemTime> {
        let rows = self.others.query(format!("SELECT {}", self.backend().sql().now_micros()));
        let now = rows.await?.pop().ok_or_else(|| Error::unreachable("the reply has no time"))?;
        Ok(SystemTime::UNIX_EPOCH + span(now.int(0)?))
    }

    async fn apply(&self, requests: &[Request]) -> Result<Vec<Result<Standing>>> {
        let mut batch = Batch::new(&self.client, &self.tickets, requests);
        batch.expired = (Instant::now() >= *lock(&self.sweep_at)).then(Vec::new);
        let answers = batch.apply().await?;
        if let Some(expired) = &batch.expired {
            self.sweep(expired).await;
        }
        Ok(answers)
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let (backend, ClientState { identity, inbox, .. }) = (self.backend(), &self.client);
        let describe = |renewal: &Renewal| {
            let description = identity.describe_after(&renewal.ticket, renewal.waited?);
            Some(match inbox.handovers.secret(renewal.ticket.id.serial) {
                Some(secret) => secret.commit_in(&description),
                None => description,
            })
        };
        let ids: Vec<TicketId> = batch.iter().map(|renewal| renewal.ticket.id).collect();
        let script = || {
            let sql = Statements::new(backend);
            let renew = backend.brief_lock_wait() + &sql.renew(batch, describe);
            backend.write(Durability::WhileClientsRun, &renew) + &backend.read(&sql.live(&ids))
        };
        let rows = self.renewals.run(script).await?;
        // A row that has been made unreadable is no longer our ticket.
        let live = rows.iter().filter_map(|row| TicketRow::read(row, 2).ok());
        let tokens: HashMap<_, _> = live.map(|row| (row.id, row.token)).collect();
        let is_there = |renewal: &Renewal| {
            let stored = tokens.get(&renewal.ticket.id);
            stored.is_some_and(|stored| renewal.token.is_none_or(|token| token == *stored))
        };
        Ok(batch.iter().map(is_there).map(Ok).collect())
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        Ok(records::apply(&self.others, batch, self.backend().message_bytes()).await)
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        inspect::queue(self.backend(), &self.others, name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        inspect::list(self.backend(), &self.others, prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        records::find(&self.others, prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let Some(id) = id_of(handle) else { return Ok(false) };
        let sql = Statements::new(self.backend());
        let statements = sql.revoke(id) + &sql.live(&[id.revoked()]);
        let moved = self.others.write(Durability::Always, &statements).await?;
        self.announce_eviction(name, id).await;
        Ok(!moved.is_empty())
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let Some(id) = id_of(handle) else { return Ok(false) };
        // It may have been revoked since it was seen.
        let (read, remove) = Statements::new(self.backend()).remove(&[id, id.revoked()]);
        let removed = self.others.write(Durability::Always, &(read + &remove)).await?;
        let removed = removed.first().map(|row| TicketRow::read(row, 2)).transpose()?;
        self.announce_eviction(name, id).await;
        Ok(removed.is_some_and(|ticket| !ticket.has_expired()))
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.backend().diagnose(&self.others).await
    }

    async fn close(&self) {
        self.backend().close();
        self.pool.close().await;
    }
}
