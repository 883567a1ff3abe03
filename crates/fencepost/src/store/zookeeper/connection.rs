//! One connection to one server.
//!
//! Left to itself the transport reconnects for ever. It may then pick a server that is frozen, and
//! it tells neither when it got through nor which timeout it was given. It has no option against
//! that, so its task is run here, and only until the connection is lost.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use spawns_core::{Spawn, Task};
use tokio::sync::oneshot;
use zookeeper_client::{self as zk, Acls, CreateMode, CreateOptions, SessionState, StateWatcher};

use super::settings::Settings;
use crate::base::clock::{Clock, Moment};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::store::url::Host;

pub(super) struct Connection {
    /// A request that is made once the connection is lost is never answered: see [`Self::run`].
    pub zk: zk::Client,
    pub server: Host,
    /// The leader itself opened or resumed the session, no sooner than this.
    pub opened: Moment,
    acls: Acls<'static>,
    closes_session: Arc<AtomicBool>,
    _dropped: oneshot::Sender<()>,
}

impl Connection {
    /// Dropping it leaves the session to expire, unless [`Self::close_on_drop`] is called.
    pub(super) async fn open(
        settings: &Settings,
        connector: zk::Connector,
        server: &Host,
    ) -> Result<Self, zk::Error> {
        let (opened, endpoint, spawned) = (now(), settings.endpoint(server), Spawned::default());
        let mut connect = pin!(connector.connect(&endpoint));
        let zk = std::future::poll_fn(|context| {
            let _scope = spawns_core::enter(&spawned);
            connect.as_mut().poll(context)
        });
        let zk = zk.await?.chroot(&settings.chroot);
        let zk = zk.map_err(|_| zk::Error::BadArguments(&"the chroot is no path"))?;
        let transport = lock(&spawned.0).take().ok_or(zk::Error::ConnectionLoss)?;
        let ((_dropped, dropped), closes_session) = (oneshot::channel(), Arc::default());
        tokio::spawn(serve(transport, zk.clone(), dropped, Arc::clone(&closes_session)));
        let (server, acls) = (server.clone(), settings.acls);
        Ok(Self { zk, server, opened, acls, closes_session, _dropped })
    }

    pub(super) fn close_on_drop(&self) {
        self.closes_session.store(true, Ordering::SeqCst);
    }

    pub(super) fn is_up(&self) -> bool {
        self.zk.state() == SessionState::SyncConnected
    }

    pub(super) fn lost(&self) -> impl Future<Output = ()> + use<> {
        disconnected(self.zk.state_watcher())
    }

    /// Makes a call that ends, at the latest, with the connection.
    pub(super) async fn run<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = call => outcome,
            () = self.lost() => {
                Err(Error::unreachable(format_args!("the connection to {} was lost", self.server)))
            }
        }
    }

    pub(super) fn mode(&self, mode: CreateMode) -> CreateOptions<'static> {
        mode.with_acls(self.acls)
    }
}

pub(super) fn now() -> Moment {
    Clock::System.now()
}

/// Takes the one task that the transport spawns.
#[derive(Default)]
struct Spawned(Mutex<Option<Task>>);

impl Spawn for Spawned {
    fn spawn(&self, task: Task) {
        *lock(&self.0) = Some(task);
    }
}

/// The transport closes the session when its last handle goes, which is `zk`.
async fn serve(
    transport: Task,
    zk: zk::Client,
    mut dropped: oneshot::Receiver<()>,
    closes_session: Arc<AtomicBool>,
) {
    let mut transport = Box::into_pin(transport.future);
    let mut lost = pin!(disconnected(zk.state_watcher()));
    tokio::select! {
        biased;
        // It is kept, because a request or watch that outlives it panics.
        () = &mut lost => return drop(dropped.await),
        _ = &mut dropped => {}
        () = &mut transport => return,
    }
    if closes_session.load(Ordering::SeqCst) {
        drop(zk);
        tokio::select! {
            biased;
            () = lost => {}
            () = transport => {}
        }
    }
}

async fn disconnected(mut states: StateWatcher) {
    while states.state() == SessionState::SyncConnected {
        states.changed().await;
    }
}
