//! Finds a wait that can never end, because a `fencepost` above us holds the lock.
//!
//! Each holder adds its process id and token to a variable. The store then says whether that very
//! holder is in our way, so neither another store nor a holder that has gone is mistaken for it.

use std::env;

use fencepost::{Mode, Participant, Status, Token};

pub(crate) const VARIABLE: &str = "FENCEPOST_HOLDERS";

/// What a caller asks of a lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub mode: Mode,
    pub limit: Option<u32>,
    pub permits: u32,
}

impl Demand {
    pub(crate) const EXCLUSIVE: Self = Self { mode: Mode::Exclusive, limit: None, permits: 1 };
}

/// The value of [`VARIABLE`] for a command that runs under this token.
pub(crate) fn with(token: Token) -> String {
    let ours = format!("{}:{token}", std::process::id());
    env::var(VARIABLE).map_or(ours.clone(), |above| format!("{above} {ours}"))
}

pub(crate) fn is_nested() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// The holder above us that must end before `ours` can be granted, if there is one.
pub(crate) fn obstacle(status: &Status, ours: Demand) -> Option<&Participant> {
    let listed = env::var(VARIABLE).ok()?;
    let is_listed = |one: &&Participant| {
        let entry = one.pid.zip(one.token).map(|(pid, token)| format!("{pid}:{token}"));
        entry.is_some_and(|entry| listed.split(' ').any(|above| above == entry))
    };
    let above: Vec<_> = status.holders.iter().filter(is_listed).collect();
    let outer = *above.first()?;
    // Each permit is a holder of its own.
    let is_above = |one: &&Participant| above.iter().any(|outer| is_same_process(one, outer));
    let taken = status.holders.iter().filter(is_above).count();
    let fits_beside = |Demand { mode, limit, permits }| match (outer.mode, mode, limit) {
        (Mode::Shared, Mode::Shared, _) => true,
        (Mode::Permit, Mode::Permit, Some(most)) => {
            limit == outer.limit && taken + permits as usize <= most as usize
        }
        _ => false,
    };
    // Whoever is ahead of us in line is granted first.
    let place = status.waiters.iter().position(is_us).unwrap_or(status.waiters.len());
    let ahead = status.waiters[..place].chunk_by(is_same_process).map(|tickets| Demand {
        mode: tickets[0].mode,
        limit: tickets[0].limit,
        permits: u32::try_from(tickets.len()).unwrap_or(u32::MAX),
    });
    (!ahead.chain([ours]).all(fits_beside)).then_some(outer)
}

pub(crate) fn is_us(one: &Participant) -> bool {
    one.pid == Some(std::process::id())
        && one.host.as_deref() == Some(&gethostname::gethostname().to_string_lossy())
}

fn is_same_process(one: &Participant, other: &Participant) -> bool {
    one.pid.is_some() && (one.pid, &one.host) == (other.pid, &other.host)
}
