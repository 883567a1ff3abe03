//! The driver: one task for each client, which owns its tickets and makes every call to the store.
//!
//! Callers only send it commands and look at a [`TicketWatch`]. That is why cancellation is safe: a
//! dropped future cannot interrupt a request, it can only tell the driver that the ticket should
//! leave.

mod detached;
mod jobs;
mod queries;
mod runtime;
mod send_queue;
mod shared;
mod state;
mod table;
mod task;
#[cfg(test)]
mod tests;
mod waiters;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

pub(crate) use self::runtime::Runtime;
use self::shared::Ack;
pub(crate) use self::shared::{Shared, Work};
use self::state::Caller;
use self::task::Command;
pub(crate) use self::watch::{Ending, TicketWatch};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::ticket::Detached;
use crate::base::timeout::{PATIENCE, within};
use crate::store::Event;

/// How long `close` waits for running work. With the releases, it fits the 30 seconds that
/// orchestrators allow between TERM and KILL.
const WORK_PATIENCE: Duration = Duration::from_secs(10);

/// The handle on a client's driver. When it is dropped, the driver finishes its releases and stops.
pub(crate) struct Driver {
    pub shared: Arc<Shared>,
    commands: mpsc::UnboundedSender<Command>,
    /// Has one receiver for each [`Work`].
    work: tokio::sync::watch::Sender<()>,
    /// Has one more owner for each run-once result that is being written.
    writes: Arc<()>,
    _runtime: Runtime,
}

/// The driver's answer to a command, for a caller that cares.
pub(crate) struct Receipt(oneshot::Receiver<Result<()>>);

impl Receipt {
    /// Waits for the answer, which does not wait out an outage. The driver carries on regardless.
    pub(crate) async fn wait(self) -> Result<()> {
        self.0.await.unwrap_or_else(|_| Err(Error::closed()))
    }
}

impl Driver {
    pub(crate) fn start(
        runtime: Runtime,
        shared: Shared,
        events: mpsc::UnboundedReceiver<Event>,
        client: u64,
    ) -> Self {
        let (shared, (commands, inbox)) = (Arc::new(shared), mpsc::unbounded_channel());
        let (task, thread) = (task::run(shared.clone(), client, inbox, events), runtime.clone());
        runtime.handle().spawn(async move {
            task.await;
            // Not before, since the last releases are sent after every handle is gone.
            drop(thread);
        });
        let (work, writes) = Default::default();
        Self { shared, commands, work, writes, _runtime: runtime }
    }

    /// Starts a ticket, which takes over the `detached` one if there is one. The caller must
    /// [`leave`](Self::leave) it, whatever happens.
    pub(crate) fn join(
        &self,
        request: LockRequest,
        detached: Option<Detached>,
    ) -> Arc<TicketWatch> {
        let watch = Arc::new(TicketWatch::new(request, self.shared.clone()));
        self.send(Command::Join(Caller::new(watch.clone(), detached, self.begin_work())));
        watch
    }

    /// Ends the watch at once, and has its ticket removed from the store.
    pub(crate) fn leave(&self, watch: &Arc<TicketWatch>) -> Receipt {
        watch.end(Ending::Released);
        self.command(|ack| Command::Leave(watch.clone(), ack))
    }

    /// Ends the watch's exclusive rights at once, and has its ticket turned into a reader's.
    pub(crate) fn downgrade(&self, watch: &Arc<TicketWatch>) -> Receipt {
        watch.downgrade();
        self.command(|ack| Command::Downgrade(watch.clone(), ack))
    }

    /// Polls a waiter or renews a holder now, to learn whether the store still answers.
    pub(crate) async fn probe(&self, watch: &Arc<TicketWatch>) -> Result<()> {
        watch.set_contact(None);
        self.send(Command::Poll(watch.clone()));
        watch.contact().await
    }

    /// Takes no new tickets, and stops the driver once all work has ended and its tickets have left.
    pub(crate) async fn close(&self) -> Result<()> {
        self.send(Command::Drain);
        let (ack, answer) = oneshot::channel();
        let (work, commands) = (self.work.clone(), self.commands.clone());
        self.shared.runtime.spawn(async move {
            work.closed().await;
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
        match within(PATIENCE, Receipt(answer).wait()).await {
            Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn begin_work(&self) -> Work {
        Work { _receiver: self.work.subscribe() }
    }

    /// Runs work that must outlive its caller on the client's runtime. `close` waits for it.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let work = self.begin_work();
        self.shared.runtime.spawn(async move {
            task.await;
            drop(work);
        });
    }

    /// Lends the client's timers to a future that is polled outside Tokio.
    pub(crate) fn with_timers<T>(
        &self,
        future: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        self.shared.with_timers(future)
    }

    /// The lease in force, which the server may have changed.
    pub(crate) fn lease(&self) -> Duration {
        self.shared.lease_in_force()
    }

    pub(crate) fn store_kind(&self) -> &'static str {
        self.shared.store.kind()
    }

    /// A number that rises whenever the server of this name answers.
    pub(crate) fn answers(&self, name: &Name) -> u64 {
        self.shared.answers(self.shared.store.shard(name)).load(Relaxed)
    }

    fn command(&self, command: impl FnOnce(Ack) -> Command) -> Receipt {
        let (ack, answer) = oneshot::channel();
        self.send(command(ack));
        Receipt(answer)
    }

    fn send(&self, command: Command) {
        // A command that the driver never reads is dropped, which tells its sender.
        let _ = self.commands.send(command);
    }
}
