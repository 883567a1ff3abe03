//! Which faults happen when. It depends on the seed alone.

use std::time::Duration;

use fastrand::Rng;

use crate::crew::WorkerFault;
use crate::history::LEASE;
use testkit::stores::{StoreFault, Target};

/// Faults that happen at once, and the quiet time after them.
pub(crate) struct Step {
    pub blows: Vec<Blow>,
    pub quiet: Duration,
}

pub(crate) struct Blow {
    pub aim: Aim,
    /// How long after the start of its step it begins.
    pub delay: Duration,
    pub duration: Duration,
    pub rng: Rng,
}

#[derive(Clone, Copy)]
pub(crate) enum Aim {
    Worker(usize, WorkerFault),
    Store(StoreFault),
}

#[derive(Clone, Copy)]
enum Card {
    Worker(WorkerFault),
    Store(StoreFault),
}

/// Deals every kind of fault in a shuffled order, again and again.
pub(crate) struct Schedule {
    kinds: Vec<Card>,
    deck: Vec<Card>,
    seats: usize,
    rng: Rng,
}

impl Schedule {
    pub(crate) fn new(target: &dyn Target, seats: usize, rng: Rng) -> Self {
        let workers = WorkerFault::all(target).into_iter().map(Card::Worker);
        let kinds = workers.chain(target.faults().into_iter().map(Card::Store)).collect();
        Self { kinds, deck: Vec::new(), seats, rng }
    }

    /// After this many faults, each kind has happened.
    pub(crate) fn kinds(&self) -> usize {
        self.kinds.len()
    }

    /// Up to three faults, of which no two hit the same worker, or the store.
    pub(crate) fn next_step(&mut self) -> Step {
        let mut seats: Vec<_> = (0..self.seats).collect();
        self.rng.shuffle(&mut seats);
        let mut blows: Vec<Blow> = Vec::new();
        for seat in seats.into_iter().take(self.rng.usize(2..=3)) {
            let hits_store = blows.iter().any(|blow| matches!(blow.aim, Aim::Store(_)));
            let aim = match self.draw() {
                card @ Card::Store(_) if hits_store => {
                    self.deck.push(card);
                    break;
                }
                Card::Store(fault) => Aim::Store(fault),
                Card::Worker(fault) => Aim::Worker(seat, fault),
            };
            let (delay, duration) = (self.leases(0.0, 0.25), self.leases(0.05, 1.75));
            blows.push(Blow { aim, delay, duration, rng: self.rng.fork() });
        }
        Step { blows, quiet: self.leases(0.25, 1.25) }
    }

    fn draw(&mut self) -> Card {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.kinds);
            self.rng.shuffle(&mut self.deck);
        }
        self.deck.pop().unwrap()
    }

    fn leases(&mut self, least: f64, most: f64) -> Duration {
        LEASE.mul_f64(least + (most - least) * self.rng.f64())
    }
}
