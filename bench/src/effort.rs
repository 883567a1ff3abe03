//! How thoroughly to measure.

use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Effort {
    pub rounds: u32,
    pub round: Duration,
    pub java_warm_up: Duration,
    pub lease: Duration,
    /// Divides the numbers of waiters, held locks and buyers.
    pub shrink: usize,
}

impl Effort {
    pub(crate) const SMOKE: Self = Self {
        rounds: 1,
        round: Duration::from_millis(100),
        java_warm_up: Duration::from_millis(100),
        lease: Duration::from_secs(1),
        shrink: 100,
    };

    pub(crate) fn full(rounds: u32) -> Self {
        let [round, java_warm_up, lease] = [1, 10, 15].map(Duration::from_secs);
        Self { rounds, round, java_warm_up, lease, shrink: 1 }
    }
}
