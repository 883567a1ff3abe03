//! The time for which each guard had the right to act.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use super::Clock;
use crate::history::{Event, Grant, Id, Mode, Time};

pub(super) struct Span<'a> {
    pub grant: &'a Grant,
    /// The last deadline that it promised.
    pub promised: Time,
    /// When it was released, or its process killed. To be told of a loss is not yet to have stopped.
    given_up: Time,
    /// When an operator first set out to break it, and to break it without waiting.
    pub broken: Time,
    pub evicted: Time,
}

impl Span<'_> {
    pub(super) fn end(&self) -> Time {
        self.promised.min(self.given_up).min(self.evicted)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.end() <= self.grant.at
    }
}

pub(super) struct Spans<'a>(pub HashMap<Id, Span<'a>>);

impl<'a> Spans<'a> {
    pub(super) fn of(history: &'a [Event]) -> Self {
        let (mut spans, mut kills, mut breaks) = (HashMap::new(), HashMap::new(), HashMap::new());
        let never = Time::MAX;
        for event in history {
            match *event {
                Event::Granted(ref grant) => {
                    let (promised, given_up) = (grant.until, never);
                    let span = Span { grant, promised, given_up, broken: never, evicted: never };
                    spans.insert(grant.id, span);
                }
                Event::Extended { id, until, .. } => {
                    spans.get_mut(&id).expect("a grant comes first").promised = until;
                }
                Event::Releasing { id, at } => {
                    spans.get_mut(&id).expect("a grant comes first").given_up = at;
                }
                Event::Killed { worker, at } => drop(kills.insert(worker, at)),
                Event::Breaking { ref name, token, at, now } => {
                    let (broken, evicted) =
                        breaks.entry((name, Some(token))).or_insert((at, never));
                    *broken = at.min(*broken);
                    *evicted = if now { at.min(*evicted) } else { *evicted };
                }
                _ => {}
            }
        }
        for (Id(worker, _), span) in &mut spans {
            span.given_up = span.given_up.min(kills.get(worker).copied().unwrap_or(never));
            if let Some(times) = breaks.get(&(&span.grant.name, span.grant.token)) {
                (span.broken, span.evicted) = *times;
            }
        }
        Self(spans)
    }

    /// Each name's spans, in the order of their grants.
    pub(super) fn by_name(&self) -> BTreeMap<&str, Vec<&Span<'a>>> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for span in self.0.values() {
            by_name.entry(&*span.grant.name).or_default().push(span);
        }
        by_name.values_mut().for_each(|spans| spans.sort_by_key(|it| (it.grant.at, it.grant.id)));
        by_name
    }
}

/// Whether these holders leave room for one more in this mode.
pub(super) fn leave_room(holders: &[&Span<'_>], mode: Mode) -> bool {
    match mode {
        Mode::Exclusive => holders.is_empty(),
        Mode::Shared => holders.iter().all(|holder| holder.grant.mode == Mode::Shared),
        Mode::Permit(limit) => holders.len() < limit,
    }
}

impl fmt::Display for Span<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Grant { id, work, name, mode, token, asked, at, .. } = self.grant;
        let (asked, from, to) = (Clock(*asked), Clock(*at), Clock(self.end()));
        write!(f, "{from} to {to}: {id} holds {name}, {mode:?}, for {work:?}, asked at {asked}")?;
        if let Some(token) = token {
            write!(f, ", token {token}")?;
        }
        if self.broken != Time::MAX {
            write!(f, ", broken at {}", Clock(self.broken))?;
        }
        Ok(())
    }
}
