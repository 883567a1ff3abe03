//! What the driver needs from a store.
//!
//! A store keeps the queues and decides the grants. It knows nothing of guards, deadlines or
//! retries. These rules hold for every method:
//!
//! - **Opening a store sends nothing.** It checks the URL, and each call connects if it has to. A
//!   connection that is being opened outlives the call that asked for it, so that a server which
//!   is slow to let us in is reached by a later attempt.
//! - **Anything may be sent twice**, and a call that was given up may still reach the server later.
//! - **A call that is dropped has timed out.** Its link may be silent, so the store must not use
//!   that connection again until it has answered. Callers' cancellations never reach a store.
//! - **`Unreachable` means "outcome unknown, try again".** The store reconnects on its next call.
//! - A batch gets one result for each request, in order. An outer error fails them all.

pub(crate) mod access;
mod identity;
pub(crate) mod memory;
#[cfg(feature = "redis")]
mod redis;
mod schemes;
#[cfg(feature = "_tls")]
mod socket;
#[cfg(feature = "_sql")]
pub(crate) mod sql;
#[cfg(feature = "_tls")]
mod tls;
mod url;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::mpsc;

pub(crate) use self::access::Access;
pub(crate) use self::identity::Identity;
pub(crate) use self::schemes::{backend, open};
pub(crate) use self::url::StoreUrl;
use crate::base::clock::Clock;
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::lease::SessionLease;
use crate::base::name::Name;
use crate::base::status::Participant;
use crate::base::ticket::{Ticket, TicketId};
use crate::base::token::Token;

#[async_trait]
pub(crate) trait Store: Send + Sync + 'static {
    /// The kind of store, such as `redis`. Fence rows record it, so it never changes.
    fn kind(&self) -> &'static str;

    /// Known from the start, though a server may lower `record_bytes` once it has been reached.
    fn capabilities(&self) -> Capabilities;

    /// The clock by which this store's leases are judged on the client.
    fn clock(&self) -> Clock {
        Clock::System
    }

    /// The server's own lease, where it ignores those of the tickets.
    fn session(&self) -> Option<SessionLease> {
        None
    }

    /// Tickets of different shards never share a batch, so one dead server does not stall the
    /// others. It is only a hint, asked once for each ticket: any batch must still work.
    fn shard(&self, _name: &Name) -> u32 {
        0
    }

    /// A file that tells the store that this client lives, for as long as anyone has it open.
    fn liveness_file(&self) -> Option<&File> {
        None
    }

    /// Proves, in one round trip and without a write, that the server answers and lets us in.
    async fn ping(&self) -> Result<()>;

    /// The time by the store's clock.
    async fn time(&self) -> Result<SystemTime>;

    /// Applies the requests as if one after another. A ticket has one request in flight at most.
    ///
    /// The requests of one [`group`](Request::group) are applied as one: no other ticket
    /// joins between them, and they all move or none does.
    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>>;

    /// Restarts leases, and answers for each whether its ticket is still there. It never brings
    /// back a ticket that has expired, runs beside `apply`, and must not wait behind it.
    ///
    /// While a call is overdue the driver makes a second, and takes the first answer. The second
    /// must not wait behind the first either, nor end it: its connection may be silent or only slow.
    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>>;

    /// The same as [`shard`](Self::shard), for the record of that name.
    fn record_shard(&self, _name: &Name) -> u32 {
        0
    }

    /// Reads and swaps run-once records, and removes a bounded number of expired ones on the way.
    /// It sends nothing again whose outcome is unknown: the caller must hear of each such attempt.
    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>>;

    /// The live tickets of one name, foreign ones included.
    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue>;

    /// The names that start with `prefix` and have a live ticket of ours, in any order.
    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>>;

    /// The live records whose names start with `prefix` and whose bodies have `marker` within their
    /// first [`RECORD_HEAD_BYTES`], in any order. It writes nothing, and may give others too.
    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, Record)>>;

    /// Ends the rights of the holder that `inspect` gave this `handle`, but admits nobody yet.
    ///
    /// In one durable step the ticket moves to [`TicketId::revoked`], with its place, token and
    /// expiry. So its next renewal fails, whatever its client's version, and the queue moves on
    /// when the lease ends or the new id leaves. Answers whether it was there, under either id.
    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool>;

    /// Removes the holder that `inspect` gave this `handle`, and lets the queue move on.
    /// Answers whether it was still there.
    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool>;

    /// The server's name and version, and the settings that weaken a promise.
    async fn diagnose(&self) -> Result<(String, Vec<Finding>)>;

    /// Ends connections and tasks. Dropping the store must end them too.
    async fn close(&self) {}
}

/// What a store gets from its client when it connects.
pub(crate) struct Context {
    pub identity: Identity,
    pub lease: Duration,
    pub events: Events,
    pub access: Access,
}

