//! Waits for a lock, and finds out when the store had queued the caller.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use fencepost::{Acquire, Guard};
use tokio::time::{sleep, timeout};

use super::witness::{Watch, report};
use super::work::Hand;
use crate::history::{Event, Mode, Time, Work, now};

/// Most locks are free, and are granted before this.
const FIRST_LOOK: Duration = Duration::from_millis(8);
const LOOK_AGAIN: Duration = Duration::from_millis(200);

impl Hand<'_> {
    /// Some callers give up at once or soon.
    pub(super) fn with_random_timeout(&mut self, acquire: Acquire) -> Acquire {
        match self.rng.u8(..10) {
            0 => acquire.timeout(Duration::ZERO),
            1 => acquire.timeout(self.up_to_millis(30)),
            _ => acquire,
        }
    }

    /// Gives a guard under watch, unless it is lost already. The watch is dropped first.
    pub(super) async fn queue(
        &mut self,
        acquire: Acquire,
        lock @ (_, name, _): (Work, &str, Mode),
        asked: Time,
    ) -> Result<Option<(Watch, Guard)>> {
        let (label, seen) = (self.witness.next_id().to_string(), Cell::new(None));
        let guard = tokio::select! {
            biased;
            guard = self.with_random_timeout(acquire.label(&label)) => guard?,
            () = self.look_for(name, &label, &seen) => unreachable!(),
        };
        let Some(watch) = self.watch(lock, asked, &guard) else { return Ok(None) };
        let held = (watch, guard);
        if let Some(seen) = seen.get() {
            let joined_by = self.joined_by(name, &label, &held.1).await;
            report(&Event::Queued { id: held.0.id, seen, joined_by });
        }
        Ok(Some(held))
    }

    /// Notes when the store lists the ticket with this label. It never finishes.
    async fn look_for(&self, name: &str, label: &str, seen: &Cell<Option<Time>>) {
        sleep(FIRST_LOOK).await;
        while !self.client.status(name).await.is_ok_and(|status| {
            status
                .waiters
                .iter()
                .chain(&status.holders)
                .any(|it| it.label.as_deref() == Some(label))
        }) {
            sleep(LOOK_AGAIN).await;
        }
        seen.set(Some(now()));
        std::future::pending().await
    }

    /// A time by which the guard's own ticket had joined the queue.
    async fn joined_by(&self, name: &str, label: &str, guard: &Guard) -> Option<Time> {
        // There an age counts from before the wait for the lock that orders the joins.
        if matches!(guard.issuer(), "local" | "postgres") {
            return None;
        }
        let holders = timeout(LOOK_AGAIN, self.client.status(name)).await.ok()?.ok()?.holders;
        let mut own = holders.iter().filter(|holder| holder.label.as_deref() == Some(label));
        now().checked_sub(own.find(|holder| holder.token == Some(guard.token()))?.age?)
    }
}
