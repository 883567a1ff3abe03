//! Which guards may be valid together, written from `docs/manual/guarantees.md`. It shares no code with
//! the grant rule, so that a wrong rule fails.

use crate::base::ticket::Kind;

pub(super) fn may_hold_together(kinds: &[Kind]) -> bool {
    let count = |wanted: Kind| kinds.iter().filter(|kind| **kind == wanted).count();
    kinds.iter().all(|&kind| match kind {
        Kind::Mutex | Kind::Write => kinds.len() == 1,
        Kind::Read => count(kind) == kinds.len(),
        Kind::Permit(limit) => count(kind) == kinds.len() && kinds.len() as u32 <= limit.get(),
    })
}
