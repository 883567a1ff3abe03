//! A client's connections. Any of them serves any call, and another is opened only when a call
//! finds them all in use. So a client that a full server gives no more works with those it has.

#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, JoinSet, yield_now};

use super::connection::Row;
use super::connector::{Connector, Examined, Fitness};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::sync::lock;
use crate::base::timeout::{OPENING, PATIENCE, within};

/// One for tickets, one for renewals, and one for all else.
const MOST_KEPT: usize = 3;
/// How long an opening stands for all calls. After that it may be stuck, so another is tried.
const OPENING_INTERVAL: Duration = Duration::from_secs(1);
/// How often a call that was refused a connection looks whether there is still one to wait for.
const REFUSED_PAUSE: Duration = Duration::from_millis(50);
/// How long a connection that nobody waits for may take to answer. On a slow server, opening
/// another would take most of a lease.
const LATE_ANSWER: Duration = PATIENCE.saturating_mul(2);

pub(super) struct Pool {
    pub connector: Arc<dyn Connector>,
    /// Set once a write has found a table dropped, so that the next makes it again.
    pub lacks_table: AtomicBool,
    /// The last was used most recently.
    idle: Mutex<Vec<Pooled>>,
    /// A permit for each idle connection, so that calls get them in turn.
    available: Semaphore,
    /// Each renewal that waits for a connection has a clone.
    waiting_renewals: Arc<()>,
    /// A permit for each connection that may wait for a late answer.
    late: Arc<Semaphore>,
    /// Each connection has a clone.
    census: Arc<()>,
    /// When a connection last failed or was overdue, as those idle since then may be dead too.
    doubted_at: Mutex<Option<Instant>>,
    openings: Mutex<Vec<Opening>>,
    probes: Mutex<JoinSet<()>>,
    /// Where the newest connection led. After a failover, an older one may still lead to the
    /// former primary, which would deny the tickets and records of the new one.
    server: Mutex<String>,
}

struct Pooled {
    examined: Examined,
    idle_since: Instant,
    _census: Arc<()>,
}

/// A connection in use. Unless it is given back it closes, which rolls back what it had begun.
pub(super) struct Loan<'a> {
    pooled: Pooled,
    doubt: DoubtOnDrop<'a>,
}

struct DoubtOnDrop<'a>(&'a Arc<Pool>);

/// A task, so that it outlives the call that started it.
struct Opening {
    started: Instant,
    outcome: Shared<BoxFuture<'static, Result<()>>>,
    task: AbortHandle,
}

impl Pool {
    pub(super) fn new(connector: Arc<dyn Connector>) -> Arc<Self> {
        Arc::new(Self {
            late: Arc::new(Semaphore::new(connector.late_answers())),
            connector,
            lacks_table: AtomicBool::new(false),
            idle: Mutex::default(),
            available: Semaphore::new(0),
            waiting_renewals: Arc::default(),
            census: Arc::default(),
            doubted_at: Mutex::default(),
            openings: Mutex::default(),
            probes: Mutex::default(),
            server: Mutex::default(),
        })
    }

