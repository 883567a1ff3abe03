//! One connection to one server, and the place that holds it until it is replaced.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, RedisConnectionInfo, Value};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};
use tokio::time::{Instant, timeout};

use super::error;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::timeout::{OPENING, within};

/// How long one server or connection has to answer before the next is tried as well.
pub(super) const HEAD_START: Duration = Duration::from_millis(100);
/// The same for an attempt to connect.
const REDIAL: Duration = Duration::from_secs(2);
/// A longer round trip was a stall. Calls are given more than this, so a silent connection ends.
const SLOWEST: Duration = Duration::from_secs(4);

/// It never reconnects or resends, so a WAIT on it speaks for what was sent on it before.
pub(super) struct Connection {
    inner: MultiplexedConnection,
    reader: Task,
    /// Its sender goes with the reader.
    open: watch::Receiver<()>,
    retired: AtomicBool,
    /// The node's epoch in which it was opened.
    pub epoch: u64,
    /// How long its first commands took, up to [`SLOWEST`].
    pub round_trip: Duration,
    /// When they were answered.
    pub opened_at: Instant,
    /// The digests that [`Self::is_first_use`] has seen.
    scripts: std::sync::Mutex<Vec<&'static str>>,
}

/// Opened when first needed. The lock is fair, so calls are sent in the order in which they came.
#[derive(Default)]
pub(super) struct LazyConnection(Mutex<Slot>);

#[derive(Default)]
struct Slot {
    current: Option<Arc<Connection>>,
    /// They outlive their calls. The oldest goes on in case the server is slow, and the newest in
    /// case the oldest has met a silent network.
    openings: JoinSet<Result<Connection>>,
    newest: Option<AbortHandle>,
}

/// A background task that ends with its owner.
pub(super) struct Task(JoinHandle<()>);

/// Retires the connection unless it is forgotten: a call that is dropped has timed out. One that
/// had no time for a round trip says nothing of it, and a slow server would never be reached.
struct Unanswered<'a>(&'a Connection, Instant);

impl Connection {
    /// Logs in, and gets the replies to the first commands, if there are any.
    pub(super) async fn start(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &RedisConnectionInfo,
        config: AsyncConnectionConfig,
        first: &Pipeline,
    ) -> Result<(Self, Vec<Value>)> {
        // Callers set the time limits.
        let config = config.set_response_timeout(None);
        let (inner, reader) = MultiplexedConnection::new_with_config(login, stream, config)
            .await
            .map_err(error::of_connection)?;
        let (sender, open) = watch::channel(());
        let reader = Task::spawn(async move {
            reader.await;
            drop(sender);
        });
        let (retired, epoch, round_trip, scripts) = Default::default();
        let opened_at = Instant::now();
        let this = Self { inner, reader, open, retired, epoch, round_trip, opened_at, scripts };
        let replies =
            if first.is_empty() { Vec::new() } else { this.exchange(first, first.len()).await? };
        Ok((
            Self {
                round_trip: opened_at.elapsed().min(SLOWEST),
                opened_at: Instant::now(),
                ..this
            },
            replies,
        ))
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.retired.load(Ordering::Relaxed) && !self.reader.0.is_finished()
    }

    /// Ends when the connection does, and does not keep it open.
    pub(super) fn closing(&self) -> impl Future<Output = ()> + use<> {
        let mut open = self.open.clone();
        async move { drop(open.changed().await) }
    }

    /// Calls in flight may still finish, but the next one gets a new connection.
    pub(super) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_first_use(&self, digest: &'static str) -> bool {
        let mut scripts = lock(&self.scripts);
        let is_first = !scripts.contains(&digest);
        scripts.extend(is_first.then_some(digest));
        is_first
    }

    /// Sends the commands and reads so many replies. Error replies are among the values.
    pub(super) async fn exchange(&self, commands: &Pipeline, replies: usize) -> Result<Vec<Value>> {
        let unanswered = Unanswered(self, Instant::now());
        let values = self.inner.clone().send_packed_commands(commands, 0, replies).await;
        let values = values.map_err(error::of_connection)?;
        std::mem::forget(unanswered);
        Ok(values)
    }

    /// The reply to one command, which may be an error reply.
    pub(super) async fn ask(&self, command: &Cmd) -> Result<Value> {
        let mut replies = self.exchange(redis::pipe().add_command(command.clone()), 1).await?;
        replies.pop().ok_or_else(error::unexpected)
    }

    pub(super) async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        error::parse(self.ask(command).await?)
    }

    /// For a command that we can do without. `None` if it is refused or unknown.
    pub(super) async fn query_if_allowed<T: FromRedisValue>(
        &self,
        words: &[&str],
    ) -> Result<Option<T>> {
        error::if_allowed(self.ask(Cmd::new().arg(words)).await?)
    }
}

impl LazyConnection {
    /// The connection, if it is of this epoch and can be used at once.
    pub(super) fn ready(&self, epoch: u64) -> Option<Arc<Connection>> {
        self.0.try_lock().ok()?.usable(epoch)
    }

    /// `open` is told whether it replaces a connection.
    pub(super) async fn get<F>(
        &self,
        epoch: impl Fn() -> u64,
        open: impl Fn(bool) -> F,
    ) -> Result<Arc<Connection>>
    where
        F: Future<Output = Result<Connection>> + Send + 'static,
    {
        let mut slot = self.0.lock().await;
        if let Some(connection) = slot.usable(epoch()) {
            return Ok(connection);
        }
        let replaces = slot.current.take().is_some();
        loop {
            if slot.openings.len() > 1 {
                slot.newest.iter().for_each(AbortHandle::abort);
            }
            slot.newest = Some(slot.openings.spawn(within(OPENING, open(replaces))));
            if let Ok(opened) = timeout(REDIAL, slot.next_opened()).await {
                return opened;
            }
        }
    }
}

impl Slot {
    fn usable(&mut self, epoch: u64) -> Option<Arc<Connection>> {
        // A failure that nobody waited for is out of date.
        while let Some(ended) = self.openings.try_join_next() {
            if let Ok(Ok(connection)) = ended {
                self.keep(connection);
            }
        }
        self.current.clone().filter(|it| it.is_usable() && it.epoch == epoch)
    }

    async fn next_opened(&mut self) -> Result<Arc<Connection>> {
        loop {
            if let Ok(opened) = self.openings.join_next().await.ok_or_else(Error::closed)? {
                return Ok(self.keep(opened?));
            }
        }
    }

    fn keep(&mut self, connection: Connection) -> Arc<Connection> {
        self.openings = JoinSet::new();
        self.current.insert(Arc::new(connection)).clone()
    }
}

/// Makes so many attempts, each with a head start on the next, until one succeeds.
pub(super) async fn first_success<T, F>(count: usize, attempt: impl Fn(usize) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (mut unstarted, mut running) = (0..count, FuturesUnordered::new());
    let mut failure = Error::unreachable("there is no server to ask");
    // A refusal says more than a server's reason for an outage, and that more than silence.
    let says = |error: &Error| (!error.is_outage(), error.was_answered());
    loop {
        running.extend(unstarted.next().map(&attempt));
        match timeout(HEAD_START, running.next()).await {
            Ok(None) => return Err(failure),
            Ok(Some(Ok(value))) => return Ok(value),
            Ok(Some(Err(error))) if says(&error) >= says(&failure) => failure = error,
            _ => {}
        }
    }
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if self.1.elapsed() >= self.0.round_trip {
            self.0.retire();
        }
    }
}

impl Task {
    pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    pub(super) fn stop(&self) {
        self.0.abort();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop();
    }
}
