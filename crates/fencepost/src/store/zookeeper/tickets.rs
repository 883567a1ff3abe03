//! The driver's requests: a batch of them goes out as one pipeline.

use std::sync::Arc;

use futures_util::future::{OptionFuture, join_all};
use zookeeper_client::{self as zk, CreateMode};

use super::failure::Explain;
use super::own_nodes::{Node, Place, Stage};
use super::session::{Session, now};
use super::{joining, layout};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::ticket::Ticket;
use crate::store::{Op, Renewal, Request, Standing};

pub(super) async fn apply(session: &Arc<Session>, batch: &[Request]) -> Vec<Result<Standing>> {
    // Leaving goes first, so that a join finds the lock as its own client has left it.
    let (leaves, others): (Vec<_>, Vec<_>) = batch.iter().partition(|it| it.op == Op::Leave);
    let others = others.into_iter().map(|Request { ticket, op, .. }| async move {
        match op {
            Op::Join { wait } => joining::join(session, ticket, *wait).await,
            Op::Move { .. } => Ok(Standing::Gone),
            Op::Downgrade => downgrade(session, ticket).await,
            // The line's task keeps a waiter's standing up to date.
            Op::Poll | Op::Leave => {
                let place = lock(&session.roster).place(ticket.id);
                joining::standing(session, place)
            }
        }
    });
    let (left, others) = tokio::join!(biased; leave_all(session, &leaves), join_all(others));
    let (mut left, mut others) = (left.into_iter(), others.into_iter());
    let answer = |it: &Request| if it.op == Op::Leave { left.next() } else { others.next() };
    batch.iter().filter_map(answer).collect()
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

async fn is_there(session: &Session, Renewal { ticket, token, .. }: &Renewal) -> Result<bool> {
    let place = lock(&session.roster).place(ticket.id);
    let Some(Place::Known(node)) = place else { return Ok(false) };
    if token.is_some_and(|token| token != node.token) {
        return Ok(false);
    }
    // In this order, a downgrade that lands in between is seen by one or the other.
    let writer = layout::node(ticket, node.number);
    let reader = || layout::downgraded_node(ticket, node.number, node.token);
    let exists = |path: String| {
        let stat = session.zk.check_stat(&path);
        async move { stat.await.explain("read", &path).map(|stat| stat.is_some()) }
    };
    let first = exists(if let Stage::Downgraded = node.stage { reader() } else { writer });
    let second = matches!(node.stage, Stage::Downgrading).then(|| exists(reader()));
    Ok(first.await? || OptionFuture::from(second).await.transpose()? == Some(true))
}

/// Tickets leave in one transaction, which costs the server little more than one of them alone.
/// If a node is missing that fails as a whole, and each goes by itself.
async fn leave_all(session: &Arc<Session>, leaves: &[&Request]) -> Vec<Result<Standing>> {
    let tickets = || leaves.iter().map(|request| &*request.ticket);
    let nodes: Vec<_> = tickets().map(|ticket| departing(session, ticket)).collect();
    let known =
        || tickets().zip(&nodes).filter_map(|(ticket, node)| Some((ticket, node.as_ref()?)));
    let worthwhile = known().count() > 1 || known().any(|(_, node)| node.contended);
    let together = if worthwhile { Some(delete_together(session, known()).await) } else { None };
    let together = &together.map(|outcome| outcome.explain("delete", "lock nodes"));
    join_all(tickets().zip(&nodes).map(|(ticket, node)| async move {
        let was_there = match (node, together) {
            (Some(_), Some(Ok(()))) => true,
            (Some(_), Some(Err(error))) if error.is_outage() => return Err(error.clone()),
            (Some(node), _) => delete(session, &path_of(ticket, node)).await?,
            (None, _) => delete_wherever(session, ticket).await?,
        };
        lock(&session.roster).forget(ticket);
        Ok(if was_there { Standing::Left } else { Standing::Gone })
    }))
    .await
}

/// Takes a ticket out of line, and gives its node if the path is certain. From here on
/// `contended` says whether it passes the baton, which only an exclusive holder may.
fn departing(session: &Session, ticket: &Ticket) -> Option<Node> {
    let mut roster = lock(&session.roster);
    roster.step_out(ticket);
    let Some(Place::Known(node)) = roster.place(ticket.id) else { return None };
    let contended = match node.stage {
        Stage::Downgrading => return None,
        Stage::Held if ticket.kind.is_exclusive() => {
            node.contended || roster.has_line(&ticket.name)
        }
        _ => false,
    };
    Some(Node { contended, ..node })
}

async fn delete_together(
    session: &Session,
    nodes: impl Iterator<Item = (&Ticket, &Node)>,
) -> Result<(), zk::Error> {
    let mut writer = session.zk.new_multi_writer();
    for (ticket, node) in nodes {
        if node.contended {
            let baton = layout::baton(&layout::directory(&ticket.name), ticket.id);
            writer.add_create(&baton, &[], &session.mode(CreateMode::Persistent))?;
            writer.add_delete(&baton, None)?;
        }
        writer.add_delete(&path_of(ticket, node), None)?;
    }
    Ok(writer.commit().await.map(drop)?)
}

/// For a ticket whose last request has an unknown outcome, or that this session never had, such
/// as the stand-in of one that was revoked.
async fn delete_wherever(session: &Arc<Session>, ticket: &Ticket) -> Result<bool> {
    if !ticket.id.is_revoked() && lock(&session.roster).place(ticket.id).is_none() {
        return Ok(false);
    }
    match joining::locate(session, ticket, &layout::directory(&ticket.name)).await {
        Ok(Some(path)) => delete(session, &path).await,
        outcome => outcome.map(|_| false),
    }
}

async fn delete(session: &Session, path: &str) -> Result<bool> {
    Ok(session.zk.delete(path, None).await.if_there("delete", path)?.is_some())
}

fn path_of(ticket: &Ticket, node: &Node) -> String {
    match node.stage {
        Stage::Downgraded => layout::downgraded_node(ticket, node.number, node.token),
        _ => layout::node(ticket, node.number),
    }
}

/// Swaps the write node for a read node of the same number, as Curator does from 5.5 on.
async fn downgrade(session: &Session, ticket: &Ticket) -> Result<Standing> {
    let place = lock(&session.roster).place(ticket.id);
    let node = match place {
        Some(Place::Known(node)) if !matches!(node.stage, Stage::Waiting | Stage::Failed(_)) => {
            node
        }
        _ => return Ok(Standing::Gone),
    };
    let reach = |stage| {
        lock(&session.roster).set(ticket, Place::Known(Node { stage, ..node.clone() }));
    };
    reach(Stage::Downgrading);
    let reader = layout::downgraded_node(ticket, node.number, node.token);
    let swap = async {
        let mut writer = session.zk.new_multi_writer();
        let description = session.describe(ticket);
        writer.add_create(&reader, description.as_bytes(), &session.mode(CreateMode::Ephemeral))?;
        writer.add_delete(&layout::node(ticket, node.number), None)?;
        match writer.commit().await.map_err(zk::Error::from) {
            // An earlier attempt went through.
            Ok(_) | Err(zk::Error::NodeExists) => Ok(()),
            Err(error) => Err(error),
        }
    };
    if swap.await.if_there("create", &reader)?.is_none() {
        return Ok(Standing::Gone);
    }
    reach(Stage::Downgraded);
    Ok(Standing::Held(node.token))
}
