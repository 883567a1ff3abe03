//! Tickets, and the rule that says which of a queue's tickets hold.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::Error;
use crate::base::name::Name;
use crate::base::status::{Mode, Participant};
use crate::base::token::Token;

/// Names one ticket for good. The client chooses it, so that a lost reply can be settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TicketId {
    /// Random, and the same for all tickets of one client.
    pub client: u64,
    pub serial: u64,
}

/// 32 hexadecimal digits, of which the first 16 name the client.
impl fmt::Display for TicketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.client, self.serial)
    }
}

impl TicketId {
    /// No client counts this far, so the bit is free to mark a ticket that was revoked.
    const REVOKED: u64 = 1 << 63;
    /// Likewise for a ticket that no client renews, and that outlives the one that took it.
    const DETACHED: u64 = 1 << 62;

    /// An id that belongs to no client. `random` keeps it apart from every other.
    pub(crate) fn detached(random: u64) -> Self {
        Self { client: random, serial: Self::DETACHED }
    }

    /// The id that comes so many after this one.
    pub(crate) fn plus(self, count: usize) -> Self {
        Self { serial: self.serial.wrapping_add(count as u64), ..self }
    }

    /// The id under which a revoked ticket keeps its place. Nobody renews it.
    pub(crate) fn revoked(self) -> Self {
        Self { serial: self.serial | Self::REVOKED, ..self }
    }

    pub(crate) fn is_revoked(self) -> bool {
        self == self.revoked()
    }

    /// The inverse of `Display`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; 16];
        hex::decode_to_slice(text, &mut bytes).ok()?;
        let both = u128::from_be_bytes(bytes);
        Some(Self { client: (both >> 64) as u64, serial: both as u64 })
    }
}

/// What a ticket asks for.
///
/// `Mutex` and `Write` follow the same rule. They differ because Redisson and Curator lay the
/// two out differently, and only `Write` can become `Read`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Mutex,
    Write,
    Read,
    /// One permit of so many.
    Permit(NonZeroU32),
}

impl Kind {
    pub(crate) fn is_exclusive(self) -> bool {
        matches!(self, Self::Mutex | Self::Write)
    }
}

impl Mode {
    pub(crate) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Mutex | Kind::Write => Self::Exclusive,
            Kind::Read => Self::Shared,
            Kind::Permit(_) => Self::Permit,
        }
    }
}

impl Participant {
    /// One of our own tickets, of which only the kind is known so far.
    pub(crate) fn of(kind: Kind, handle: impl Into<Vec<u8>>) -> Self {
        let limit = if let Kind::Permit(limit) = kind { Some(limit.get()) } else { None };
        Self { limit, ..Self::new(Mode::of(kind), handle) }
    }
}

/// One place in the queue of one name.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    pub id: TicketId,
    pub name: Name,
    /// As it joined: a downgrade does not change it here.
    pub kind: Kind,
    /// How long the store keeps it after the join, unless it is renewed.
    pub lease: Duration,
    pub label: Option<Box<str>>,
    /// Whether it may queue beside permits that have another limit.
    pub other_limits: bool,
}

/// Tickets that hold, and that no client renews.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Detached {
    /// The first one's.
    pub id: TicketId,
    pub tokens: Box<[Token]>,
}

impl Ticket {
    /// This ticket and those for the further permits of its request, whose ids follow its own.
    pub(crate) fn run_of(self, count: usize) -> impl Iterator<Item = Arc<Self>> {
        let copies = std::iter::repeat_n(self, count).enumerate();
        copies.map(|(index, ticket)| Arc::new(Self { id: ticket.id.plus(index), ..ticket }))
    }

    /// Refuses to queue beside a ticket that has another limit for the same semaphore.
    pub(crate) fn check_beside(&self, other: Kind) -> Result<(), Error> {
        match (self.kind, other) {
            (Kind::Permit(ours), Kind::Permit(theirs)) if ours != theirs && !self.other_limits => {
                Err(Error::invalid(format!(
                    "semaphore {} is in use with a limit of {theirs}, not {ours}",
                    self.name
                )))
            }
            _ => Ok(()),
        }
    }
}

/// How many tickets at the front of a queue hold. Holders are always a prefix: nobody overtakes.
pub(crate) fn holding(queue: impl IntoIterator<Item = Kind>) -> usize {
    let mut queue = queue.into_iter();
    let Some(head) = queue.next() else { return 0 };
    let room = match head {
        Kind::Mutex | Kind::Write => 0,
        Kind::Read => usize::MAX,
        Kind::Permit(limit) => limit.get() as usize - 1,
    };
    1 + queue.take(room).take_while(|kind| *kind == head).count()
}

#[cfg(test)]
mod tests {
    use super::Kind::{Mutex, Read, Write};
    use super::*;

    #[test]
    fn the_front_of_the_queue_holds_as_far_as_it_is_compatible() {
        let two = Kind::Permit(NonZeroU32::new(2).unwrap());
        let cases: [(&[Kind], usize); 8] = [
            (&[], 0),
            (&[Mutex, Mutex], 1),
            (&[Write, Read], 1),
            (&[Read, Read, Write, Read], 2),
            (&[Read, Mutex], 1),
            (&[two, two, two], 2),
            (&[two, Read, two], 1),
            (&[Read, two], 1),
        ];
        for (queue, expected) in cases {
            assert_eq!(holding(queue.iter().copied()), expected, "{queue:?}");
        }
    }

    #[test]
    fn an_id_is_revoked_once_and_for_all() {
        let id = TicketId { client: 7, serial: 9 };
        assert!(!id.is_revoked() && id.revoked().is_revoked());
        assert_eq!(id.revoked().to_string(), "00000000000000078000000000000009");
    }

    #[test]
    fn an_id_survives_being_written_out() {
        let id = TicketId { client: u64::MAX - 5, serial: 9 };
        assert_eq!(TicketId::parse(&id.to_string()), Some(id));
        assert_eq!(TicketId::parse("not an id"), None);
    }
}
