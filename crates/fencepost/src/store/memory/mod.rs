//! `memory:`, a store inside the process, on the runtime's clock.

mod control;
mod peer;
mod queues;
mod records;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::runtime::Handle;

pub use self::control::MemoryStore;
use self::peer::Peer;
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
    /// The clock of the runtime on which the first client connected, and the time at its zero.
    clock: OnceLock<(Clock, SystemTime)>,
    data: Mutex<Data>,
}

#[derive(Default)]
struct Data {
    queues: Queues,
    records: Records,
    down: bool,
    paused: Vec<Arc<Peer>>,
}

struct Connection {
    server: Arc<Server>,
    clock: Clock,
    started: SystemTime,
    peer: Arc<Peer>,
}

pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    url.refuse_other_options(&[])?;
    if !url.hosts.is_empty() {
        return Err(Error::invalid("memory: takes no host; write memory: or memory:NAME"));
    }
    let runtime = Handle::try_current()
        .map_err(|_| Error::invalid("memory: must be opened inside a Tokio runtime"))?;
    let server = if url.path.is_empty() { Arc::default() } else { named(&url.path) };
    let (clock, started) =
        server.clock.get_or_init(|| (Clock::of_runtime(runtime), SystemTime::now())).clone();
    let peer = Arc::new(Peer::new(context.identity, context.events));
    Ok(Arc::new(Connection { server, clock, started, peer }))
}

/// The store of this name, which is new if nobody is using it.
fn named(name: &str) -> Arc<Server> {
    static SERVERS: Mutex<BTreeMap<String, Weak<Server>>> = Mutex::new(BTreeMap::new());
    let mut servers = lock(&SERVERS);
    servers.retain(|_, server| server.strong_count() > 0);
    servers.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
        let server = Arc::default();
        servers.insert(name.to_owned(), Arc::downgrade(&server));
        server
    })
}

impl Connection {
    /// Serves one request, once its client is not paused.
    async fn serve<T>(&self, request: impl FnOnce(&mut Data, Moment) -> T) -> Result<T> {
        self.peer.until_resumed().await;
        let mut data = lock(&self.server.data);
        if data.down {
            return Err(Error::unreachable("the memory store was told to be unreachable"));
        }
        Ok(request(&mut data, self.clock.now()))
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

    async fn ping(&self) -> Result<()> {
        self.serve(|_, _| ()).await
    }

    async fn time(&self) -> Result<SystemTime> {
        self.serve(|_, now| self.started + now.since(Moment::ZERO)).await
    }

    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        self.serve(|data, now| data.queues.apply(batch, &self.peer, now)).await
    }

    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        // The test's own code cannot be stopped, so a paused client is kept from noticing instead.
        if self.peer.is_paused() {
            return Ok(batch.iter().map(|_| Ok(true)).collect());
        }
        self.serve(|data, now| batch.iter().map(|it| Ok(data.queues.renew(it, now))).collect())
            .await
    }

    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        self.serve(|data, now| batch.iter().map(|it| Ok(data.records.apply(it, now))).collect())
            .await
    }

    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.serve(|data, now| data.queues.inspect(name, extent, now)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        self.serve(|data, now| data.queues.list(prefix, now)).await
    }

    async fn find_records(&self, prefix: &str, _marker: &str) -> Result<Vec<(Name, Record)>> {
        self.serve(|data, now| data.records.under(prefix, now)).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let id = str::from_utf8(handle).ok().and_then(TicketId::parse);
        self.serve(|data, now| id.is_some_and(|id| data.queues.revoke(name, id, now))).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        let id = str::from_utf8(handle).ok().and_then(TicketId::parse);
        self.serve(|data, now| data.queues.evict(name, |held| Some(held) == id, now) > 0).await
    }

    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.ping().await?;
        let finding = Finding::new(
            "one-process",
            Severity::Warning,
            "memory: lives inside one process, so it excludes no other process",
            "use local: on one host, or a server's URL across hosts",
        );
        Ok(("memory".to_owned(), vec![finding]))
    }
}
