//! A session for as long as one connection lasts, and the proof that it lives.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::sleep;
use zookeeper_client::{self as zk, MultiWriteError};

use super::connection::{Connection, now};
use super::directories::Directories;
use super::failure::{Explain, translate};
use super::heartbeats::HeartbeatLog;
use super::listing::Listing;
use super::own_nodes::OwnNodes;
use super::server_clock::ServerClock;
use super::settings::Settings;
use super::{layout, nodelay};
use crate::base::clock::Moment;
use crate::base::error::{Error, Result};
use crate::base::lease::SessionLease;
use crate::base::sync::lock;
use crate::base::ticket::Ticket;
use crate::store::Context;

/// Enough that a slow server's answers still prove the lease, and no more for an overloaded one.
const BEATS_IN_FLIGHT: usize = 2;

pub(super) struct Session {
    connection: Connection,
    pub settings: Arc<Settings>,
    pub context: Arc<Context>,
    pub terms: SessionLease,
    pub directories: Directories,
    pub clock: ServerClock,
    /// Passed on to the connection that resumes the session.
    own: Arc<Mutex<OwnNodes>>,
    /// `None` on a server that stands alone, which hears every request itself.
    heartbeats: Option<watch::Sender<HeartbeatLog>>,
    stopped: watch::Sender<bool>,
}

impl Deref for Session {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Session {
    /// It runs tasks until its connection is lost or [`stop`](Self::stop) is called.
    pub(super) async fn start(
        connection: Connection,
        settings: Arc<Settings>,
        context: Arc<Context>,
        own: Arc<Mutex<OwnNodes>>,
    ) -> Result<Self> {
        // The first request is a write, so that no read sees less than the last connection's did.
        let (zk, sent) = (&connection.zk, now());
        let first = async { Ok(tokio::join!(biased; check_root(zk), zk.get_config())) };
        let (first, ()) =
            tokio::join!(connection.run(first), nodelay::set(&settings, &connection.server));
        let (root, members) = first?;
        match root.explain("open", &settings.chroot)? {
            Some(zk::Error::NoNode) => {
                return Err(Error::invalid(format!(
                    "the store URL's chroot {:?} does not exist: create it first",
                    settings.chroot
                )));
            }
            // A root that is closed to us may still have open nodes below it.
            Some(error) if settings.chroot != "/" => {
                return Err(translate(error, "open the chroot", &settings.chroot));
            }
            _ => {}
        }
        let alone = match members.explain("read", "/zookeeper/config") {
            Err(error) if error.is_outage() => return Err(error),
            members => members.is_ok_and(|(members, _)| members.is_empty()),
        };
        let timeout = zk.session_timeout();
        let mut log = HeartbeatLog::new(timeout, connection.opened);
        log.beat(sent, now());
        let slack = if alone { Duration::ZERO } else { log.slack() };
        Ok(Self {
            connection,
            settings,
            context,
            terms: SessionLease { timeout, slack },
            directories: Directories::default(),
            clock: ServerClock::default(),
            own,
            heartbeats: (!alone).then(|| watch::Sender::new(log)),
            stopped: watch::Sender::new(false),
        })
    }

    pub(super) fn own(&self) -> MutexGuard<'_, OwnNodes> {
        lock(&self.own)
    }

    pub(super) fn stop(&self) {
        self.stopped.send_replace(true);
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let (mut stopped, lost) = (self.stopped.subscribe(), self.lost());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = stopped.wait_for(|stopped| *stopped) => {}
                () = lost => {}
                () = task => {}
            }
        });
    }

    pub(super) fn stands_alone(&self) -> bool {
        self.heartbeats.is_none()
    }

    /// The data of a ticket's node.
    pub(super) fn describe(&self, ticket: &Ticket) -> String {
        layout::with_lease(&self.context.identity.describe(ticket), self.terms.timeout)
    }

    /// A follower passes it to the leader.
    pub(super) async fn ping(&self) -> Result<()> {
        self.zk.sync("/").await.explain("sync", "/")
    }

    /// Sends a write that changes nothing. Its reply proves that a quorum still has the session,
    /// and the reads that are sent after it see every earlier write. `sync` proves neither, since
    /// a deposed leader answers it.
    pub(super) fn pulse(&self) -> impl Future<Output = Result<()>> {
        let reply = check_root(&self.zk);
        async { reply.await.map(drop).explain("check", "/") }
    }

    /// Makes sure that a lease can be counted from `start`, given that a write sent since then
    /// has been acknowledged. That is so at once, except after slow or missed heartbeats.
    pub(super) async fn confirm_lease(&self, start: Moment) -> Result<()> {
        let Some(log) = &self.heartbeats else { return Ok(()) };
        if log.borrow().vouches(start, start) {
            return Ok(());
        }
        let mut beats = log.subscribe();
        // It cannot fail while `self` has the sender.
        let _ = beats.wait_for(|log| log.vouches(now(), start)).await;
        self.pulse().await
    }

    /// The contenders in a directory. One that does not exist has none.
    pub(super) fn list(&self, directory: &str) -> impl Future<Output = Result<Listing>> {
        let reply = self.zk.get_children(directory);
        async move {
            match reply.await.if_there("list", directory)? {
                Some(children) => Listing::of(&self.zk, directory, children).await,
                None => Ok(Listing::default()),
            }
        }
    }

    pub(super) async fn send_heartbeats(self: Arc<Self>) {
        let Some(log) = &self.heartbeats else { return };
        let interval = log.borrow().beat_interval();
        let beat = |()| {
            let (sent, reply) = (now(), self.zk.sync("/"));
            async move {
                if reply.await.is_ok() {
                    log.send_modify(|log| log.beat(sent, now()));
                }
            }
        };
        let ticks = stream::repeat(interval).then(sleep);
        ticks.map(beat).buffer_unordered(BEATS_IN_FLIGHT).collect::<()>().await;
    }
}

/// Checks the root in a transaction. One that fails is committed too, and gives `Some`.
fn check_root(zk: &zk::Client) -> impl Future<Output = Result<Option<zk::Error>, zk::Error>> {
    let mut writer = zk.new_multi_writer();
    let reply = writer.add_check_version("/", -1).map(|()| writer.commit());
    async move {
        match reply?.await {
            Ok(_) => Ok(None),
            Err(MultiWriteError::OperationFailed {
                source: source @ (zk::Error::NoNode | zk::Error::NoAuth),
                ..
            }) => Ok(Some(source)),
            Err(error) => Err(error.into()),
        }
    }
}
