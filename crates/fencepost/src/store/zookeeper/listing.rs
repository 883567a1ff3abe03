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

/// A ticket and its node's number. The id alone is not enough, since a ticket may have a spare node.
pub(super) type NodeKey = (TicketId, u32);

/// What a waiter should watch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// It cannot hold before this node has gone.
    Node(Contender),
    /// The same, and the release marker of this node's ticket admits it.
    Release(Contender),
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

    fn place(&self, (id, number): NodeKey) -> Option<usize> {
        self.iter().position(|it| it.id == Some(id) && it.number == number)
    }

    pub(super) fn contains(&self, key: NodeKey) -> bool {
        self.place(key).is_some()
    }

    pub(super) fn is_last(&self, key: NodeKey) -> bool {
        self.place(key).is_some_and(|place| place + 1 == self.0.len())
    }

    /// The names of the other nodes that these tickets have.
    pub(super) fn spares(&self, keys: &[NodeKey]) -> Vec<String> {
        let is_spare = |node: &&Contender| {
            keys.iter().any(|(id, number)| node.id == Some(*id) && node.number != *number)
        };
        self.iter().filter(is_spare).map(|spare| spare.node.clone()).collect()
    }

    /// How many at the front hold.
    pub(super) fn holders(&self) -> usize {
        let count = holding(self.iter().map(|contender| contender.kind));
        let last = self.iter().take(count).next_back().map(|holder| holder.number);
        count + self.iter().skip(count).take_while(|twin| Some(twin.number) == last).count()
    }

    pub(super) fn holds(&self, key: NodeKey) -> bool {
        self.place(key).is_some_and(|place| place < self.holders())
    }

    /// `None` if the node holds or is not listed.
    pub(super) fn obstacle(&self, key: NodeKey) -> Option<Obstacle> {
        let place = self.place(key)?;
        let (kind, holders) = (self.0.get(place)?.kind, self.holders());
        if place < holders {
            return None;
        }
        let mut ahead = self.iter().take(place).rev();
        let nearest = ahead.find(|it| (kind, it.kind) != (Kind::Read, Kind::Read))?.clone();
        Some(match kind {
            // A permit needs a listing anyway, to know whether to announce its grant.
            Kind::Permit(_) if nearest.kind != kind => Obstacle::Node(nearest),
            Kind::Permit(_) if place == holders => Obstacle::AnyHolder,
            Kind::Permit(_) => Obstacle::Predecessor(nearest),
            _ if self.trusts_marker_of(&nearest) => Obstacle::Release(nearest),
            _ => Obstacle::Node(nearest),
        })
    }

    /// A holder of another version may have passed a foreign node that it does not know, or may
    /// hold by an earlier node of the same ticket.
    fn trusts_marker_of(&self, node: &Contender) -> bool {
        let mut ahead = self.iter().take_while(|it| it.number < node.number);
        node.kind.is_exclusive()
            && node.id.is_some()
            && ahead.all(|it| it.id.is_some() && it.id != node.id)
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
        let sign = |n| match listing.obstacle((id(n), n as u32)) {
            None => "-".to_owned(),
            Some(Obstacle::AnyHolder) => "*".to_owned(),
            Some(Obstacle::Node(it) | Obstacle::Release(it) | Obstacle::Predecessor(it)) => {
                it.number.to_string()
            }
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
    fn a_spare_node_neither_holds_for_its_ticket_nor_admits_by_a_marker() {
        let node = |(n, serial)| format!("fp1-{}-lock-{n:010}", id(serial));
        let children: Vec<_> = (0..).zip([1, 2, 1, 3]).map(node).collect();
        let listing = listing_of(&children);
        assert!(!listing.holds((id(1), 2)));
        assert_eq!(listing.spares(&[(id(1), 2)]), children[..1]);
        assert!(matches!(listing.obstacle((id(2), 1)), Some(Obstacle::Release(_))));
        assert!(matches!(listing.obstacle((id(3), 3)), Some(Obstacle::Node(_))));
    }

    #[test]
    fn a_curator_writer_that_also_reads_blocks_readers() {
        let reader = format!("fp1-{}-__READ__0000000001", id(1));
        let children = [reader, "a-__READ__0000000000".into(), "b-__WRIT__0000000000".into()];
        let listing = listing_of(&children);
        assert_eq!(listing.holders(), 2);
        assert!(
            matches!(listing.obstacle((id(1), 1)), Some(Obstacle::Node(it)) if it.kind == Kind::Write)
        );
    }
}
