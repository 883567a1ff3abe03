//! Joining a queue: a node and a listing, sent together.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use zookeeper_client::{self as zk, CreateMode};

use super::directories::{ATTEMPTS, Groundwork};
use super::failure::Explain;
use super::listing::Listing;
use super::own_nodes::{Node, Place, Stage};
use super::session::{Session, now};
use super::{late_nodes, layout, waiting};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::lease;
use crate::base::sync::lock;
use crate::base::ticket::{Kind, Ticket};
use crate::base::token::Token;
use crate::store::Standing;

/// The server's counter repeats or turns negative at 2³¹, and order is lost. Refused nodes count
/// too, so the refusals start well before that.
const LAST_NUMBER: u32 = 2_000_000_000;

/// As many paths as fit in one request, however long they are.
const CHECKED_PERMITS: usize = 256;

/// A node that has been created.
struct Created {
    path: String,
    number: i64,
    czxid: i64,
    /// `None` if the ticket cannot hold yet anyway.
    listing: Option<Result<Listing>>,
}

/// Where a ticket stands, as far as the session has heard.
pub(super) fn standing(session: &Session, place: Option<Place>) -> Result<Standing> {
    let Some(Place::Known(node)) = place else { return Ok(Standing::Gone) };
    Ok(match node.stage {
        Stage::Waiting => {
            Standing::Waiting { recheck: lease::recheck(session.terms.timeout, None), place: None }
        }
        Stage::Held | Stage::Downgrading | Stage::Downgraded => Standing::Held(node.token),
        Stage::Failed(error) => return Err(error),
    })
}

/// The ticket is `Unsure` until this has an answer, so it may fail or be dropped at any point.
pub(super) async fn join(
    session: &Arc<Session>,
    ticket: &Arc<Ticket>,
    wait: bool,
) -> Result<Standing> {
    layout::check(&ticket.name)?;
    let (start, directory) = (now(), layout::directory(&ticket.name));
    let earlier = lock(&session.roster).place(ticket.id);
    let mut found = match earlier {
        Some(Place::Known(_)) => return standing(session, earlier),
        Some(Place::Unsure) => find(session, ticket, &directory).await?,
        None if lock(&session.roster).is_spent(ticket.id) => return Ok(Standing::Gone),
        None => None,
    };
    for attempt in 0..ATTEMPTS {
        lock(&session.roster).attempt(ticket, &session.settings.chroot)?;
        let created = match found.take() {
            Some(found) => Ok(Some(found)),
            None => create(session, ticket, &directory, wait, attempt).await,
        };
        let created = match created {
            Ok(Some(created)) => created,
            Ok(None) => continue,
            Err(error) if error.is_outage() => return Err(error),
            Err(error) => {
                lock(&session.roster).forget(ticket);
                return Err(error);
            }
        };
        let number = u32::try_from(created.number).ok().filter(|number| *number <= LAST_NUMBER);
        let (Some(number), Some(token)) = (number, Token::new(created.czxid)) else {
            withdraw(session, ticket, &created.path).await?;
            restart_numbers(session, ticket, &directory).await?;
            continue;
        };
        let listing = created.listing.map(|listing| check_limits(listing?, ticket));
        let mut listing = match listing.transpose() {
            Err(error) if error.is_outage() => return Err(error),
            Err(error) => return withdraw(session, ticket, &created.path).await.and(Err(error)),
            Ok(listing) => listing.unwrap_or_default(),
        };
        if !wait {
            match hold_or_withdraw(session, ticket, &created.path, listing).await? {
                Some(holding) => listing = holding,
                None => return Ok(Standing::Busy),
            }
        }
        session.confirm_lease(start).await?;
        // It was replaced just as this call began, and takes the node along when it closes.
        if session.has_ended() {
            return Ok(Standing::Gone);
        }
        return standing(session, Some(enrol(session, ticket, (number, token), listing)));
    }
    Err(Error::unreachable(format_args!("{directory:?} keeps being removed")))
}

/// Looks for the node of an attempt whose reply was lost.
///
/// A session's requests are taken in order, and the leader refuses most that a server forwards
/// after the session has moved on. [`late_nodes`] covers for the rest.
pub(super) async fn locate(
    session: &Arc<Session>,
    ticket: &Ticket,
    directory: &str,
) -> Result<Option<String>> {
    let (pulse, children) = tokio::join!(session.pulse(), session.zk.list_children(directory));
    pulse?;
    let children = children.if_there("list", directory)?.unwrap_or_default();
    let own = children.iter().find(|child| layout::belongs_to(child, ticket.id));
    if own.is_none() && !ticket.id.is_revoked() {
        session.spawn(late_nodes::remove(session.clone(), ticket.clone()));
    }
    Ok(own.map(|own| format!("{directory}/{own}")))
}

async fn find(session: &Arc<Session>, ticket: &Ticket, directory: &str) -> Result<Option<Created>> {
    let Some(path) = locate(session, ticket, directory).await? else { return Ok(None) };
    let (stat, listing) = tokio::join!(session.zk.check_stat(&path), session.list(directory));
    let (stat, listing) = (stat.explain("read", &path)?, Some(listing));
    let number = path.strip_prefix(&layout::stem(ticket)).and_then(|digits| digits.parse().ok());
    Ok(stat.map(|stat| Created { path, number: number.unwrap_or(-1), czxid: stat.czxid, listing }))
}

