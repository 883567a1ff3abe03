//! `memory:`, a store inside the process, on the runtime's clock.

mod control;
mod queues;
mod records;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use async_trait::async_trait;
use tokio::runtime::Handle;

pub use self::control::MemoryStore;
use self::queues::Queues;
use self::records::Records;
use super::{
    Capabilities, Context, Extent, Queue, Record, RecordReply, RecordRequest, Renewal, Request,
    Standing, Store, StoreUrl,
};
use crate::base::clock::{Clock, Moment};
use crate::base::diagnosis::{Finding, Severity};
use crate::base::error::{Error, Result};
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::TicketId;

/// More than one, so that removal outpaces writing.
const SWEPT_PER_REQUEST: usize = 8;

/// What all clients of one store share.
#[derive(Default)]
struct Server {
    /// The clock of the runtime on which the first client connected.
    clock: OnceLock<Clock>,
    data: Mutex<Data>,
}

#[derive(Default)]
struct Data {
    queues: Queues,
    records: Records,
    down: bool,
}

struct Connection {
    server: Arc<Server>,
    clock: Clock,
    context: Context,
}

pub(super) fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    url.refuse_other_options(&[])?;
    if !url.hosts.is_empty() {
        return Err(Error::invalid("memory: takes no host; write memory: or memory:NAME"));
    }
    let server = if url.path.is_empty() { Arc::default() } else { control::named(&url.path) };
    let clock = server.clock.get_or_init(|| Clock::of_runtime(Handle::current())).clone();
    let connection = Connection { server, clock, context };
    drop(connection.reach()?);
    Ok(Arc::new(connection))
}

impl Connection {
    fn reach(&self) -> Result<(MutexGuard<'_, Data>, Moment)> {
        let data = lock(&self.server.data);
        if data.down {
            return Err(Error::unreachable("the memory store was told to be unreachable"));
        }
        Ok((data, self.clock.now()))
    }
}

#[async_trait]
impl Store for Connection {
    fn kind(&self) -> &'static str {
        "memory"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            batch: 256,
            renewals: 1024,
            in_flight: 1,
            record_bytes: crate::store::MAX_RECORD_BYTES,
        }
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        let (mut data, now) = self.reach()?;
        Ok(batch.iter().map(|request| data.queues.apply(request, &self.context, now)).collect())
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        let (mut data, now) = self.reach()?;
        Ok(batch.iter().map(|renewal| Ok(data.queues.renew(renewal, now))).collect())
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        let (mut data, now) = self.reach()?;
        Ok(batch.iter().map(|request| Ok(data.records.apply(request, now))).collect())
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        let (mut data, now) = self.reach()?;
        Ok(data.queues.inspect(name, extent, now))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        let (mut data, now) = self.reach()?;
        Ok(data.queues.list(prefix, now))
    }

    async fn find_records(&self, prefix: &str, _marker: &str) -> Result<Vec<(Name, Record)>> {
        let (data, now) = self.reach()?;
        Ok(data.records.under(prefix, now))
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let (mut data, now) = self.reach()?;
        let id = str::from_utf8(handle).ok().and_then(TicketId::parse);
        Ok(id.is_some_and(|id| data.queues.revoke(name, id, now)))
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let (mut data, now) = self.reach()?;
        let id = str::from_utf8(handle).ok().and_then(TicketId::parse);
        Ok(data.queues.evict(name, |held| Some(held) == id, now) > 0)
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        drop(self.reach()?);
        let finding = Finding::new(
            "one-process",
            Severity::Warning,
            "memory: lives inside one process, so it excludes no other process",
            "use local: on one host, or a server's URL across hosts",
        );
        Ok(("memory".to_owned(), vec![finding]))
    }
}
