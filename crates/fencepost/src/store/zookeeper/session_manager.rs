//! Keeps a client connected: to the session that it has, or to a new one if that is over.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use zookeeper_client::SessionInfo;

use super::connection::{Connection, now};
use super::dial::Dialer;
use super::late_nodes;
use super::own_nodes::OwnNodes;
use super::session::Session;
use super::settings::{Settings, USUAL_LEASE};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::lease::SessionLease;
use crate::base::sync::lock;
use crate::base::timeout::{OPENING, within};
use crate::store::{Context, Event};

pub(super) struct SessionManager {
    shared: Arc<Shared>,
    /// Held while one call waits for a connection. It is fair, so calls keep their order.
    opening: tokio::sync::Mutex<JoinSet<Result<Arc<Session>>>>,
}

struct Shared {
    settings: Arc<Settings>,
    context: Arc<Context>,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    /// The latest session's.
    terms: SessionLease,
    /// The timeout that a new session asks for.
    asked: Duration,
    own: Arc<Mutex<OwnNodes>>,
}

enum Phase {
    NoSession,
    Connected(Arc<Session>),
    Disconnected { session: SessionInfo, since: Moment },
    Closed,
}

impl SessionManager {
    pub(super) fn new(settings: Settings, context: Context) -> Self {
        let terms = SessionLease { timeout: context.lease, slack: Duration::ZERO };
        let state = Mutex::new(State {
            phase: Phase::NoSession,
            terms,
            asked: context.lease,
            own: Arc::default(),
        });
        let shared = Shared { settings: Arc::new(settings), context: Arc::new(context), state };
        Self { shared: Arc::new(shared), opening: tokio::sync::Mutex::default() }
    }

    pub(super) fn terms(&self) -> SessionLease {
        lock(&self.shared.state).terms
    }

    /// A session that was connected a moment ago.
    pub(super) async fn session(&self) -> Result<Arc<Session>> {
        if let Some(session) = self.shared.connected()? {
            return Ok(session);
        }
        let mut task = self.opening.lock().await;
        // An outcome that nobody waited for is out of date.
        task.try_join_next();
        if task.is_empty() {
            if let Some(session) = self.shared.connected()? {
                return Ok(session);
            }
            task.spawn(within(OPENING, self.shared.clone().connect()));
        }
        task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(Error::closed()))
    }

    /// Waits until the server has closed the session.
    pub(super) async fn close(&self) {
        let closed = self.shared.close().map(|session| session.lost());
        // First, since an outcome that nobody waited for would keep the session open.
        self.opening.lock().await.shutdown().await;
        if let Some(closed) = closed {
            closed.await;
        }
    }
}

impl Drop for SessionManager {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Shared {
    /// It also notes a connection that has been lost.
    fn connected(&self) -> Result<Option<Arc<Session>>> {
        let mut state = lock(&self.state);
        let session = match &state.phase {
            Phase::Connected(session) if session.is_up() => return Ok(Some(session.clone())),
            Phase::Connected(session) => session.zk.session().clone(),
            Phase::NoSession | Phase::Disconnected { .. } => return Ok(None),
            Phase::Closed => return Err(Error::closed()),
        };
        state.phase = Phase::Disconnected { session, since: now() };
        lock(&state.own).unwatch_all();
        // The calls that follow connect again, and set the watches anew.
        self.context.events.send(Event::Reconnected);
        Ok(None)
    }

    fn close(&self) -> Option<Arc<Session>> {
        let phase = std::mem::replace(&mut lock(&self.state).phase, Phase::Closed);
        let Phase::Connected(session) = phase else { return None };
        session.stop();
        Some(session)
    }

    async fn connect(self: Arc<Self>) -> Result<Arc<Session>> {
        if let Some(session) = self.resume().await? {
            return self.adopt(session);
        }
        let asked = lock(&self.state).asked;
        let dialer = Dialer::new(&self.settings, asked).await?;
        let connection = dialer.open().await?;
        connection.close_on_drop();
        let session = self.start(connection).await?;
        if session.stands_alone() {
            dialer.check_one_server().await?;
        }
        let given = session.terms.timeout;
        if given.as_millis() != asked.as_millis() && asked != USUAL_LEASE {
            tracing::warn!(?asked, ?given, "the ZooKeeper server changed the lease");
        }
        self.adopt(session)
    }

    /// `None` if there is no session to go on with. Its tickets have then been reported gone.
    async fn resume(&self) -> Result<Option<Session>> {
        let (session, terms, is_wanted) = {
            let state = lock(&self.state);
            let Phase::Disconnected { session, since } = &state.phase else { return Ok(None) };
            // A server that has lost its data refuses the session without a word.
            let is_overdue = now().since(*since) > state.terms.timeout * 3 / 2;
            (session.clone(), state.terms, !is_overdue && !lock(&state.own).is_empty())
        };
        let resumed = match is_wanted {
            true => Dialer::new(&self.settings, terms.timeout).await?.resume(&session).await?,
            false => None,
        };
        let Some(connection) = resumed else {
            self.end_session();
            return Ok(None);
        };
        let given = connection.zk.session_timeout();
        if given < terms.timeout {
            let lease = terms.timeout;
            tracing::warn!(?lease, ?given, "a ZooKeeper server shortens the lease: locks are lost");
            lock(&self.state).asked = given;
            self.end_session();
            // Closing the session at once would admit rivals before its holders have stopped.
            tokio::spawn(async move {
                sleep(given).await;
                connection.close_on_drop();
            });
            return Ok(None);
        }
        let session = self.start(connection).await?;
        // The guards that are out were counted by the old terms.
        if !terms.slack.is_zero() || session.stands_alone() {
            return Ok(Some(session));
        }
        self.end_session();
        Ok(None)
    }

    async fn start(&self, connection: Connection) -> Result<Session> {
        let own = lock(&self.state).own.clone();
        Session::start(connection, self.settings.clone(), self.context.clone(), own).await
    }

    fn end_session(&self) {
        let mut state = lock(&self.state);
        if let Phase::Closed = state.phase {
            return;
        }
        let (gone, next) = lock(&state.own).end();
        if !gone.is_empty() {
            tracing::warn!(tickets = gone.len(), "the ZooKeeper session is over");
        }
        gone.into_iter().for_each(|id| self.context.events.send(Event::Gone(id)));
        (state.phase, state.own) = (Phase::NoSession, Arc::new(Mutex::new(next)));
    }

    fn adopt(self: &Arc<Self>, session: Session) -> Result<Arc<Session>> {
        session.close_on_drop();
        let (session, mut state) = (Arc::new(session), lock(&self.state));
        if let Phase::Closed = state.phase {
            return Err(Error::closed());
        }
        (state.phase, state.terms) = (Phase::Connected(session.clone()), session.terms);
        session.spawn(session.clone().send_heartbeats());
        late_nodes::resume(&session);
        let (lost, shared) = (session.lost(), Arc::downgrade(self));
        tokio::spawn(async move {
            lost.await;
            drop(shared.upgrade().map(|shared| shared.connected()));
        });
        Ok(session)
    }
}