/// `None` if the directory was missing.
async fn create(
    session: &Session,
    ticket: &Ticket,
    directory: &str,
    wait: bool,
    attempt: usize,
) -> Result<Option<Created>> {
    // Behind our own waiters the line's task lists the queue, once for all who have joined since.
    let must_wait =
        wait && ticket.kind.is_exclusive() && lock(&session.roster).has_line(&ticket.name);
    let (stem, description) = (layout::stem(ticket), session.describe(ticket));
    let groundwork = Groundwork::for_attempt(session, directory, attempt);
    let mode = session.mode(CreateMode::EphemeralSequential);
    let node = session.zk.create(&stem, description.as_bytes(), &mode);
    let listing = OptionFuture::from((!must_wait).then(|| session.list(directory)));
    let Some((stat, number)) = node.await.if_there("create a node in", directory)? else {
        return groundwork.check().await.map(|()| None);
    };
    session.server_clock.saw(stat.ctime);
    let (path, listing) = (format!("{stem}{number}"), listing.await);
    Ok(Some(Created { path, number: number.into_i64(), czxid: stat.czxid, listing }))
}

/// Of two semaphores that disagree on the limit, the later one fails.
fn check_limits(listing: Listing, ticket: &Ticket) -> Result<Listing> {
    for ahead in listing.iter().take_while(|contender| contender.id != Some(ticket.id)) {
        ticket.check_beside(ahead.kind)?;
    }
    Ok(listing)
}

/// For a ticket that does not wait. Gives the listing in which it holds, if it comes to hold.
///
/// Its node turns away those who come after it. So it withdraws only in a transaction which checks
/// that the holders are still there. Otherwise all could be told that a free lock is busy.
async fn hold_or_withdraw(
    session: &Session,
    ticket: &Ticket,
    path: &str,
    mut listing: Listing,
) -> Result<Option<Listing>> {
    let directory = layout::directory(&ticket.name);
    // Any holder's leaving frees a permit.
    let checked = if let Kind::Permit(_) = ticket.kind { CHECKED_PERMITS } else { 1 };
    for _ in 0..ATTEMPTS {
        if listing.holds(ticket.id) || listing.find(ticket.id).is_none() {
            break;
        }
        let withdrawal = async {
            let mut writer = session.zk.new_multi_writer();
            for holder in listing.iter().take(listing.holders().min(checked)) {
                writer.add_check_version(&format!("{directory}/{}", holder.node), -1)?;
            }
            writer.add_delete(path, None)?;
            Ok::<_, zk::Error>(writer.commit().await?)
        };
        match withdrawal.await.if_there("delete", path) {
            Ok(Some(_)) => {
                lock(&session.roster).forget(ticket);
                return Ok(None);
            }
            Ok(None) => listing = session.list(&directory).await?,
            Err(error) if error.is_outage() => return Err(error),
            // A holder's node may be closed to us.
            Err(_) => break,
        }
    }
    if listing.holds(ticket.id) {
        return Ok(Some(listing));
    }
    withdraw(session, ticket, path).await.map(|()| None)
}

async fn withdraw(session: &Session, ticket: &Ticket, path: &str) -> Result<()> {
    session.zk.delete(path, None).await.if_there("delete", path)?;
    lock(&session.roster).forget(ticket);
    Ok(())
}

/// Removing a directory restarts its numbers. One that is named by a path may be the
/// application's own node, so that is left to an operator.
async fn restart_numbers(session: &Session, ticket: &Ticket, directory: &str) -> Result<()> {
    let problem = format!("the sequence numbers of {directory:?} are about to overflow");
    if layout::is_path(&ticket.name) {
        let remedy = "stop its users and delete that node, which restarts them";
        return Err(Error::new(ErrorKind::Store, format!("{problem}: {remedy}")));
    }
    let removed = session.zk.delete(directory, None).await.if_there("delete", directory);
    removed.map(drop).map_err(|_| {
        Error::unreachable(format_args!("{problem}, and restart once its queue has drained"))
    })
}

/// Records the ticket as a holder, or puts it in line.
fn enrol(
    session: &Arc<Session>,
    ticket: &Arc<Ticket>,
    (number, token): (u32, Token),
    listing: Listing,
) -> Place {
    let holds = listing.holds(ticket.id);
    let stage = if holds { Stage::Held } else { Stage::Waiting };
    let contended = !holds || listing.iter().len() > 1;
    let place = Place::Known(Node { number, token, stage, contended });
    let mut roster = lock(&session.roster);
    roster.set(ticket, place.clone());
    if holds {
        waiting::announce_grant(session, ticket, &listing);
    } else if let Some(changed) = roster.enqueue(ticket, token) {
        session.spawn(waiting::serve(session.clone(), ticket.name.clone(), listing, changed));
    }
    place
}
