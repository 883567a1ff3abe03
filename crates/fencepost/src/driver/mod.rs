//! The driver: one task for each client, which owns its tickets and does all the talking.
//!
//! Callers only send it commands and watch a [`Slot`]. That is why cancellation is safe: a dropped
//! future cannot interrupt a request, it can only tell the driver that the ticket should leave.

mod errand;
mod records;
mod runtime;
mod send_queue;
mod state;
mod table;
mod task;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::timeout;

pub(crate) use self::runtime::Runtime;
pub(crate) use self::watch::{Ending, Slot};
use crate::base::clock::Clock;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lease::Terms;
use crate::base::name::Name;
use crate::base::ticket::Kind;
use crate::store::{Event, Store};

/// How long a call that does not wait for a lock waits for the store.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// How long `close` waits for running work. With the releases, it fits the 30 seconds that
/// orchestrators allow between TERM and KILL.
const WORK_PATIENCE: Duration = Duration::from_secs(10);
/// How often a call that does not wait is sent before its failure is reported. The first failure
/// is often just an idle connection that the server has closed.
const ATTEMPTS: u8 = 3;
/// Calls that look at the store or break a lock, in flight at once.
const ERRANDS: usize = 8;

/// The handle on a client's driver. When it is dropped, the driver finishes its releases and stops.
pub(crate) struct Driver {
    commands: mpsc::UnboundedSender<Command>,
    records: records::Inboxes,
    errands: Arc<Semaphore>,
    /// Has one receiver for each [`Work`].
    work: tokio::sync::watch::Sender<()>,
    /// Has one more owner for each write of a record that is under way.
    writes: Arc<()>,
    shared: Arc<Shared>,
    runtime: Runtime,
}

/// While this lives, `close` waits. Each ticket in use has one, as do claims and their writes.
#[derive(Debug)]
pub(crate) struct Work {
    _receiver: tokio::sync::watch::Receiver<()>,
}

/// What the handle, the task and the slots all read.
struct Shared {
    store: Arc<dyn Store>,
    clock: Clock,
    lease: Duration,
    /// Counts the store's answers, to tell a slow store from a silent one.
    answers: AtomicU64,
    /// Counts the requests about records that failed, and so may yet arrive.
    failed_records: AtomicU64,
}

/// What a caller asks for.
#[derive(Clone, Debug)]
pub(crate) struct Order {
    pub name: Name,
    pub kind: Kind,
    pub label: Option<Box<str>>,
    pub expire_after: Option<Duration>,
    pub wait: bool,
}

type Ack = oneshot::Sender<Result<()>>;

/// The driver's answer to a command, for a caller that cares.
pub(crate) struct Receipt {
    answer: oneshot::Receiver<Result<()>>,
    /// A downgrade goes unanswered if this slot ends first.
    downgrading: Option<Arc<Slot>>,
}

enum Command {
    Join(Order, watch::Link),
    Leave(Arc<Slot>, Ack),
    Downgrade(Arc<Slot>, Ack),
    /// Ends the waiters, and refuses later joins. Holders go on.
    Drain,
    Close(Ack),
}

impl Driver {
    pub(crate) fn start(
        runtime: Runtime,
        store: Arc<dyn Store>,
        events: mpsc::UnboundedReceiver<Event>,
        client: u64,
        lease: Duration,
    ) -> Self {
        let (answers, failed_records, records, work, writes) = Default::default();
        let shared =
            Arc::new(Shared { clock: store.clock(), store, lease, answers, failed_records });
        let (commands, command_inbox) = mpsc::unbounded_channel();
        let errands = Arc::new(Semaphore::new(ERRANDS));
        let (task, thread) =
            (task::run(shared.clone(), client, command_inbox, events), runtime.clone());
        runtime.handle().spawn(async move {
            task.await;
            // Not before, since the last releases are sent after every handle is gone.
            drop(thread);
        });
        Self { commands, records, errands, work, writes, shared, runtime }
    }

    /// Starts a ticket. The caller must [`leave`](Self::leave) it, whatever happens.
    pub(crate) fn join(&self, order: Order) -> Arc<Slot> {
        let slot = Arc::new(Slot::new(order.name.clone(), self.shared.clone()));
        self.send(Command::Join(
            order,
            watch::Link { slot: slot.clone(), _work: self.begin_work() },
        ));
        slot
    }

