//! Waiting for a turn.
//!
//! Holders are a prefix of the queue, so a client watches only for its first waiter at each lock.
//! An old listing chooses what to watch, but never grants. A grant takes one of two proofs:
//!
//! - **A fresh listing** in which the ticket holds.
//! - **The baton** of the exclusive ticket that blocked it. A node's deletion proves little, as it
//!   may have been a waiter that gave up. So a holder of ours releases in a transaction that also
//!   creates and deletes a node named after it. Whoever sees that node created knows that all
//!   ahead have gone, with no round trip and however long the queue is.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use zookeeper_client::EventType;

use super::failure::Explain;
use super::layout::{self, Contender};
use super::listing::{Listing, Obstacle};
use super::own_nodes::Stage;
use super::session::Session;
use crate::base::error::Result;
use crate::base::lease;
use crate::base::name::Name;
use crate::base::sync::lock;
use crate::base::ticket::{Kind, Ticket};
use crate::store::Event;

/// The pause after a failure, and between looks when there is no room for more watches.
const RETRY: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(500);

/// Serves the session's waiters for one lock until there are none.
pub(super) async fn serve(session: Arc<Session>, name: Name, seen: Listing, changed: Arc<Notify>) {
    let session = &*session;
    let mut watch = Watch { session, directory: layout::directory(&name), seen };
    loop {
        let Some(first) = lock(&session.roster).first_or_end(&name) else { return };
        let displaced = async {
            while lock(&session.roster).first(&name).is_some_and(|it| it.id == first.id) {
                changed.notified().await;
            }
        };
        let outcome = tokio::select! {
            biased;
            () = displaced => Ok(()),
            outcome = watch.advance(&first) => outcome,
        };
        match outcome {
            Ok(()) => {}
            Err(error) if error.is_outage() => {
                sleep(RETRY).await;
                session.reconnected().await;
            }
            Err(error) => {
                if let Some(node) = lock(&session.roster).step_out(&first) {
                    node.stage = Stage::Failed(error);
                    session.context.events.send(Event::Check(first.id));
                }
            }
        }
    }
}

/// Tells whoever waits behind a permit that it has been granted, by touching its node.
pub(super) fn announce_grant(session: &Session, ticket: &Ticket, listing: &Listing) {
    if let (Kind::Permit(_), Some(own)) = (ticket.kind, listing.find(ticket.id))
        && !listing.is_last(ticket.id)
    {
        let description = session.describe(ticket);
        // If this is lost, the successor finds out at its next look.
        drop(session.zk.set_data(&layout::node(ticket, own.number), description.as_bytes(), None));
    }
}

struct Watch<'a> {
    session: &'a Session,
    directory: String,
    seen: Listing,
}

