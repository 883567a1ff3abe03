//! Keeps a client supplied with a session: the one that it has, or a new one if that is over.

use std::sync::{Arc, Mutex};

use zookeeper_client::SessionState;

use super::session::Session;
use super::settings::Settings;
use crate::base::error::{Error, Result};
use crate::base::lease;
use crate::base::sync::lock;
use crate::store::Context;

pub(super) struct Link {
    settings: Arc<Settings>,
    context: Arc<Context>,
    /// The latest session's terms, and the session itself unless the client is closed.
    current: Mutex<(lease::SessionLease, Option<Arc<Session>>)>,
    /// Held while one call waits for a connection. It is fair, so calls keep their order.
    mending: tokio::sync::Mutex<()>,
}

impl Link {
    pub(super) async fn open(settings: Settings, context: Context) -> Result<Self> {
        let (settings, context) = (Arc::new(settings), Arc::new(context));
        let session = Session::open(&settings, &context, context.lease).await?;
        if session.terms.timeout.as_millis() != context.lease.as_millis() {
            let (asked, given) = (context.lease, session.terms.timeout);
            tracing::warn!(?asked, ?given, "the ZooKeeper server changed the lease");
        }
        let current = Mutex::new((session.terms, Some(session)));
        Ok(Self { settings, context, current, mending: tokio::sync::Mutex::default() })
    }

    pub(super) fn terms(&self) -> lease::SessionLease {
        lock(&self.current).0
    }

    /// A session that was connected a moment ago.
    pub(super) async fn session(&self) -> Result<Arc<Session>> {
        let session = self.latest()?;
        if session.is_connected() {
            return Ok(session);
        }
        let _turn = self.mending.lock().await;
        let session = self.latest()?;
        // The transport's pauses grow long, so a session is waited for only if it has tickets.
        let has_tickets = !lock(&session.roster).is_empty();
        if session.is_connected() || (has_tickets && session.reconnected().await) {
            return Ok(session);
        }
        session.end();
        let lease = *lock(&session.next_timeout);
        let fresh = Session::open(&self.settings, &self.context, lease).await?;
        *lock(&fresh.roster) = lock(&session.roster).successor();
        match &mut *lock(&self.current) {
            (_, None) => {
                fresh.end();
                return Err(Error::closed());
            }
            current => *current = (fresh.terms, Some(fresh.clone())),
        }
        Ok(fresh)
    }

    /// The transport closes the session when the last handle on it goes.
    pub(super) async fn close(&self) {
        let Some(session) = lock(&self.current).1.take() else { return };
        let mut state = session.zk.state_watcher();
        session.end();
        drop(session);
        while state.state() == SessionState::SyncConnected {
            state.changed().await;
        }
    }

    fn latest(&self) -> Result<Arc<Session>> {
        lock(&self.current).1.clone().ok_or_else(Error::closed)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Ok(session) = self.latest() {
            session.end();
        }
    }
}
