//! One ZooKeeper session, and the proof that it lives.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use zookeeper_client::{self as zk, CreateMode, CreateOptions, MultiWriteError, SessionState};

use super::directories::Directories;
use super::failure::{Explain, translate};
use super::heartbeats::Relay;
use super::listing::Listing;
use super::own_nodes::Roster;
use super::server_clock::ServerClock;
use super::settings::Settings;
use super::{dial, layout, nodelay, reconnect};
use crate::base::clock::{Clock, Moment};
use crate::base::error::{Error, Result};
use crate::base::lease;
use crate::base::sync::lock;
use crate::base::ticket::Ticket;
use crate::store::{Context, Event};

/// After a reconnect the transport sets its watches again in packets of 128 KiB, and takes the
/// reply to a second packet for a fault. So the watched paths must fit in one.
const WATCHED_BYTES: usize = 120 * 1024;

pub(super) struct Session {
    pub zk: zk::Client,
    pub settings: Arc<Settings>,
    pub context: Arc<Context>,
    pub terms: lease::SessionLease,
    /// False from a lost connection until a server has confirmed `terms`. See [`reconnect`].
    pub timeout_confirmed: watch::Sender<bool>,
    /// What the session that follows this one asks for.
    pub next_timeout: Mutex<Duration>,
    pub roster: Mutex<Roster>,
    pub directories: Directories,
    pub server_clock: ServerClock,
    /// A permit for each byte of a watched path.
    pub watch_room: Semaphore,
    /// `None` on a server that stands alone, which hears every request itself.
    relay: Option<watch::Sender<Relay>>,
    ended: watch::Sender<bool>,
}

impl Session {
    /// The session runs tasks until [`end`](Self::end) is called.
    pub(super) async fn open(
        settings: &Arc<Settings>,
        context: &Arc<Context>,
        lease: Duration,
    ) -> Result<Arc<Self>> {
        let opened = now();
        let zk = dial::session(settings, lease).await?;
        let states = zk.state_watcher();
        let (root, members, ()) =
            tokio::join!(check_root(&zk), zk.get_config(), nodelay::set(settings));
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
        let timeout = zk.session_timeout();
        let alone = members.is_ok_and(|(members, _)| members.is_empty());
        if alone {
            dial::check_one_server(settings).await?;
        }
        let relay = (!alone).then(|| Relay::new(timeout, opened));
        let slack = relay.as_ref().map_or(Duration::ZERO, Relay::slack);
        let session = Arc::new(Self {
            zk,
            settings: settings.clone(),
            context: context.clone(),
            terms: lease::SessionLease { timeout, slack },
            timeout_confirmed: watch::Sender::new(true),
            next_timeout: Mutex::new(lease),
            roster: Mutex::default(),
            directories: Directories::default(),
            server_clock: ServerClock::default(),
            watch_room: Semaphore::new(WATCHED_BYTES),
            relay: relay.map(watch::Sender::new),
            ended: watch::Sender::new(false),
        });
        session.spawn(reconnect::follow(session.clone(), states));
        session.spawn(session.clone().beat());
        Ok(session)
    }

    /// Stops its tasks, and reports its tickets gone.
    pub(super) fn end(&self) {
        self.ended.send_replace(true);
        for id in lock(&self.roster).clear() {
            self.context.events.send(Event::Gone(id));
        }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut ended = self.ended.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = ended.wait_for(|ended| *ended) => {}
                () = task => {}
            }
        });
    }

    pub(super) fn is_connected(&self) -> bool {
        self.zk.state() == SessionState::SyncConnected && !self.has_ended()
    }

    pub(super) fn has_ended(&self) -> bool {
        *self.ended.borrow()
    }

    pub(super) fn stands_alone(&self) -> bool {
        self.relay.is_none()
    }

    /// Waits until it is connected, or answers `false` once it never will be.
    pub(super) async fn reconnected(&self) -> bool {
        let mut state = self.zk.state_watcher();
        while state.state() == SessionState::Disconnected {
            state.changed().await;
        }
        !self.zk.state().is_terminated() && !self.has_ended()
    }

    pub(super) fn mode(&self, mode: CreateMode) -> CreateOptions<'static> {
        mode.with_acls(self.settings.acls)
    }

    /// The data of a ticket's node.
    pub(super) fn describe(&self, ticket: &Ticket) -> String {
        layout::with_lease(&self.context.identity.describe(ticket), self.terms.timeout)
    }

    /// Sends a write that changes nothing. Its reply proves that a quorum still has the session,
    /// and the reads that are sent after it see every earlier write. `sync` proves neither, since
    /// a deposed leader answers it.
    pub(super) fn pulse(&self) -> impl Future<Output = Result<()>> {
        let reply = check_root(&self.zk);
        async { reply.await.map(drop).explain("check", "/") }
    }

    /// Makes sure that a lease can be counted from `start`, given that a write sent since then
    /// has been acknowledged. That is so at once, except after a reconnect or missed heartbeats.
    pub(super) async fn confirm_lease(&self, start: Moment) -> Result<()> {
        let (mut confirmed, mut ended) =
            (self.timeout_confirmed.subscribe(), self.ended.subscribe());
        tokio::select! {
            biased;
            _ = confirmed.wait_for(|confirmed| *confirmed) => {}
            _ = ended.wait_for(|ended| *ended) => {
                return Err(Error::unreachable("the ZooKeeper session is over"));
            }
        }
        let Some(relay) = &self.relay else { return Ok(()) };
        if relay.borrow().vouches(start, start) {
            return Ok(());
        }
        let mut beats = relay.subscribe();
        // It cannot fail while `self` has the sender.
        let _ = beats.wait_for(|relay| relay.vouches(now(), start)).await;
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

    async fn beat(self: Arc<Self>) {
        let Some(relay) = &self.relay else { return };
        let interval = relay.borrow().beat_interval();
        loop {
            let (sent, pause) = (now(), tokio::time::sleep(interval));
            if self.zk.sync("/").await.is_ok() {
                relay.send_modify(|relay| relay.beat(sent, now()));
            }
            pause.await;
        }
    }
}

pub(super) fn now() -> Moment {
    Clock::System.now()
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