    /// Ends the slot at once, and has its ticket removed from the store.
    pub(crate) fn leave(&self, slot: &Arc<Slot>) -> Receipt {
        slot.end(Ending::Released);
        self.command(|ack| Command::Leave(slot.clone(), ack))
    }

    /// Ends the slot's exclusive rights at once, and has its ticket turned into a reader's.
    pub(crate) fn downgrade(&self, slot: &Arc<Slot>) -> Receipt {
        slot.downgrade();
        let receipt = self.command(|ack| Command::Downgrade(slot.clone(), ack));
        Receipt { downgrading: Some(slot.clone()), ..receipt }
    }

    /// Takes no new tickets, and stops the driver once all work has ended and its tickets have left.
    pub(crate) async fn close(&self) -> Result<()> {
        self.send(Command::Drain);
        let (ack, answer) = oneshot::channel();
        let (work, errands, commands) =
            (self.work.clone(), self.errands.clone(), self.commands.clone());
        self.runtime.handle().spawn(async move {
            work.closed().await;
            errands.close();
            let _ = commands.send(Command::Close(ack));
        });
        if timeout(WORK_PATIENCE, self.work.closed()).await.is_err() {
            return Err(match Arc::strong_count(&self.writes) {
                1 => Error::new(
                    ErrorKind::Busy,
                    format!(
                        "work was still running {WORK_PATIENCE:?} after close, and keeps its locks \
                         until it ends: stop it, and drop every guard, before closing"
                    ),
                ),
                _ => Error::unreachable("a run-once record was not written"),
            });
        }
        match (Receipt { answer, downgrading: None }).wait().await {
            Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn begin_work(&self) -> Work {
        Work { _receiver: self.work.subscribe() }
    }

    /// Runs a write of a record, which must outlive its caller, on the client's runtime.
    pub(crate) fn spawn(&self, write: impl Future<Output = ()> + Send + 'static) {
        let unfinished = (self.writes.clone(), self.begin_work());
        self.runtime.handle().spawn(async move {
            write.await;
            drop(unfinished);
        });
    }

    /// The lease in force, which the server may have changed.
    pub(crate) fn lease(&self) -> Duration {
        self.shared.terms(self.shared.lease).length()
    }

    pub(crate) fn store_kind(&self) -> &'static str {
        self.shared.store.kind()
    }

    pub(crate) fn liveness_file(&self) -> Option<&std::fs::File> {
        self.shared.store.liveness_file()
    }

    /// A number that rises whenever the store answers a request about tickets.
    pub(crate) fn answers(&self) -> u64 {
        self.shared.answers.load(Ordering::Relaxed)
    }

    fn command(&self, command: impl FnOnce(Ack) -> Command) -> Receipt {
        let (ack, answer) = oneshot::channel();
        self.send(command(ack));
        Receipt { answer, downgrading: None }
    }

    fn send(&self, command: Command) {
        // A command that the driver never reads is dropped, which tells its sender.
        let _ = self.commands.send(command);
    }
}

impl Receipt {
    /// Waits for the answer, but not through an outage. The driver carries on regardless.
    pub(crate) async fn wait(self) -> Result<()> {
        within(PATIENCE, async {
            match (self.answer.await, self.downgrading) {
                (Ok(outcome), _) => outcome,
                (Err(_), None) => Err(Error::closed()),
                (Err(_), Some(slot)) => match slot.ended(false).await {
                    // The last reader has let go too, which gives up more than was asked.
                    Ending::Released => Ok(()),
                    ending => Err(slot.error(ending)),
                },
            }
        })
        .await
    }
}

impl Shared {
    fn terms(&self, lease: Duration) -> Terms {
        Terms::new(lease, self.store.session())
    }
}

/// Gives up on a call that the store has not answered in time.
pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

pub(crate) fn no_answer(limit: Duration) -> Error {
    Error::unreachable(format_args!("no answer within {limit:?}"))
}

/// One result for each of `count` requests, whatever the store returned.
fn one_each<T>(reply: Result<Vec<Result<T>>>, count: usize) -> Vec<Result<T>> {
    let error = match reply {
        Ok(results) if results.len() == count => return results,
        Ok(results) => {
            Error::unreachable(format_args!("{} answers to {count} requests", results.len()))
        }
        Err(error) => error,
    };
    (0..count).map(|_| Err(error.clone())).collect()
}
