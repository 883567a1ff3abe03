//! The driver's requests: a batch of them goes out as one pipeline.

use std::slice;
use std::sync::Arc;

use futures_util::future::{OptionFuture, join_all};
use zookeeper_client::{self as zk, CreateMode};

use super::connection::now;
use super::failure::Explain;
use super::joining::Join;
use super::own_nodes::{Node, NodeState};
use super::session::Session;
use super::{late_nodes, layout, waiting};
use crate::base::error::{Error, Result};
use crate::base::lease;
use crate::base::ticket::{Ticket, TicketId};
use crate::store::{Op, Renewal, Request, Standing};

pub(super) async fn apply(
    session: &Arc<Session>,
    batch: &[Request],
) -> Result<Vec<Result<Standing>>> {
    // Leaving goes first, so that a join finds the lock as its own client has left it.
    let (leaves, others): (Vec<_>, Vec<_>) = batch.iter().partition(|it| it.op == Op::Leave);
    let mut rest = others.into_iter();
    let groups = std::iter::from_fn(|| {
        let first = rest.next()?;
        let group = [first].into_iter().chain(rest.by_ref().take(first.group.saturating_sub(1)));
        Some(apply_group(session, first, group.map(|it| it.ticket.clone()).collect()))
    });
    let others = join_all(groups);
    // Only a first waiter's poll has something to ask, but any answer must show that the server is up.
    if batch.iter().all(|it| it.op == Op::Poll && it.first_for.is_none()) {
        session.ping().await?;
    }
    let (left, others) = tokio::join!(biased; leave_all(session, &leaves), others);
    let (mut left, mut others) = (left.into_iter(), others.into_iter().flatten());
    let answer = |it: &Request| if it.op == Op::Leave { left.next() } else { others.next() };
    Ok(batch.iter().filter_map(answer).collect())
}

/// For one ticket, or for the permits that go with the first.
async fn apply_group(
    session: &Arc<Session>,
    first: &Request,
    tickets: Vec<Arc<Ticket>>,
) -> Vec<Result<Standing>> {
    let is_first_waiter = first.first_for.is_some();
    let busy = match (first.op, Join::new(session, &tickets)) {
        (Op::Join { wait }, Some(join)) => join.send(wait, is_first_waiter).await,
        (Op::Poll, _) if is_first_waiter => waiting::poll(session, &tickets).await.map(|()| false),
        (Op::Downgrade, _) => return vec![downgrade(session, first.ticket.id).await],
        (Op::Move { .. }, _) => Err(Error::invalid(
            "a lock on ZooKeeper ends with its client's session, so it cannot be detached, \
             extended or resumed",
        )),
        _ => Ok(false),
    };
    let answer = |ticket: &Arc<Ticket>| {
        Ok(if busy.clone()? { Standing::Busy } else { standing(session, ticket.id) })
    };
    tickets.iter().map(answer).collect()
}

/// Where a ticket stands, as far as the session has heard.
fn standing(session: &Session, id: TicketId) -> Standing {
    let recheck = lease::recheck(session.terms.timeout, None);
    session.own().node(id).map_or(Standing::Gone, |node| match node.state {
        NodeState::Waiting => Standing::Waiting { recheck, place: Some(node.token) },
        _ => Standing::Held(node.token),
    })
}

/// One write renews the session, and so every ticket. The reads behind it find those that have
/// been taken away.
pub(super) async fn renew(session: &Session, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
    let start = now();
    let pulse = session.pulse();
    let there = join_all(batch.iter().map(|renewal| is_there(session, renewal)));
    let (pulse, there) = tokio::join!(pulse, there);
    pulse?;
    session.confirm_lease(start).await?;
    Ok(there)
}

async fn is_there(session: &Session, renewal: &Renewal) -> Result<bool> {
    let node = session.own().node(renewal.ticket.id);
    let Some(node) = node.filter(|node| renewal.token.is_none_or(|token| token == node.token))
    else {
        return Ok(false);
    };
    // A downgraded node is as old as the downgrade, so the wait says nothing of it.
    if let (Some(waited), NodeState::Held) = (renewal.waited, node.state) {
        let description = session.context.identity.describe_after(&node.ticket, waited);
        let data = layout::with_lease(&description, session.terms.timeout);
        drop(session.zk.set_data(&node.path(), data.as_bytes(), None));
    }
    let exists = |path: String| {
        let stat = session.zk.check_stat(&path);
        async move { stat.await.explain("read", &path).map(|stat| stat.is_some()) }
    };
    // In this order, a downgrade that lands in between is seen by one or the other.
    let first = exists(node.path());
    let second = (node.state == NodeState::Downgrading)
        .then(|| exists(Node { state: NodeState::Downgraded, ..node }.path()));
    Ok(first.await? || OptionFuture::from(second).await.transpose()? == Some(true))
}

