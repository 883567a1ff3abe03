//! Joining a queue: a node and a listing, sent together.
//!
//! Permits that are taken together are created in one transaction, so their numbers are adjacent.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use zookeeper_client::{self as zk, CreateMode, MultiWriteResult};

use super::connection::now;
use super::directories::ATTEMPTS;
use super::failure::Explain;
use super::listing::{Listing, NodeKey};
use super::own_nodes::{Node, NodeState};
use super::session::Session;
use super::{late_nodes, layout, waiting};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ticket::{Kind, Ticket};
use crate::base::token::Token;
use crate::store::Event;

/// The server's counter repeats or turns negative at 2³¹, and order is lost. Refused nodes count
/// too, so the refusals start well before that.
const LAST_NUMBER: u32 = 2_000_000_000;

/// As many paths as fit in one request, however long they are.
const CHECKED_PERMITS: usize = 256;

/// One ticket, or the permits that join as one.
pub(super) struct Join<'a> {
    session: &'a Arc<Session>,
    tickets: &'a [Arc<Ticket>],
    first: &'a Ticket,
    directory: String,
}

/// A node for each ticket.
struct Created {
    paths: Vec<String>,
    czxid: i64,
    /// `None` if they cannot hold yet anyway.
    listing: Option<Result<Listing>>,
}

impl<'a> Join<'a> {
    pub(super) fn new(session: &'a Arc<Session>, tickets: &'a [Arc<Ticket>]) -> Option<Self> {
        let first = &**tickets.first()?;
        Some(Self { session, tickets, first, directory: layout::directory(&first.name) })
    }

    /// Answers whether the lock was busy. The tickets are unsure until this has an answer, so it
    /// may fail or be dropped at any point.
    pub(super) async fn send(&self, wait: bool, is_first_waiter: bool) -> Result<bool> {
        let (session, first, start) = (self.session, self.first, now());
        layout::check(&first.name)?;
        let (is_resent, may_be_late) = {
            let own = session.own();
            if own.node(first.id).is_some() || own.is_spent(first.id) {
                return Ok(false);
            }
            (own.is_unsure(first.id), own.late.contains_key(&first.id))
        };
        // Behind our own waiters, the queue is listed later, once for all who have joined since.
        let must_wait = wait && first.kind.is_exclusive() && !is_first_waiter;
        let lists = !must_wait || is_resent || may_be_late;
        let mut found = if is_resent { self.find().await? } else { None };
        for attempt in 0..ATTEMPTS {
            session.own().attempt(self.tickets, &session.settings.chroot)?;
            let created = match found.take() {
                Some(found) => Ok(Some(found)),
                None => self.create(lists, attempt).await,
            };
            let Created { paths, czxid, listing } = match created {
                Ok(Some(created)) => created,
                Ok(None) => continue,
                Err(error) if error.is_outage() => return Err(error),
                Err(error) => return self.withdraw(&[]).await.and(Err(error)),
            };
            let (Some(keys), Some(token)) = (self.keys(&paths), Token::new(czxid)) else {
                self.withdraw(&paths).await?;
                self.restart_numbers().await?;
                continue;
            };
            let listing = match self.settle(listing, &paths, &keys, wait).await {
                Err(error) if error.is_outage() => return Err(error),
                Err(error) => return self.withdraw(&paths).await.and(Err(error)),
                Ok(None) => return Ok(true),
                Ok(Some(listing)) => listing,
            };
            session.confirm_lease(start).await?;
            self.record(&keys, token, listing, is_first_waiter);
            return Ok(false);
        }
        Err(Error::unreachable(format_args!("{:?} keeps being removed", self.directory)))
    }

    /// `None` if a number is out of range.
    fn keys(&self, paths: &[String]) -> Option<Vec<NodeKey>> {
        let key = |(ticket, path): (&Arc<Ticket>, &String)| {
            let number = path.strip_prefix(&layout::stem(ticket))?.parse().ok()?;
            (number <= LAST_NUMBER).then_some((ticket.id, number))
        };
        self.tickets.iter().zip(paths).map(key).collect()
    }

    /// The nodes of an attempt whose reply was lost, if they are all there.
    async fn find(&self) -> Result<Option<Created>> {
        let located = late_nodes::locate(self.session, self.tickets, &self.directory).await?;
        let oldest = located.into_iter().map(|paths| paths.into_iter().next());
        let Some(paths) = oldest.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let keys = self.keys(&paths).unwrap_or_default();
        if !keys.is_sorted_by(|(_, earlier), (_, later)| earlier + 1 == *later) {
            return Ok(None);
        }
        let listing = self.session.list(&self.directory);
        self.read(paths, Some(listing)).await
    }

    async fn read(
        &self,
        paths: Vec<String>,
        listing: Option<impl Future<Output = Result<Listing>>>,
    ) -> Result<Option<Created>> {
        let path = paths.first().map_or("", String::as_str);
        let stat = self.session.zk.check_stat(path).await.explain("read", path)?;
        let listing = OptionFuture::from(listing).await;
        Ok(stat.map(|stat| Created { paths, czxid: stat.czxid, listing }))
    }

