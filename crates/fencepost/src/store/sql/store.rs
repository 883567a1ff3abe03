//! The store that all three databases share.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::backend::Backend;
use super::batch::Batch;
use super::connection::Row;
use super::dialect::Lasting;
use super::lazy::Line;
use super::snapshot::Stored;
use super::statements::Statements;
use super::wakeup::Waiters;
use super::{inspect, records, sweep};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::TicketId;
use crate::store::opener::Opener;
use crate::store::{
    Capabilities, Extent, Identity, Queue, Record, RecordReply, RecordRequest, Renewal, Request,
    Standing, Store,
};

/// How often a working client looks for tickets that were left on names that nobody uses.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct SqlStore {
    backend: Arc<dyn Backend>,
    identity: Identity,
    waiters: Arc<Waiters>,
    tickets: Arc<Line>,
    renewals: Arc<Line>,
    opener: Opener,
    /// For records and onlookers, whose replies may be large.
    errands: Arc<Line>,
    sweep_at: Mutex<Instant>,
}

impl SqlStore {
    pub(super) async fn connect(
        backend: Arc<dyn Backend>,
        identity: Identity,
        waiters: Arc<Waiters>,
    ) -> Result<Arc<dyn Store>> {
        let [tickets, renewals, errands] = Line::several(&backend);
        tickets.open().await?;
        let (opener, sweep_at) = (Opener::default(), Mutex::new(Instant::now()));
        let store =
            Self { backend, identity, waiters, tickets, renewals, opener, errands, sweep_at };
        store.sweep_if_due().await;
        Ok(Arc::new(store))
    }

    fn batch<'a>(&'a self, line: &'a Arc<Line>, requests: &'a [Request]) -> Batch<'a> {
        Batch::new(line, &self.identity, &self.waiters, requests)
    }

    async fn run_renewal(&self, script: String) -> Result<Vec<Row>> {
        if self.renewals.is_ready() {
            return self.renewals.run(script).await;
        }
        let line = self.renewals.clone();
        let (own, spare) = (self.renewals.run(script.clone()), self.tickets.run(script));
        self.opener.renew(async move { line.open().await }, own, spare).await
    }

    /// A failure is no reason to fail the caller, who may have only the right to read.
    async fn sweep_if_due(&self) {
        let now = Instant::now();
        if now < *lock(&self.sweep_at) {
            return;
        }
        *lock(&self.sweep_at) = now + SWEEP_INTERVAL;
        self.waiters.prune();
        match sweep::anywhere(&self.tickets).await {
            Ok(true) => *lock(&self.sweep_at) = now,
            Ok(false) => {}
            Err(error) => tracing::debug!(%error, "expired tickets were left for later"),
        }
    }
}

fn id_of(handle: &[u8]) -> Option<TicketId> {
    str::from_utf8(handle).ok().and_then(TicketId::parse)
}

#[async_trait]
impl Store for SqlStore {
    fn kind(&self) -> &'static str {
        self.backend.kind()
    }

    fn capabilities(&self) -> Capabilities {
        // From 1000 values on, MariaDB turns a list into a subquery.
        Capabilities {
            batch: 256,
            renewals: 999,
            in_flight: 1,
            record_bytes: crate::store::MAX_RECORD_BYTES,
        }
    }

    fn liveness_file(&self) -> Option<&File> {
        self.backend.liveness_file()
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        self.sweep_if_due().await;
        self.batch(&self.tickets, batch).apply().await
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let sql = Statements::new(self.backend.as_ref());
        let ids: Vec<TicketId> = batch.iter().map(|renewal| renewal.ticket.id).collect();
        let script = self.backend.write(Lasting::WhileClientsRun, &sql.renew(batch))
            + &self.backend.read(&sql.live(&ids));
        let mut tokens = HashMap::with_capacity(batch.len());
        for row in self.run_renewal(script).await? {
            let stored = Stored::read(&row, 2)?;
            tokens.insert(stored.id, stored.token);
        }
        let is_there = |renewal: &Renewal| {
            let stored = tokens.get(&renewal.ticket.id);
            stored.is_some_and(|stored| renewal.token.is_none_or(|token| token == *stored))
        };
        Ok(batch.iter().map(is_there).map(Ok).collect())
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        Ok(records::apply(&self.errands, batch).await?.into_iter().map(Ok).collect())
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        inspect::inspect(&self.errands, name, extent).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        inspect::list(&self.errands, prefix).await
    }

    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>> {
        records::find(&self.errands, prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let Some(id) = id_of(handle) else { return Ok(false) };
        let sql = Statements::new(self.backend.as_ref());
        let statements = sql.revoke(id) + &sql.live(&[id.revoked()]);
        let moved = self.errands.run(self.backend.write(Lasting::Always, &statements)).await?;
        // Its next renewal tells the holder if this fails.
        let _ = self.batch(&self.errands, &[]).after_evicting(name, id).apply().await;
        Ok(!moved.is_empty())
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let Some(id) = id_of(handle) else { return Ok(false) };
        // It may have been revoked since it was seen.
        let (read, remove) = Statements::new(self.backend.as_ref()).remove(&[id, id.revoked()]);
        let script = read + &self.backend.write(Lasting::Always, &remove);
        let removed = self.errands.run(script).await?;
        let removed = removed.first().map(|row| Stored::read(row, 2)).transpose()?;
        // Their polls tell the waiters if this fails, whereas a second attempt would find nobody.
        let _ = self.batch(&self.errands, &[]).after_evicting(name, id).apply().await;
        Ok(removed.is_some_and(|ticket| !ticket.has_expired()))
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.backend.diagnose(&self.errands).await
    }

    async fn close(&self) {
        self.opener.stop().await;
        self.backend.close().await;
        for line in [&self.renewals, &self.errands, &self.tickets] {
            line.close().await;
        }
    }
}