/// How much work a store takes at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Requests in one call of `apply`.
    pub batch: usize,
    /// Renewals in one call of `renew`.
    pub renewals: usize,
    /// Calls of `apply`, and of `records`, in flight for each shard. With more than one,
    /// the store should send them in the order in which they are first polled.
    pub in_flight: usize,
    /// The largest body of a record that the server takes.
    pub record_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub ticket: Arc<Ticket>,
    pub op: Op,
    /// Set if none of this client's other tickets waits ahead of it for the name, to how long that
    /// has been so. Only this one needs to watch the queue closely: see [`Standing::Waiting`].
    pub first_for: Option<Duration>,
    /// How many adjacent requests, this one among them, are for the permits of one caller.
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// Queues the ticket and starts its lease. A ticket that is there already keeps its place.
    /// Answers `Held` or `Waiting`. Without `wait`, a ticket that cannot hold at once is not
    /// stored, and the answer is `Busy`. A second limit for a semaphore is an `Invalid` error.
    Join { wait: bool },
    /// Removes expired tickets ahead and grants what fits. Answers `Held`, `Waiting` or `Gone`.
    Poll,
    /// Removes the ticket, held or waiting, and grants what fits. Answers `Left` if it was there
    /// and had not expired, else `Gone`.
    Leave,
    /// Turns a holding `Write` into a `Read` with the same place and token, and grants what
    /// fits. Answers `Held` or `Gone`.
    Downgrade,
    /// In one durable step, the live ticket `from`, if it holds with `token`, becomes this one: it
    /// keeps its place and token, and takes this id, description and exactly this lease. So late
    /// messages for `from` miss. Answers `Held` if this id then holds with the token, else `Gone`.
    /// If `from` is this id, only the lease changes, and it is never shortened.
    Move { from: TicketId, token: Token },
}

/// Where a ticket stands after a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// A grant does not restart the lease, and its token never changes.
    Held(Token),
    /// The driver polls after `recheck` unless an event comes first. See [`crate::base::lease::recheck`].
    Waiting {
        recheck: Duration,
        /// Its order in the queue, from a store that does not announce every grant. The driver then
        /// also polls it as soon as it has become the first of this client's waiters for the name.
        place: Option<Token>,
    },
    Busy,
    Left,
    Gone,
}

#[derive(Clone, Debug)]
pub(crate) struct Renewal {
    pub ticket: Arc<Ticket>,
    /// The new lease, counted from when the store takes the renewal.
    pub lease: Duration,
    /// For a holder: it counts as there only if it still holds with this token. A delayed join
    /// can put an evicted ticket's id back in the queue, and that is not the same ticket.
    pub token: Option<Token>,
    /// Set once for a holder that had to wait: its description is replaced by
    /// [`Identity::describe_after`], so that `status` can tell how long it has held.
    pub waited: Option<Duration>,
}

/// News that a store sends unasked. It may come late, twice, or never.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Granted(TicketId, Token),
    /// Something that matters to the ticket has changed: poll it, or renew it if it holds.
    Check(TicketId),
    /// The ticket was taken away.
    Gone(TicketId),
    /// Events may have been lost: poll every waiter.
    Missed,
    /// The server may have lost tickets: poll every waiter, and renew every holder.
    Reconnected,
}

/// Where a store sends its client's events.
#[derive(Clone, Debug)]
pub(crate) struct Events(mpsc::UnboundedSender<Event>);

impl Events {
    pub(crate) fn channel() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub(crate) fn send(&self, event: Event) {
        // A driver that has stopped has no use for it.
        let _ = self.0.send(event);
    }
}

/// How much of a queue is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Extent {
    /// Cheap however many wait. `waiters` is left empty.
    Holders,
    Everyone,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Queue {
    pub holders: Vec<Participant>,
    pub waiters: Vec<Participant>,
}

/// The most that a record's body may hold. ZooKeeper's packets end at 1 MiB.
pub(crate) const MAX_RECORD_BYTES: usize = 1_000_000;

/// A store that evicts may give back a larger body as an empty one, but no smaller body.
pub(crate) const SMALL_RECORD_BYTES: usize = 1024;
/// How much of a body [`Store::find_records`] searches.
pub(crate) const RECORD_HEAD_BYTES: usize = 128;

/// A run-once record. Its body is opaque to stores, and carries its own format version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    /// Random, positive, and new for each write.
    pub version: i64,
    pub body: Arc<[u8]>,
}

/// Records are apart from the locks of the same name. An expired one counts as absent.
#[derive(Clone, Debug)]
pub(crate) struct RecordRequest {
    pub name: Name,
    pub op: RecordOp,
}

#[derive(Clone, Debug)]
pub(crate) enum RecordOp {
    /// Answers `Found`. It may be stale, since a swap follows before any work does.
    Read,
    /// If the stored version is `expected` (`None`: no record), durably writes `new` to be kept
    /// for the duration by the store's clock (`None`: deletes), and answers `Swapped`. So it does
    /// if `new` is in place already. Otherwise it answers `Found`, never stale. A record that is
    /// swapped for itself is kept for the duration anew.
    Swap { expected: Option<i64>, new: Option<(Record, Duration)> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RecordReply {
    Swapped,
    Found(Option<Record>),
}