impl Watch<'_> {
    /// Waits for one change that matters to the ticket, and acts on it.
    async fn advance(&mut self, ticket: &Ticket) -> Result<()> {
        let (session, own) = (self.session, self.seen.find(ticket.id).map(|it| self.path(it)));
        if let (Some(obstacle), Some(own)) = (self.seen.obstacle(ticket.id), own) {
            let bytes = 3 * (session.settings.chroot.len() + own.len());
            let room = session.watch_room.acquire_many(u32::try_from(bytes).unwrap_or(u32::MAX));
            if let Ok(_room) = timeout(POLL, room).await {
                match obstacle {
                    Obstacle::Node(blocker) if self.outlast(&blocker, ticket, &own).await? => {
                        self.seen.release(&blocker);
                        self.grant(ticket);
                        return Ok(());
                    }
                    Obstacle::Node(_) => {}
                    obstacle => self.await_permit(&obstacle, ticket).await?,
                }
            }
        }
        self.seen = session.list(&self.directory).await?;
        if self.seen.find(ticket.id).is_none() {
            lock(&session.roster).forget(ticket);
            session.context.events.send(Event::Gone(ticket.id));
        }
        let holders = self.seen.iter().take(self.seen.holders());
        let holders: HashSet<_> = holders.filter_map(|holder| holder.id).collect();
        let first = || lock(&session.roster).first(&ticket.name).cloned();
        while let Some(admitted) = first().filter(|first| holders.contains(&first.id)) {
            announce_grant(session, &admitted, &self.seen);
            self.grant(&admitted);
        }
        Ok(())
    }

    /// Waits until the blocker or the ticket's own node changes. Answers whether the blocker
    /// passed its baton while the ticket's node was there.
    async fn outlast(&self, blocker: &Contender, ticket: &Ticket, own: &str) -> Result<bool> {
        let (zk, ahead) = (&self.session.zk, self.path(blocker));
        // A permit needs a listing anyway, to know whether to announce its grant.
        // A blocker of another version may have passed a foreign node that it does not know.
        let takes_baton = blocker.kind.is_exclusive()
            && !matches!(ticket.kind, Kind::Permit(_))
            && !self.seen.has_foreign_before(blocker);
        let Some(holder) = blocker.id.filter(|_| takes_baton) else {
            if let Some((.., gone)) =
                zk.get_and_watch_data(&ahead).await.if_there("read", &ahead)?
            {
                self.unless_missed(gone.changed(), &ahead).await?;
            }
            return Ok(false);
        };
        let baton = layout::baton(&self.directory, holder);
        let (passed, evicted, gone) = tokio::join!(
            zk.check_and_watch_stat(&baton),
            zk.get_and_watch_data(own),
            zk.get_and_watch_data(&ahead)
        );
        let (_, passed) = passed.explain("watch", &baton)?;
        let (Some((.., evicted)), Some((.., gone))) =
            (evicted.if_there("read", own)?, gone.if_there("read", &ahead)?)
        else {
            return Ok(false);
        };
        let (mut passed, mut evicted) = (pin!(passed.changed()), pin!(evicted.changed()));
        // Events arrive in order, so once one is here, those before it are too.
        let event = tokio::select! {
            biased;
            event = &mut passed => Some(event),
            _ = &mut evicted => return Ok(false),
            outcome = self.unless_missed(gone.changed(), &ahead) => {
                outcome?;
                passed.now_or_never()
            }
        };
        Ok(event.is_some_and(|event| event.event_type == EventType::NodeCreated)
            && evicted.now_or_never().is_none())
    }

    /// Waits for a node's event, but looks now and then whether the node has gone without one.
    async fn unless_missed(&self, event: impl Future, path: &str) -> Result<()> {
        let mut event = pin!(event);
        while timeout(self.recheck(), &mut event).await.is_err()
            && self.session.zk.check_stat(path).await.explain("read", path)?.is_some()
        {}
        Ok(())
    }

    /// A grant ahead leaves no lasting trace, so the queue is read again once the watch is set.
    async fn await_permit(&mut self, obstacle: &Obstacle, ticket: &Ticket) -> Result<()> {
        let (zk, directory) = (&self.session.zk, &self.directory);
        let watched = if let Obstacle::Predecessor(ahead) = obstacle {
            let ahead = self.path(ahead);
            let (watch, seen) =
                tokio::join!(zk.get_and_watch_data(&ahead), self.session.list(directory));
            watch.if_there("read", &ahead)?.map(|(.., watcher)| (seen, watcher))
        } else {
            match zk.get_and_watch_children(directory).await.if_there("list", directory)? {
                Some((children, stat, watcher)) => {
                    Some((Listing::of(zk, directory, (children, stat)).await, watcher))
                }
                None => None,
            }
        };
        if let Some((seen, watcher)) = watched
            && seen?.obstacle(ticket.id).as_ref() == Some(obstacle)
        {
            // Either way the caller lists the queue next.
            let _ = timeout(self.recheck(), watcher.changed()).await;
        }
        Ok(())
    }

    fn grant(&self, ticket: &Ticket) {
        if let Some(node) = lock(&self.session.roster).step_out(ticket) {
            node.stage = Stage::Held;
            self.session.context.events.send(Event::Granted(ticket.id, node.token));
        }
    }

    fn recheck(&self) -> Duration {
        lease::recheck(self.session.terms.timeout, None)
    }

    fn path(&self, contender: &Contender) -> String {
        format!("{}/{}", self.directory, contender.node)
    }
}