    /// The first connection to be given back or opened. Renewals go ahead of other calls, since
    /// their wait comes out of the lease.
    pub(super) async fn take(self: &Arc<Self>, is_renewal: bool) -> Result<Loan<'_>> {
        let _waiting = is_renewal.then(|| self.waiting_renewals.clone());
        loop {
            let doubted_at = lock(&self.doubted_at).take();
            if let Some(moment) = doubted_at {
                self.probe_idle_since(moment);
            }
            let permit = match self.available.try_acquire() {
                Ok(permit) => permit,
                Err(_) => {
                    let permit = tokio::select! {
                        biased;
                        permit = self.available.acquire() => permit.map_err(|_| Error::closed())?,
                        error = self.keep_opening() => return Err(error),
                    };
                    // The permit goes to the next in line, and this call joins the line again.
                    if !is_renewal && self.has_waiting_renewal().await {
                        continue;
                    }
                    permit
                }
            };
            permit.forget();
            let pooled = lock(&self.idle).pop();
            if let Some(pooled) = pooled.filter(|pooled| self.is_current(&pooled.examined)) {
                return Ok(Loan { pooled, doubt: DoubtOnDrop(self) });
            }
        }
    }

    /// Has each idle connection prove that it works before it is used again.
    pub(super) fn doubt(&self) {
        *lock(&self.doubted_at) = Some(Instant::now());
    }

    pub(super) async fn close(&self) {
        self.available.close();
        lock(&self.openings).clear();
        lock(&self.probes).abort_all();
        let idle = std::mem::take(&mut *lock(&self.idle));
        for pooled in idle {
            pooled.examined.connection.end().await;
        }
    }

    /// The driver sends one renewal at a time, so the next may be waiting there for the answer that
    /// has just freed a connection. It gets a turn in which to ask.
    async fn has_waiting_renewal(&self) -> bool {
        let is_waiting = || Arc::strong_count(&self.waiting_renewals) > 1;
        if !is_waiting() {
            yield_now().await;
        }
        is_waiting()
    }

    fn connections(&self) -> usize {
        Arc::strong_count(&self.census) - 1
    }

    fn is_current(&self, examined: &Examined) -> bool {
        let Fitness { server, obstacle, .. } = &examined.fitness;
        examined.connection.is_usable()
            && (server.is_empty() || obstacle.is_some() || *server == *lock(&self.server))
    }

    /// Where there is no room, the connection that has been idle the longest makes some.
    fn put(&self, pooled: Pooled) {
        let mut idle = lock(&self.idle);
        if self.available.is_closed() {
            return;
        }
        idle.push(Pooled { idle_since: Instant::now(), ..pooled });
        if idle.len() > MOST_KEPT {
            idle.remove(0);
        } else {
            self.available.add_permits(1);
        }
    }

    fn probe_idle_since(self: &Arc<Self>, moment: Instant) {
        let mut probes = lock(&self.probes);
        while probes.try_join_next().is_some() {}
        let mut idle = lock(&self.idle);
        let doubted = idle.partition_point(|pooled| pooled.idle_since <= moment);
        let unclaimed = self.available.forget_permits(doubted);
        for mut pooled in idle.drain(..unclaimed) {
            let pool = Arc::downgrade(self);
            probes.spawn(async move {
                let probe = pooled.examined.connection.run("SELECT 1".to_owned());
                let works = matches!(tokio::time::timeout(LATE_ANSWER, probe).await, Ok(Ok(_)));
                if let Some(pool) = pool.upgrade().filter(|_| works) {
                    pool.put(pooled);
                }
            });
        }
    }

    /// Ends only when a connection cannot be opened, and there is no other to wait for.
    async fn keep_opening(self: &Arc<Self>) -> Error {
        loop {
            match self.opening().await {
                Ok(()) => {}
                Err(error) if self.connections() == 0 => return error,
                Err(error) if error.kind() == ErrorKind::Incompatible => return error,
                Err(_) => tokio::time::sleep(REFUSED_PAUSE).await,
            }
        }
    }

    /// The outcome of a recent opening, or of a new one. The oldest that is under way is kept
    /// beside it, since the server may only be slow.
    fn opening(self: &Arc<Self>) -> Shared<BoxFuture<'static, Result<()>>> {
        let is_recent = |opening: &Opening| opening.started.elapsed() < OPENING_INTERVAL;
        // A client that can work without it spares a full server more attempts for a while.
        let was_refused = |opening: &Opening| {
            self.connections() > 0 && matches!(opening.outcome.peek(), Some(Err(_)))
        };
        let mut openings = lock(&self.openings);
        openings.retain(|it| !it.task.is_finished() || (is_recent(it) && was_refused(it)));
        if let Some(newest) = openings.last().filter(|newest| is_recent(newest)) {
            return newest.outcome.clone();
        }
        let (pool, connector) = (Arc::downgrade(self), self.connector.clone());
        let task = tokio::spawn(async move {
            let examined = within(OPENING, Examined::open(connector.as_ref())).await?;
            let pool = pool.upgrade().ok_or_else(Error::closed)?;
            // A standby that the address led to for a moment must not draw the others away.
            if examined.fitness.obstacle.is_none() && !examined.fitness.server.is_empty() {
                lock(&pool.server).clone_from(&examined.fitness.server);
            }
            pool.put(Pooled { examined, idle_since: Instant::now(), _census: pool.census.clone() });
            Ok(())
        });
        let abort = task.abort_handle();
        let outcome = task.map(|ended| match ended {
            // A newer opening has replaced it, and its calls turn to that.
            Err(error) if error.is_cancelled() => Ok(()),
            ended => ended.unwrap_or_else(|_| Err(Error::unreachable("the driver panicked"))),
        });
        let outcome = outcome.boxed().shared();
        openings.truncate(1);
        openings.push(Opening { started: Instant::now(), outcome: outcome.clone(), task: abort });
        outcome
    }
}

impl Loan<'_> {
    pub(super) fn examined(&mut self) -> &mut Examined {
        &mut self.pooled.examined
    }

    /// Sends a message, and gives the connection back once it has succeeded, even if this call
    /// has timed out by then. `rows` gets those that came before a failure too.
    pub(super) async fn send(self, script: String, rows: &mut Vec<Row>) -> sqlx::Result<()> {
        let (Self { mut pooled, doubt }, (_waiting, gone)) = (self, oneshot::channel::<()>());
        let (pool, late) = (Arc::downgrade(doubt.0), doubt.0.late.clone());
        let given_up = gone.then(async move |_| {
            if let Ok(_permit) = late.try_acquire() {
                tokio::time::sleep(LATE_ANSWER).await;
            }
        });
        let exchange = tokio::spawn(async move {
            let mut rows = Vec::new();
            let outcome = tokio::select! {
                biased;
                () = given_up => Err(sqlx::Error::PoolTimedOut),
                outcome = pooled.examined.connection.run_into(script, &mut rows) => outcome,
            };
            if let Some(pool) = pool.upgrade().filter(|_| outcome.is_ok()) {
                pool.put(pooled);
            }
            (outcome, rows)
        });
        let (outcome, received) = exchange.await.map_err(|_| sqlx::Error::WorkerCrashed)?;
        *rows = received;
        outcome.map(|()| std::mem::forget(doubt))
    }

    pub(super) fn give_back(self) {
        self.doubt.0.put(self.pooled);
        std::mem::forget(self.doubt);
    }
}

impl Drop for DoubtOnDrop<'_> {
    fn drop(&mut self) {
        self.0.doubt();
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.task.abort();
    }
}
