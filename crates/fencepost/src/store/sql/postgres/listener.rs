//! Notices by `NOTIFY`, on a channel for each client.
//!
//! Through a pooler in transaction mode, `LISTEN` succeeds and then delivers nothing. So waiters
//! poll until a notification from another connection has really arrived.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{Executor, Row};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::dialer::Dialer;
use crate::base::error::{Error, Result};
use crate::base::timeout::{PATIENCE, within};
use crate::store::sql::failure::to_error;
use crate::store::sql::lazy::Line;
use crate::store::sql::notice::{Notices, message};
use crate::store::sql::wakeup::{Waiters, Wakeups};

/// After this much quiet, the connection is tested.
const HEARTBEAT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Starting,
    Hearing,
    Deaf,
}

/// Takes a connection only once the client has had to wait.
pub(super) struct Listener {
    ear: Arc<Ear>,
    task: OnceLock<AbortHandle>,
}

struct Ear {
    dialer: Dialer,
    channel: String,
    waiters: Arc<Waiters>,
    state: watch::Sender<State>,
}

impl Listener {
    pub(super) fn new(dialer: Dialer, client: u64, waiters: Arc<Waiters>) -> Self {
        let state = watch::Sender::new(State::Starting);
        let ear = Ear { dialer, channel: channel(client), waiters, state };
        Self { ear: Arc::new(ear), task: OnceLock::new() }
    }

    /// `line` is where it sends the notification that proves it.
    pub(super) fn start(&self, line: &Arc<Line>) -> Wakeups {
        self.task.get_or_init(|| {
            tokio::spawn(self.ear.clone().run(Arc::downgrade(line))).abort_handle()
        });
        if self.is_hearing() { Wakeups::All } else { Wakeups::None }
    }

    pub(super) fn is_hearing(&self) -> bool {
        *self.ear.state.borrow() == State::Hearing
    }

    /// Whether this client has ever had to wait.
    pub(super) fn has_started(&self) -> bool {
        self.task.get().is_some()
    }

    /// Waits for the first attempt to end.
    pub(super) async fn works(&self, line: &Arc<Line>) -> bool {
        self.start(line);
        let mut state = self.ear.state.subscribe();
        let outcome = state.wait_for(|state| *state != State::Starting).await;
        outcome.is_ok_and(|state| *state == State::Hearing)
    }

    pub(super) fn stop(&self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Ear {
    async fn run(self: Arc<Self>, line: Weak<Line>) {
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100));
        let pauses = pauses.with_max_delay(HEARTBEAT).with_jitter().without_max_times();
        let mut remaining_pauses = pauses.build();
        loop {
            let error = match within(PATIENCE, self.subscribe(&line)).await {
                Ok(None) => return self.enter(State::Deaf),
                Ok(Some(listener)) => {
                    self.enter(State::Hearing);
                    remaining_pauses = pauses.build();
                    self.hear(listener).await
                }
                Err(error) => error,
            };
            tracing::debug!(%error, "LISTEN is down, so waiters poll");
            self.enter(State::Deaf);
            sleep(remaining_pauses.next().unwrap_or(HEARTBEAT)).await;
        }
    }

    /// A notice may have fallen into the gap on either side of hearing.
    fn enter(&self, state: State) {
        let was_hearing = self.state.send_replace(state) == State::Hearing;
        if was_hearing || state == State::Hearing {
            self.waiters.missed();
        }
    }

    /// `None` behind a pooler, whose shared sessions should not be left listening.
    async fn subscribe(&self, line: &Weak<Line>) -> Result<Option<PgListener>> {
        let Some(mut listener) = self.listen().await.map_err(|error| to_error(&error))? else {
            return Ok(None);
        };
        let line = line.upgrade().ok_or_else(Error::closed)?;
        line.run(format!("NOTIFY {};", self.channel)).await?;
        drop(line);
        self.receive(&mut listener).await?;
        Ok(Some(listener))
    }

    async fn listen(&self) -> sqlx::Result<Option<PgListener>> {
        let started = Instant::now();
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let connect =
            |options| async { PgListener::connect_with(&pool.connect_lazy_with(options)).await };
        let mut listener = self.dialer.dial(connect).await?;
        listener.eager_reconnect(false);
        // A session that is older than our connection was not made for it.
        let age = "SELECT date_part('epoch', statement_timestamp() - backend_start) \
                   FROM pg_stat_activity WHERE pid = pg_backend_pid()";
        let rows = (&mut listener).fetch_all(sqlx::raw_sql(age)).await?;
        let age = rows.first().and_then(|row| row.try_get::<f64, _>(0).ok());
        if age.is_some_and(|age| age > started.elapsed().as_secs_f64()) {
            return Ok(None);
        }
        listener.listen(&self.channel).await?;
        Ok(Some(listener))
    }

    /// Passes on notices until the connection fails.
    async fn hear(&self, mut listener: PgListener) -> Error {
        loop {
            let outcome = match timeout(HEARTBEAT, self.receive(&mut listener)).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    let ping = (&mut listener).execute(sqlx::raw_sql("SELECT 1"));
                    within(PATIENCE, async { ping.await.map(drop).map_err(|e| to_error(&e)) }).await
                }
            };
            if let Err(error) = outcome {
                return error;
            }
        }
    }

    async fn receive(&self, listener: &mut PgListener) -> Result<()> {
        let received = listener.try_recv().await.map_err(|error| to_error(&error))?;
        let notification = received.ok_or_else(|| Error::unreachable("the connection closed"))?;
        self.waiters.receive_from_anybody(notification.payload());
        Ok(())
    }
}

/// A message holds only digits, letters, spaces and `=`.
pub(super) fn statements(notices: &Notices) -> String {
    let messages = message::write(notices).into_iter();
    messages.map(|(client, text)| format!("NOTIFY {}, '{text}';", channel(client))).collect()
}

/// An expression that tells the ticket of the current row that it holds, as [`statements`] would,
/// after the proof in `column2`. An empty proof is skipped, as any unknown word is.
pub(super) const GRANT_ROW: &str = "pg_notify('fencepost_' || lpad(to_hex(client), 16, '0'), \
    serial || '=after:' || encode(column2, 'hex') || ' ' || serial || '=' || token)";

fn channel(client: u64) -> String {
    format!("fencepost_{client:016x}")
}
