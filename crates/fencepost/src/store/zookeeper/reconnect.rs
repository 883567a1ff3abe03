//! What a session does when the transport has connected again.
//!
//! Each reconnect negotiates the timeout anew, and the transport tells neither the result nor the
//! server. So every server is asked what it would give, by a session that is closed at once. No
//! lease is extended before one has answered. If any gives less, the session's guards are lost.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Fuse, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use zookeeper_client::{SessionState, StateWatcher};

use super::session::{Session, now};
use super::{dial, nodelay};
use crate::base::sync::lock;
use crate::store::url::Host;

const FIRST_PAUSE: Duration = Duration::from_millis(50);

/// Runs until the session is over, and then ends it.
pub(super) async fn follow(session: Arc<Session>, mut states: StateWatcher) {
    let mut check = pin!(Fuse::terminated());
    loop {
        let state = tokio::select! {
            biased;
            state = states.changed() => state,
            shorter = &mut check => match shorter {
                Some(given) => return give_up(&session, given),
                None => continue,
            },
        };
        if state.is_terminated() {
            tracing::warn!(%state, "the ZooKeeper session is over");
            return session.end();
        }
        session.timeout_confirmed.send_replace(false);
        if state == SessionState::SyncConnected {
            // The next call opens a session whose timeout is known, which costs less than asking.
            if lock(&session.roster).is_empty() {
                return session.end();
            }
            let both = async { tokio::join!(shorter(&session), nodelay::set(&session.settings)).0 };
            check.set(both.fuse());
        }
    }
}

/// A shorter timeout than the session's, if a server gives one.
async fn shorter(session: &Session) -> Option<Duration> {
    let asked = session.settings.servers.iter().map(|server| ask(session, server));
    let mut answers: FuturesUnordered<_> = asked.collect();
    while let Some(answer) = answers.next().await {
        match answer {
            Some(given) if given < session.terms.timeout => return Some(given),
            Some(_) => drop(session.timeout_confirmed.send_replace(true)),
            None => {}
        }
    }
    None
}

/// One that stays away for a whole lease, while another answers, is not the session's server.
async fn ask(session: &Session, server: &Host) -> Option<Duration> {
    let (timeout, start, mut pause) = (session.terms.timeout, now(), FIRST_PAUSE);
    while now().since(start) < timeout || !*session.timeout_confirmed.borrow() {
        if let Some(given) = dial::timeout_at(&session.settings, server, timeout).await {
            return Some(given);
        }
        sleep(pause).await;
        pause = (pause * 2).min(timeout / 8);
    }
    None
}

fn give_up(session: &Session, given: Duration) {
    let lease = session.terms.timeout;
    tracing::warn!(?lease, ?given, "a ZooKeeper server shortens the lease, so held locks are lost");
    *lock(&session.next_timeout) = given;
    session.end();
    // Closing the session would admit rivals before its holders have had time to stop.
    let open = session.zk.clone();
    tokio::spawn(async move {
        sleep(given).await;
        drop(open);
    });
}
