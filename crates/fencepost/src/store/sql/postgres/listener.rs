//! Notices by `NOTIFY`, on a channel for each client.
//!
//! Through a pooler in transaction mode, `LISTEN` succeeds and then delivers nothing. So waiters
//! poll until a notification from another connection has really arrived.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use sqlx::postgres::PgListener;
use sqlx::{Executor, Row};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::dialer::Dialer;
use crate::base::error::{Error, Result};
use crate::base::timeout::{OPENING, PATIENCE, backoff, within};
use crate::store::Event;
use crate::store::sql::failure::to_error;
use crate::store::sql::lazy::LazyConnection;
use crate::store::sql::notice::{Notices, message};
use crate::store::sql::wakeup::{Inbox, Wakeups};

/// After this much quiet, the connection is tested.
const HEARTBEAT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Starting,
    Listening,
    Down,
}

/// Takes a connection only once the client has had to wait.
pub(super) struct Listener {
    subscription: Arc<Subscription>,
    task: OnceLock<AbortHandle>,
}

struct Subscription {
    dialer: Dialer,
    channel: String,
    inbox: Arc<Inbox>,
    state: watch::Sender<State>,
}

impl Listener {
    pub(super) fn new(dialer: Dialer, client: u64, inbox: Arc<Inbox>) -> Self {
        let state = watch::Sender::new(State::Starting);
        let subscription = Subscription { dialer, channel: channel(client), inbox, state };
        Self { subscription: Arc::new(subscription), task: OnceLock::new() }
    }

    /// `connection` is where it sends the notification that proves it.
    pub(super) fn start(&self, connection: &Arc<LazyConnection>) -> Wakeups {
        self.task.get_or_init(|| {
            tokio::spawn(self.subscription.clone().run(Arc::downgrade(connection))).abort_handle()
        });
        if self.is_listening() { Wakeups::All } else { Wakeups::None }
    }

    pub(super) fn is_listening(&self) -> bool {
        *self.subscription.state.borrow() == State::Listening
    }

    /// Whether this client has ever had to wait.
    pub(super) fn has_started(&self) -> bool {
        self.task.get().is_some()
    }

    /// Waits for the first attempt to end.
    pub(super) async fn works(&self, connection: &Arc<LazyConnection>) -> bool {
        self.start(connection);
        let mut state = self.subscription.state.subscribe();
        let outcome = state.wait_for(|state| *state != State::Starting).await;
        outcome.is_ok_and(|state| *state == State::Listening)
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

impl Subscription {
    async fn run(self: Arc<Self>, connection: Weak<LazyConnection>) {
        let pauses = backoff(HEARTBEAT).with_min_delay(Duration::from_millis(100));
        let mut remaining_pauses = pauses.build();
        loop {
            let error = match self.subscribe(&connection).await {
                Ok(None) => return self.enter(State::Down),
                Ok(Some(listener)) => {
                    self.enter(State::Listening);
                    remaining_pauses = pauses.build();
                    self.relay(listener).await
                }
                Err(error) => error,
            };
            tracing::debug!(%error, "LISTEN is down, so waiters poll");
            self.enter(State::Down);
            sleep(remaining_pauses.next().unwrap_or(HEARTBEAT)).await;
        }
    }

    /// A notice may have fallen into the gap on either side of listening.
    fn enter(&self, state: State) {
        let was_listening = self.state.send_replace(state) == State::Listening;
        if was_listening || state == State::Listening {
            self.inbox.events.send(Event::Missed);
        }
    }

    /// `None` behind a pooler, whose shared sessions should not be left listening.
    async fn subscribe(&self, connection: &Weak<LazyConnection>) -> Result<Option<PgListener>> {
        let Some(mut listener) = within(OPENING, self.listen()).await? else { return Ok(None) };
        let connection = connection.upgrade().ok_or_else(Error::closed)?;
        // The tickets' requests wait behind this one, which may have met a silent connection.
        let proof = connection.query_within(PATIENCE, format!("NOTIFY {};", self.channel));
        within(OPENING, proof).await?;
        drop(connection);
        within(PATIENCE, self.receive(&mut listener)).await?;
        Ok(Some(listener))
    }

    async fn listen(&self) -> Result<Option<PgListener>> {
        let started = Instant::now();
        let mut listener = self.dialer.listener().await?;
        // A session that is older than our connection was not made for it.
        let age = "SELECT date_part('epoch', statement_timestamp() - backend_start) \
                   FROM pg_stat_activity WHERE pid = pg_backend_pid()";
        let rows = (&mut listener).fetch_all(sqlx::raw_sql(age)).await.map_err(to_error)?;
        let age = rows.first().and_then(|row| row.try_get::<f64, _>(0).ok());
        if age.is_some_and(|age| age > started.elapsed().as_secs_f64()) {
            return Ok(None);
        }
        listener.listen(&self.channel).await.map_err(to_error)?;
        Ok(Some(listener))
    }

    /// Passes on notices until the connection fails.
    async fn relay(&self, mut listener: PgListener) -> Error {
        loop {
            let outcome = match timeout(HEARTBEAT, self.receive(&mut listener)).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    let ping = (&mut listener).execute(sqlx::raw_sql("SELECT 1"));
                    within(PATIENCE, async { ping.await.map(drop).map_err(to_error) }).await
                }
            };
            if let Err(error) = outcome {
                return error;
            }
        }
    }

    async fn receive(&self, listener: &mut PgListener) -> Result<()> {
        let received = listener.try_recv().await.map_err(to_error)?;
        let notification = received.ok_or_else(|| Error::unreachable("the connection closed"))?;
        self.inbox.deliver_untrusted(notification.payload());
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
