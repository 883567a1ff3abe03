//! One name's part in a batch: what was seen of its queue, and who has to be woken.

use super::snapshot::{Snapshot, TicketRow, WINDOW};
use super::statements::Window;
use crate::base::error::Error;
use crate::base::name::Name;
use crate::base::ticket::Kind;
use crate::base::token::Token;

/// By how much a window grows when it has proved too small.
const GROWTH: usize = 16;

pub(super) struct NameBatch<'a> {
    pub name: &'a Name,
    /// The places in the batch of its requests that have no answer yet.
    pub open: Vec<usize>,
    /// The rows of the latest reply.
    pub rows: Vec<TicketRow>,
    /// Those from before the batch's writes, where permits leave.
    pub rows_before: Vec<TicketRow>,
    pub last_permit: Option<Kind>,
    /// Set if a row of the queue cannot be read.
    pub error: Option<Error>,
    pub is_settled: bool,
    window: usize,
    /// Holders with a greater token may owe their grant to this batch, and not know of it.
    wake_behind: Option<Token>,
    /// The same for readers that left, which cannot have kept other readers waiting.
    wake_behind_reader: Option<Token>,
}

impl<'a> NameBatch<'a> {
    pub(super) fn new(name: &'a Name) -> Self {
        Self {
            name,
            open: Vec::new(),
            rows: Vec::new(),
            rows_before: Vec::new(),
            last_permit: None,
            error: None,
            is_settled: false,
            window: WINDOW,
            wake_behind: None,
            wake_behind_reader: None,
        }
    }

    /// Adds a request, with a window that shows all of a semaphore's holders.
    pub(super) fn add(&mut self, place: usize, kind: Kind) {
        self.open.push(place);
        if let Kind::Permit(limit) = kind {
            self.window = self.window.max(WINDOW.saturating_add(limit.get() as usize));
        }
    }

    pub(super) fn window(&self, mark: usize) -> Window<'a> {
        Window { mark, name: self.name, rows: self.window }
    }

    pub(super) fn widen(&mut self) {
        self.window = self.window.saturating_mul(GROWTH).min(i32::MAX as usize).max(self.window);
    }

    pub(super) fn take_snapshot(&mut self) -> Snapshot {
        Snapshot::new(std::mem::take(&mut self.rows), self.window)
    }

    pub(super) fn wake_behind(&mut self, token: Token) {
        lower(&mut self.wake_behind, token);
    }

    /// Those that held in `snapshot` have been woken by whoever admitted them.
    pub(super) fn wake_behind_holders_of(&mut self, snapshot: &Snapshot) {
        self.wake_behind(snapshot.holders().last().map_or(Token::ZERO, |holder| holder.token));
    }

    pub(super) fn note_leaver(&mut self, leaver: &TicketRow) {
        match leaver.kind {
            Kind::Mutex | Kind::Write => self.wake_behind(leaver.token),
            Kind::Read => lower(&mut self.wake_behind_reader, leaver.token),
            // Permits leave at the same time, so only a look before each shows whom it admits.
            Kind::Permit(_) if self.rows_before.is_empty() => {}
            Kind::Permit(_) => {
                let earlier = Snapshot::new(std::mem::take(&mut self.rows_before), self.window);
                self.wake_behind_holders_of(&earlier);
            }
        }
    }

    /// The token behind which the holders of `snapshot` have to be woken, if any have.
    pub(super) fn admitted_behind(&self, snapshot: &Snapshot) -> Option<Token> {
        let readers_hold = snapshot.holders().first().is_some_and(|head| head.kind == Kind::Read);
        let behind_reader = self.wake_behind_reader.filter(|_| !readers_hold);
        self.wake_behind.into_iter().chain(behind_reader).min()
    }
}

fn lower(bound: &mut Option<Token>, token: Token) {
    *bound = Some(bound.map_or(token, |bound| bound.min(token)));
}
