//! One look at a lock's queue, and what follows from it for a ticket.

use std::collections::VecDeque;

use futures_util::future::try_join_all;
use zookeeper_client::{self as zk, Stat};

use super::failure::Explain;
use super::layout::Contender;
use crate::base::error::Result;
use crate::base::ticket::{Kind, TicketId, holding};

/// The contenders of one directory, first in line first.
#[derive(Debug, Default)]
pub(super) struct Listing(VecDeque<Contender>);

/// What a waiter should watch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// It cannot hold before this node has gone.
    Node(Contender),
    /// It wants a permit, and cannot hold before this node has gone or has been granted one.
    Predecessor(Contender),
    /// It wants a permit and is next in line, so any holder's leaving admits it.
    AnyHolder,
}

impl Listing {
    /// From a directory's children and its stat. Only a child that may belong to a recipe which
    /// we do not know costs a request.
    pub(super) async fn of(
        zk: &zk::Client,
        directory: &str,
        (children, stat): (Vec<String>, Stat),
    ) -> Result<Self> {
        let (mut contenders, mut unmarked) = (Vec::new(), Vec::new());
        for child in &children {
            match Contender::parse(child)? {
                Some(contender) => contenders.push(contender),
                None => unmarked.extend(Contender::unmarked(child)),
            }
        }
        // The server's numbers never exceed its count of changes, as an order's or a time may.
        unmarked.retain(|it| i64::from(it.number) <= i64::from(stat.cversion) || stat.cversion < 0);
        let if_ephemeral = |contender: Contender| async move {
            let path = format!("{directory}/{}", contender.node);
            let stat = zk.check_stat(&path).await.explain("read", &path);
            // One that has just gone may have left a stand-in, which this listing lacks.
            stat.map(|stat| stat.is_none_or(|stat| stat.ephemeral_owner != 0).then_some(contender))
        };
        let ephemeral = try_join_all(unmarked.into_iter().map(if_ephemeral)).await?;
        contenders.extend(ephemeral.into_iter().flatten());
        Ok(Self::sorted(contenders))
    }

    fn sorted(mut contenders: Vec<Contender>) -> Self {
        // Curator's writer may also read, under the same number.
        contenders.sort_unstable_by_key(|it| (it.number, it.kind == Kind::Read));
        Self(contenders.into())
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &Contender> + ExactSizeIterator {
        self.0.iter()
    }

    pub(super) fn find(&self, id: TicketId) -> Option<&Contender> {
        self.iter().find(|contender| contender.id == Some(id))
    }

    pub(super) fn is_last(&self, id: TicketId) -> bool {
        self.0.back().is_some_and(|last| last.id == Some(id))
    }

    /// How many at the front hold.
    pub(super) fn holders(&self) -> usize {
        let count = holding(self.iter().map(|contender| contender.kind));
        let last = self.iter().take(count).next_back().map(|holder| holder.number);
        count + self.iter().skip(count).take_while(|twin| Some(twin.number) == last).count()
    }

    pub(super) fn holds(&self, id: TicketId) -> bool {
        self.iter().take(self.holders()).any(|holder| holder.id == Some(id))
    }

    /// `None` if the ticket holds or is not listed.
    pub(super) fn obstacle(&self, id: TicketId) -> Option<Obstacle> {
        let place = self.iter().position(|contender| contender.id == Some(id))?;
        let (kind, holders) = (self.0.get(place)?.kind, self.holders());
        if place < holders {
            return None;
        }
        let mut ahead = self.iter().take(place).rev();
        Some(match kind {
            Kind::Mutex | Kind::Write => Obstacle::Node(ahead.next()?.clone()),
            Kind::Read => Obstacle::Node(ahead.find(|it| it.kind != Kind::Read)?.clone()),
            Kind::Permit(_) => match ahead.next()? {
                nearest if nearest.kind != kind => Obstacle::Node(nearest.clone()),
                _ if place == holders => Obstacle::AnyHolder,
                nearest => Obstacle::Predecessor(nearest.clone()),
            },
        })
    }

    /// Whether another library's node is ahead of this one.
    pub(super) fn has_foreign_before(&self, node: &Contender) -> bool {
        self.iter().take_while(|it| it.number < node.number).any(|it| it.id.is_none())
    }

    /// Forgets all up to an exclusive holder that has released.
    pub(super) fn release(&mut self, holder: &Contender) {
        self.0.drain(..self.0.partition_point(|it| it.number <= holder.number));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(serial: u64) -> TicketId {
        TicketId { client: 1, serial }
    }

    fn listing_of(children: &[String]) -> Listing {
        Listing::sorted(children.iter().flat_map(|it| Contender::parse(it).unwrap()).collect())
    }

    /// What each ticket watches: a place in the queue, `*` for any holder, or `-` for nothing.
    fn watched(markers: &[&str]) -> String {
        let node = |(n, marker)| format!("fp1-{}-{marker}{n:010}", id(n));
        let mut children: Vec<_> = (0..).zip(markers).map(node).collect();
        children.reverse();
        let listing = listing_of(&children);
        let sign = |n| match listing.obstacle(id(n)) {
            None => "-".to_owned(),
            Some(Obstacle::AnyHolder) => "*".to_owned(),
            Some(Obstacle::Node(it) | Obstacle::Predecessor(it)) => it.number.to_string(),
        };
        (0..markers.len() as u64).map(sign).collect()
    }

    #[test]
    fn a_waiter_watches_the_nearest_node_that_blocks_it() {
        let (read, write) = ("__READ__", "__WRIT__");
        assert_eq!(watched(&["lock-", "lock-", "lock-"]), "-01");
        assert_eq!(watched(&[read, read, write, read, read, "lock-"]), "--1224");
        assert_eq!(watched(&["of2-", "of2-", "of2-", "of2-", read]), "--*23");
        assert_eq!(watched(&["lock-", "of2-", "of2-"]), "-01");
    }

    #[test]
    fn a_curator_writer_that_also_reads_blocks_readers() {
        let reader = format!("fp1-{}-__READ__0000000001", id(1));
        let children = [reader, "a-__READ__0000000000".into(), "b-__WRIT__0000000000".into()];
        let listing = listing_of(&children);
        assert_eq!(listing.holders(), 2);
        assert!(
            matches!(listing.obstacle(id(1)), Some(Obstacle::Node(it)) if it.kind == Kind::Write)
        );
    }
}
