//! Writes down what guards say of themselves.
//!
//! A worker can be paused between any two instructions, so each time is read on the side of the
//! guard's answer that makes the recorded span part of the true one.

use std::cell::Cell;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fencepost::{ErrorKind, Held};
use tokio::time::sleep;

use crate::history::{Event, Grant, Id, Mode, Time, Work, WorkerId, now};

const LOOK_EVERY: Duration = Duration::from_millis(20);

/// One write to a pipe, so that a worker that is killed leaves no half line.
pub(super) fn report(event: &Event) {
    let line = serde_json::to_string(event).unwrap() + "\n";
    std::io::stdout().write_all(line.as_bytes()).unwrap();
}

#[derive(Clone)]
pub(super) struct Witness {
    pub worker: WorkerId,
    ids: Arc<AtomicU64>,
}

/// A guard under watch. Declare it after the guard, so that it is dropped first.
pub(super) struct Watch {
    pub id: Id,
    held: Held,
    until: Cell<Time>,
}

impl Witness {
    pub(super) fn new(worker: WorkerId) -> Self {
        Self { worker, ids: Arc::default() }
    }

    pub(super) fn next_id(&self) -> Id {
        Id(self.worker, self.ids.fetch_add(1, Ordering::Relaxed))
    }

    /// Records a grant, unless it is lost already.
    pub(super) fn watch(
        &self,
        task: usize,
        (work, name, mode): (Work, &str, Mode),
        asked: Time,
        held: &Held,
    ) -> Option<Watch> {
        let (at, until) = promise(held)?;
        let (id, name, token) = (self.next_id(), name.to_owned(), Some(held.token().into()));
        report(&Event::Granted(Grant { id, task, work, name, mode, token, asked, at, until }));
        Some(Watch { id, held: held.clone(), until: Cell::new(until) })
    }
}

impl Watch {
    /// Records renewals, and the loss if there is one. It never finishes.
    pub(super) async fn follow(&self) {
        while let Some((at, until)) = promise(&self.held) {
            if until > self.until.get() + LOOK_EVERY {
                self.until.set(until);
                report(&Event::Extended { id: self.id, at, until });
            }
            sleep(LOOK_EVERY).await;
        }
        report(&Event::Lost { id: self.id, at: now() });
        std::future::pending().await
    }

    /// Ends the watch, awaits the release, and records whether that reported a loss.
    pub(super) async fn end_with<T>(
        self,
        release: impl Future<Output = fencepost::Result<T>>,
    ) -> fencepost::Result<T> {
        let id = self.id;
        drop(self);
        let outcome = release.await;
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Lost) {
            report(&Event::Lost { id, at: now() });
        }
        outcome
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        report(&Event::Releasing { id: self.id, at: now() });
    }
}

/// A time at which the guard was valid, and one until which it has promised to be.
fn promise(held: &Held) -> Option<(Time, Time)> {
    let at = now();
    let remaining = held.remaining();
    (!remaining.is_zero()).then_some((at, at + remaining))
}
