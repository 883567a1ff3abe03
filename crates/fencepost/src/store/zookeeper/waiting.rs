//! Waiting for a turn.
//!
//! Holders are a prefix of the queue, so a client watches only for its first waiter at each lock.
//! An old listing chooses what to watch, but never grants. A grant takes one of two proofs:
//!
//! - **A fresh listing** in which the ticket's node holds.
//! - **The release marker** of the exclusive ticket that blocked it. A node's deletion proves
//!   little, as it may have been a waiter that gave up. So a holder of ours releases in a
//!   transaction that also creates and deletes a node named after it. Whoever sees that node
//!   created knows that all ahead have gone, with no round trip and however long the queue is.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use zookeeper_client::{EventType, OneshotWatcher};

use super::directories::ATTEMPTS;
use super::failure::Explain;
use super::layout::{self, Contender};
use super::listing::{Listing, Obstacle};
use super::own_nodes::{Node, NodeState};
use super::session::Session;
use crate::base::error::Result;
use crate::base::ticket::{Kind, Ticket, TicketId};
use crate::store::Event;

/// Ends when the queue has changed. It gives the holder, if its release admits the waiter.
type Change = BoxFuture<'static, Option<Contender>>;

/// Grants the tickets that hold, and watches for the first of them that does not.
pub(super) async fn poll(session: &Arc<Session>, tickets: &[Arc<Ticket>]) -> Result<()> {
    let Some(first) = tickets.first() else { return Ok(()) };
    let directory = layout::directory(&first.name);
    for _ in 0..ATTEMPTS {
        let mut nodes = tickets.iter().filter_map(|ticket| session.own().node(ticket.id));
        let Some(node) = nodes.find(|node| node.state == NodeState::Waiting) else { return Ok(()) };
        // An event may have been lost.
        let watched = session.own().blocker(node.ticket.id);
        if let Some(path) = watched
            && session.zk.check_stat(&path).await.explain("read", &path)?.is_some()
        {
            return Ok(());
        }
        let obstacle = session.own().listing(&first.name).and_then(|it| it.obstacle(node.key()));
        let blocker = match &obstacle {
            Some(Obstacle::Release(ahead) | Obstacle::Node(ahead)) => {
                Some(format!("{directory}/{}", ahead.node))
            }
            _ => None,
        };
        let change = match obstacle {
            None => None,
            Some(Obstacle::Release(holder)) => {
                watch_release(session, &directory, holder, &node).await?
            }
            Some(Obstacle::Node(ahead)) => watch_node(session, &directory, &ahead).await?,
            Some(obstacle) => watch_permits(session, &directory, &obstacle, &node).await?,
        };
        match change {
            Some(change) => {
                await_change(session, node, blocker, first.id, change);
                return Ok(());
            }
            None => grant_holders(session, &node, session.list(&directory).await?),
        }
    }
    session.context.events.send(Event::Check(first.id));
    Ok(())
}

/// Tells whoever waits behind a permit that it has been granted, by touching its node.
pub(super) fn announce_grant(session: &Session, node: &Node, listing: &Listing) {
    if matches!(node.ticket.kind, Kind::Permit(_)) && !listing.is_last(node.key()) {
        // If this is lost, the successor finds out at its next look.
        drop(session.zk.set_data(&node.path(), session.describe(&node.ticket).as_bytes(), None));
    }
}

/// Acts on a listing that was asked for just now, for `waiter`.
fn grant_holders(session: &Session, waiter: &Node, listing: Listing) {
    let mut own = session.own();
    if !listing.contains(waiter.key()) {
        own.forget(&waiter.ticket);
    }
    for holder in listing.iter().take(listing.holders()) {
        if let Some(node) = holder.id.and_then(|id| own.grant((id, holder.number))) {
            announce_grant(session, &node, &listing);
            session.context.events.send(Event::Granted(node.ticket.id, node.token));
        }
    }
    own.remember(&waiter.ticket.name, listing);
}