    /// `None` if the directory was missing.
    async fn create(&self, lists: bool, attempt: usize) -> Result<Option<Created>> {
        let (session, directory) = (self.session, &self.directory);
        let parents = session.directories.prepare(session, directory, attempt);
        let (data, mode) =
            (session.describe(self.first), session.mode(CreateMode::EphemeralSequential));
        let list = || lists.then(|| session.list(directory));
        if let [only] = self.tickets {
            let stem = layout::stem(only);
            let (node, listing) = (session.zk.create(&stem, data.as_bytes(), &mode), list());
            if let Some((stat, number)) = node.await.if_there("create a node in", directory)? {
                session.clock.saw(stat.ctime);
                let paths = vec![format!("{stem}{number}")];
                let listing = OptionFuture::from(listing).await;
                return Ok(Some(Created { paths, czxid: stat.czxid, listing }));
            }
        } else {
            let mut writer = session.zk.new_multi_writer();
            for ticket in self.tickets {
                let added = writer.add_create(&layout::stem(ticket), data.as_bytes(), &mode);
                added.explain("create a node in", directory)?;
            }
            let (nodes, listing) = (writer.commit(), list());
            if let Some(nodes) = nodes.await.if_there("create a node in", directory)? {
                let paths = nodes.into_iter().filter_map(|node| match node {
                    MultiWriteResult::Create { path, .. } => Some(path),
                    _ => None,
                });
                // A create within a transaction gives no stat.
                return self.read(paths.collect(), listing).await;
            }
        }
        parents.check().await.map(|()| None)
    }

    /// Gives the listing by which the tickets stay, or `None` if they have withdrawn.
    async fn settle(
        &self,
        listing: Option<Result<Listing>>,
        paths: &[String],
        keys: &[NodeKey],
        wait: bool,
    ) -> Result<Option<Listing>> {
        let (Some(mut listing), Some(last)) = (listing.transpose()?, keys.last()) else {
            return Ok(Some(Listing::default()));
        };
        let spares = listing.spares(keys);
        for spare in &spares {
            let path = format!("{}/{spare}", self.directory);
            self.session.zk.delete(&path, None).await.if_there("delete", &path)?;
        }
        if !spares.is_empty() {
            listing = self.session.list(&self.directory).await?;
        }
        // Of two semaphores that disagree on the limit, the later one fails.
        for ahead in listing.iter().take_while(|ahead| ahead.number < last.1) {
            self.first.check_beside(ahead.kind)?;
        }
        if wait { Ok(Some(listing)) } else { self.hold_or_withdraw(listing, paths, *last).await }
    }

    /// For tickets that do not wait.
    ///
    /// Their nodes turn away those who come after. So they withdraw only in a transaction which
    /// checks that the holders are still there. Otherwise all could be told that a free lock is busy.
    async fn hold_or_withdraw(
        &self,
        mut listing: Listing,
        paths: &[String],
        last: NodeKey,
    ) -> Result<Option<Listing>> {
        // Any holder's leaving frees a permit.
        let checked = if let Kind::Permit(_) = self.first.kind { CHECKED_PERMITS } else { 1 };
        for _ in 0..ATTEMPTS {
            if listing.holds(last) || !listing.contains(last) {
                break;
            }
            let withdrawal = async {
                let mut writer = self.session.zk.new_multi_writer();
                for holder in listing.iter().take(listing.holders().min(checked)) {
                    writer.add_check_version(&format!("{}/{}", self.directory, holder.node), -1)?;
                }
                paths.iter().try_for_each(|path| writer.add_delete(path, None))?;
                Ok::<_, zk::Error>(writer.commit().await?)
            };
            match withdrawal.await.if_there("delete a node in", &self.directory) {
                Ok(Some(_)) => return self.withdraw(&[]).await.map(|()| None),
                Ok(None) => listing = self.session.list(&self.directory).await?,
                Err(error) if error.is_outage() => return Err(error),
                // A holder's node may be closed to us.
                Err(_) => break,
            }
        }
        if listing.holds(last) {
            return Ok(Some(listing));
        }
        self.withdraw(paths).await.map(|()| None)
    }

    /// Deletes what is left of the tickets, and forgets them.
    async fn withdraw(&self, paths: &[String]) -> Result<()> {
        for path in paths {
            self.session.zk.delete(path, None).await.if_there("delete", path)?;
        }
        self.session.own().forget_all(self.tickets);
        Ok(())
    }

    /// Removing a directory restarts its numbers. One that is named by a path may be the
    /// application's own node, so that is left to an operator.
    async fn restart_numbers(&self) -> Result<()> {
        let directory = &self.directory;
        let problem = format!("the sequence numbers of {directory:?} are about to overflow");
        if layout::is_path(&self.first.name) {
            let remedy = "stop its users and delete that node, which restarts them";
            return Err(Error::new(ErrorKind::Store, format!("{problem}: {remedy}")));
        }
        let removed = self.session.zk.delete(directory, None).await.if_there("delete", directory);
        removed.map(drop).map_err(|_| {
            Error::unreachable(format_args!("{problem}, and restart once its queue has drained"))
        })
    }

    fn record(&self, keys: &[NodeKey], token: Token, listing: Listing, is_first_waiter: bool) {
        let (mut own, mut waits) = (self.session.own(), false);
        for (ticket, &key) in self.tickets.iter().zip(keys) {
            waits = !listing.holds(key);
            let state = if waits { NodeState::Waiting } else { NodeState::Held };
            let contended = waits || listing.iter().len() > 1;
            let node = Node { ticket: ticket.clone(), number: key.1, token, state, contended };
            if !waits && keys.last() == Some(&key) {
                waiting::announce_grant(self.session, &node, &listing);
            }
            own.set(node);
        }
        if listing.iter().len() > 0 {
            own.remember(&self.first.name, listing);
        }
        // The poll sets the watches, so that the rest of this batch does not wait for them.
        if waits && is_first_waiter {
            self.session.context.events.send(Event::Check(self.first.id));
        }
    }
}
