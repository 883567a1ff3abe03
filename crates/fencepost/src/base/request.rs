//! What a caller asks for. It goes unchanged from a face to the driver, which makes its tickets.

use std::time::Duration;

use super::error::{Error, Result};
use super::name::Name;
use super::ticket::{Kind, Ticket, TicketId};

const MAX_LABEL_BYTES: usize = 1024;
/// Each permit is a ticket, and they all travel in one batch.
const MAX_PERMITS: u32 = 100;

#[derive(Clone, Debug)]
pub(crate) struct LockRequest {
    pub name: Name,
    pub kind: Kind,
    /// How many tickets it takes, all or none. Only a semaphore's may be more than one.
    pub permits: u32,
    pub label: Option<Box<str>>,
    pub expire_after: Option<Duration>,
    /// Whether it may queue beside permits that have another limit.
    pub other_limits: bool,
    /// It is refused if this many of the client's requests wait for the name. With zero, it is
    /// sent, but does not wait.
    pub max_waiters: usize,
}

impl LockRequest {
    pub(crate) fn new(name: Name, kind: Kind) -> Self {
        Self {
            name,
            kind,
            permits: 1,
            label: None,
            expire_after: None,
            other_limits: false,
            max_waiters: usize::MAX,
        }
    }

    pub(crate) fn waits(&self) -> bool {
        self.max_waiters > 0
    }

    pub(crate) fn check(&self) -> Result<()> {
        let limit = if let Kind::Permit(limit) = self.kind { limit.get() } else { 1 };
        let (permits, label) = (self.permits, self.label.as_deref().map_or(0, str::len));
        Err(Error::invalid(if label > MAX_LABEL_BYTES {
            format!("the label is too long: {label} bytes, and the limit is {MAX_LABEL_BYTES}")
        } else if self.expire_after == Some(Duration::ZERO) {
            "expire_after is zero, so the lock could never be held".to_owned()
        } else if !(1..=MAX_PERMITS).contains(&permits) {
            format!("one call takes 1 to {MAX_PERMITS} permits, not {permits}")
        } else if permits > limit {
            format!("{permits} permits can never be had from a semaphore of {limit}")
        } else {
            return Ok(());
        }))
    }

    /// The first of its tickets. The others follow by [`Ticket::run_of`].
    pub(crate) fn ticket(&self, id: TicketId, lease: Duration) -> Ticket {
        let Self { name, kind, label, other_limits, .. } = self.clone();
        Ticket { id, name, kind, lease, label, other_limits }
    }
}