/// `polled` is the ticket to poll again: the node's own, or the first of its group.
fn await_change(
    session: &Arc<Session>,
    node: Node,
    blocker: Option<String>,
    polled: TicketId,
    change: Change,
) {
    let Some(unwanted) = session.own().watch(node.ticket.id, blocker) else { return };
    let shared = session.clone();
    session.spawn(async move {
        let released = tokio::select! {
            biased;
            _ = unwanted => return,
            released = change => released,
        };
        let (mut own, events) = (shared.own(), &shared.context.events);
        let Some(holder) = released else {
            own.remember(&node.ticket.name, Listing::default());
            return events.send(Event::Check(polled));
        };
        if let Some(seen) = own.listing(&node.ticket.name) {
            seen.release(&holder);
        }
        if own.grant(node.key()).is_some() {
            events.send(Event::Granted(node.ticket.id, node.token));
        }
    });
}

/// Watches the holder's node, its release marker, and the waiter's own node. Like the other
/// watches, it gives `None` if the listing that chose it is out of date.
async fn watch_release(
    session: &Session,
    directory: &str,
    holder: Contender,
    waiter: &Node,
) -> Result<Option<Change>> {
    let Some(id) = holder.id else { return Ok(None) };
    let (marker, own) = (layout::release_marker(directory, id), waiter.path());
    let (marked, evicted, gone) = tokio::join!(
        biased;
        session.zk.check_and_watch_stat(&marker),
        watch_data(session, &own),
        watch_node(session, directory, &holder)
    );
    let (_, marked) = marked.explain("watch", &marker)?;
    let (Some(evicted), Some(gone)) = (evicted?, gone?) else { return Ok(None) };
    Ok(Some(Box::pin(async move {
        let (mut marked, mut evicted) = (pin!(marked.changed()), pin!(evicted.changed()));
        // Events arrive in order, so once one is here, those before it are too.
        let event = tokio::select! {
            biased;
            event = &mut marked => event,
            _ = &mut evicted => return None,
            _ = gone => marked.now_or_never()?,
        };
        let is_released = event.event_type == EventType::NodeCreated;
        (is_released && evicted.now_or_never().is_none()).then_some(holder)
    })))
}

async fn watch_node(
    session: &Session,
    directory: &str,
    ahead: &Contender,
) -> Result<Option<Change>> {
    Ok(watch_data(session, &format!("{directory}/{}", ahead.node)).await?.map(any_event))
}

/// A grant ahead leaves no lasting trace, so the queue is read again once the watch is set.
async fn watch_permits(
    session: &Session,
    directory: &str,
    obstacle: &Obstacle,
    waiter: &Node,
) -> Result<Option<Change>> {
    let (watcher, seen) = if let Obstacle::Predecessor(ahead) = obstacle {
        let ahead = format!("{directory}/{}", ahead.node);
        let seen = async { session.list(directory).await };
        let (watcher, seen) = tokio::join!(biased; watch_data(session, &ahead), seen);
        (watcher?, seen?)
    } else {
        let reply = session.zk.get_and_watch_children(directory).await;
        let Some((children, stat, watcher)) = reply.if_there("list", directory)? else {
            return Ok(None);
        };
        (Some(watcher), Listing::of(&session.zk, directory, (children, stat)).await?)
    };
    let watcher = watcher.filter(|_| seen.obstacle(waiter.key()).as_ref() == Some(obstacle));
    Ok(watcher.map(any_event))
}

fn any_event(watcher: OneshotWatcher) -> Change {
    watcher.changed().map(|_| None).boxed()
}

async fn watch_data(session: &Session, path: &str) -> Result<Option<OneshotWatcher>> {
    let node = session.zk.get_and_watch_data(path).await.if_there("read", path)?;
    Ok(node.map(|(.., watcher)| watcher))
}
