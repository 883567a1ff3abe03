//! The first rows of one queue, and who holds by them.

use std::num::NonZeroU32;
use std::time::Duration;

use super::connection::Row;
use super::dialect::span;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::ticket::{Kind, TicketId, holding};
use crate::base::token::Token;

/// How many rows are read at first. More are read only if all of these hold.
pub(super) const WINDOW: usize = 16;

/// One row of `fencepost_tickets`.
#[derive(Clone, Copy, Debug)]
pub(super) struct TicketRow {
    pub id: TicketId,
    /// Its place in the queue, and its fencing token once it holds.
    pub token: Token,
    pub kind: Kind,
    /// What remains of its lease. Zero if it has expired.
    pub left: Duration,
}

impl TicketRow {
    /// What to select for [`read`](Self::read).
    pub(super) fn columns(now: &str) -> String {
        format!("client, serial, token, kind, expires - {now}")
    }

    /// Any row has one, even if the rest of it cannot be read.
    pub(super) fn id(row: &Row, first: usize) -> Result<TicketId> {
        let [client, serial] = [row.int(first)?, row.int(first + 1)?].map(i64::cast_unsigned);
        Ok(TicketId { client, serial })
    }

    pub(super) fn read(row: &Row, first: usize) -> Result<Self> {
        let int = |offset| row.int(first + offset);
        let id = Self::id(row, first)?;
        let (token, kind) = Token::new(int(2)?).zip(kind_of(int(3)?)).ok_or_else(|| {
            let (client, serial) = (id.client.cast_signed(), id.serial.cast_signed());
            let problem = format!(
                "the row of fencepost_tickets with client {client} and serial {serial} is not a \
                 ticket that this version knows: upgrade fencepost, or delete the row"
            );
            Error::new(ErrorKind::Incompatible, problem)
        })?;
        Ok(Self { id, token, kind, left: span(int(4)?) })
    }

    pub(super) fn has_expired(&self) -> bool {
        self.left.is_zero()
    }
}

/// The value of the `kind` column.
pub(super) fn code_of(kind: Kind) -> i64 {
    match kind {
        Kind::Mutex | Kind::Write => 0,
        Kind::Read => -1,
        Kind::Permit(limit) => limit.get().into(),
    }
}

fn kind_of(code: i64) -> Option<Kind> {
    match code {
        0 => Some(Kind::Mutex),
        -1 => Some(Kind::Read),
        limit => NonZeroU32::new(limit.try_into().ok()?).map(Kind::Permit),
    }
}

/// The rows of one snapshot, in order. An expired ticket counts until it is deleted, because a
/// renewal of it may be about to commit.
pub(super) struct Snapshot {
    tickets: Vec<TicketRow>,
    holding: usize,
    /// Whether more rows may follow.
    is_cut: bool,
}

impl Snapshot {
    pub(super) fn new(mut tickets: Vec<TicketRow>, window: usize) -> Self {
        tickets.sort_by_key(|ticket| ticket.token);
        let holding = holding(tickets.iter().map(|ticket| ticket.kind));
        Self { is_cut: tickets.len() >= window, tickets, holding }
    }

    pub(super) fn tickets(&self) -> &[TicketRow] {
        &self.tickets
    }

    pub(super) fn holders(&self) -> &[TicketRow] {
        &self.tickets[..self.holding]
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Whether tickets beyond these may hold too.
    pub(super) fn hides_holders(&self) -> bool {
        self.is_cut && self.holding == self.tickets.len()
    }

    /// The tickets ahead of `id`: all of them, if it is not among them.
    pub(super) fn ahead_of(&self, id: TicketId) -> &[TicketRow] {
        let place = self.tickets.iter().position(|ticket| ticket.id == id);
        &self.tickets[..place.unwrap_or(self.tickets.len())]
    }

    pub(super) fn contains(&self, id: TicketId) -> bool {
        self.ahead_of(id).len() < self.tickets.len()
    }

    /// The token with which `id` holds.
    pub(super) fn grant(&self, id: TicketId) -> Option<Token> {
        self.holders().iter().find(|ticket| ticket.id == id).map(|ticket| ticket.token)
    }

    /// Whether a ticket that joined now would hold at once.
    pub(super) fn has_room_for(&self, kind: Kind) -> bool {
        holding(self.tickets.iter().map(|ticket| ticket.kind).chain([kind])) > self.tickets.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::store::sql::connection::Cells;

    struct Numbers([i64; 5]);

    impl Cells for Numbers {
        fn int(&self, column: usize) -> Result<i64> {
            Ok(self.0[column])
        }

        fn bytes(&self, _: usize) -> Result<Vec<u8>> {
            unreachable!("a ticket is read from numbers")
        }

        fn text(&self, _: usize) -> Result<String> {
            unreachable!("a ticket is read from numbers")
        }
    }

    fn number() -> impl Strategy<Value = i64> {
        let edges = vec![i64::MIN, i64::MAX, u32::MAX.into(), 1 << 32];
        prop_oneof![4 => -2..4_i64, 1 => proptest::sample::select(edges), 1 => any::<i64>()]
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_row_is_read_whole_or_refused(row in proptest::array::uniform5(number())) {
            let [client, serial, token, kind, left] = row;
            let is_ticket = Token::new(token).is_some() && (-1..=u32::MAX.into()).contains(&kind);
            match TicketRow::read(&(Box::new(Numbers(row)) as Row), 0) {
                Ok(stored) => {
                    let id = [stored.id.client, stored.id.serial].map(u64::cast_signed);
                    assert_eq!((id, code_of(stored.kind)), ([client, serial], kind));
                    assert_eq!(Some(stored.token), Token::new(token));
                    assert_eq!((stored.has_expired(), stored.id.is_revoked()), (left <= 0, serial < 0));
                    assert_eq!(Snapshot::new(vec![stored], WINDOW).grant(stored.id), Some(stored.token));
                }
                Err(error) => assert!(!is_ticket && error.kind() == ErrorKind::Incompatible),
            }
        }
    }
}