/// Tickets leave in one transaction, which costs the server little more than one of them alone.
/// If a node is missing that fails as a whole, and each goes by itself.
async fn leave_all(session: &Arc<Session>, leaves: &[&Request]) -> Vec<Result<Standing>> {
    let tickets = || leaves.iter().map(|request| &request.ticket);
    let nodes: Vec<_> = tickets().map(|ticket| departing(session, ticket)).collect();
    let known = || nodes.iter().flatten();
    let worthwhile = known().count() > 1 || known().any(|node| node.contended);
    let together = if worthwhile { Some(delete_together(session, &nodes).await) } else { None };
    let together = &together.map(|outcome| outcome.explain("delete", "lock nodes"));
    join_all(tickets().zip(&nodes).map(|(ticket, node)| async move {
        let was_there = match (node, together) {
            (Some(_), Some(Ok(()))) => true,
            (Some(_), Some(Err(error))) if error.is_outage() => return Err(error.clone()),
            (Some(node), _) => delete(session, &node.path()).await?,
            (None, _) => delete_wherever(session, ticket).await?,
        };
        session.own().forget(ticket);
        Ok(if was_there { Standing::Left } else { Standing::Gone })
    }))
    .await
}

/// Ends a ticket's watch, and gives its node if the path is certain. From here on `contended` says
/// whether it makes a release marker.
///
/// Only an exclusive holder may. The marker is named after the ticket, so one that may have a spare
/// node may not: whoever waits behind the spare would pass those in between.
fn departing(session: &Session, ticket: &Ticket) -> Option<Node> {
    let mut own = session.own();
    own.unwatch(ticket.id);
    let node = own.node(ticket.id).filter(|node| node.state != NodeState::Downgrading)?;
    let contended = node.state == NodeState::Held
        && ticket.kind.is_exclusive()
        && !own.late.contains_key(&ticket.id)
        && (node.contended || own.listing(&ticket.name).is_some());
    Some(Node { contended, ..node })
}

async fn delete_together(session: &Session, nodes: &[Option<Node>]) -> Result<(), zk::Error> {
    let mut writer = session.zk.new_multi_writer();
    for node in nodes.iter().flatten() {
        if node.contended {
            let directory = layout::directory(&node.ticket.name);
            let marker = layout::release_marker(&directory, node.ticket.id);
            writer.add_create(&marker, &[], &session.mode(CreateMode::Persistent))?;
            writer.add_delete(&marker, None)?;
        }
        writer.add_delete(&node.path(), None)?;
    }
    Ok(writer.commit().await.map(drop)?)
}

/// For a ticket whose last request has an unknown outcome, or that this session never had, such
/// as the stand-in of one that was revoked.
async fn delete_wherever(session: &Arc<Session>, ticket: &Arc<Ticket>) -> Result<bool> {
    if !ticket.id.is_revoked() && !session.own().contains(ticket.id) {
        return Ok(false);
    }
    let (directory, mut was_there) = (layout::directory(&ticket.name), false);
    for path in late_nodes::locate(session, slice::from_ref(ticket), &directory).await?.concat() {
        was_there |= delete(session, &path).await?;
    }
    Ok(was_there)
}

async fn delete(session: &Session, path: &str) -> Result<bool> {
    Ok(session.zk.delete(path, None).await.if_there("delete", path)?.is_some())
}

/// Swaps the write node for a read node of the same number, as Curator does from 5.5 on.
async fn downgrade(session: &Session, id: TicketId) -> Result<Standing> {
    let node = session.own().node(id).filter(|node| node.state != NodeState::Waiting);
    let Some(node) = node else { return Ok(Standing::Gone) };
    let writer = Node { state: NodeState::Downgrading, ..node.clone() };
    let reader = Node { state: NodeState::Downgraded, ..node };
    session.own().set(writer.clone());
    let (path, token, data) = (reader.path(), reader.token, session.describe(&reader.ticket));
    let swap = async {
        let mut swap = session.zk.new_multi_writer();
        swap.add_create(&path, data.as_bytes(), &session.mode(CreateMode::Ephemeral))?;
        swap.add_delete(&writer.path(), None)?;
        match swap.commit().await.map_err(zk::Error::from) {
            // An earlier attempt went through.
            Ok(_) | Err(zk::Error::NodeExists) => Ok(()),
            Err(error) => Err(error),
        }
    };
    if swap.await.if_there("create", &path)?.is_none() {
        return Ok(Standing::Gone);
    }
    session.own().set(reader);
    Ok(Standing::Held(token))
}
