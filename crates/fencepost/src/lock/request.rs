//! How every face gets its guard: re-entry, the wait, and what a timeout means.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::Instrument;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::status::Mode;
use crate::base::sync::lock;
use crate::base::telemetry;
use crate::base::ticket::Kind;
use crate::client::Client;
use crate::driver::{self, Ending, Order, PATIENCE, Slot};
use crate::lock::guard::Guard;
use crate::lock::held_ticket::{Share, Unshareable};
use crate::lock::owner::{Owner, Seat};
use crate::store::Extent;

const MAX_LABEL_BYTES: usize = 1024;

/// How far a timeout may be overrun to hear from a slow store. Without it, a timeout shorter than
/// a round trip could neither get a free lock nor tell a busy lock from a dead store.
const GRACE: Duration = Duration::from_millis(250);

/// One acquire, ready to be carried out.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub client: Client,
    pub name: Name,
    pub kind: Kind,
    pub options: Options,
}

/// What a caller can add to any acquire.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub label: Option<String>,
    pub expire_after: Option<Duration>,
    pub owner: Option<Owner>,
}

/// How long an acquire waits for its turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    Forever,
    Until(Instant),
    /// `explain`: a `Busy` error should name the holders, which costs a round trip.
    Never {
        explain: bool,
    },
}

impl Wait {
    /// The meaning of a builder's `timeout`, counted from now.
    pub(crate) fn of(timeout: Option<Duration>) -> Self {
        // A timeout that overflows, with or without the grace, is as good as none.
        let representable = |timeout: &Duration| {
            Instant::now().checked_add(timeout.saturating_add(GRACE)).is_some()
        };
        match timeout.filter(representable) {
            None => Self::Forever,
            Some(Duration::ZERO) => Self::Never { explain: true },
            Some(timeout) => Self::Until(Instant::now() + timeout),
        }
    }

    /// Whether the deadline has passed, so that only the grace is left.
    pub(crate) fn is_overdue(self) -> bool {
        matches!(self, Self::Until(deadline) if deadline <= Instant::now())
    }

    /// Holds another call to the store to the same deadline and grace as the acquire.
    pub(crate) async fn bound<T>(self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let Self::Until(deadline) = self else { return call.await };
        let late = |_| Err(Error::unreachable("no answer before the timeout"));
        timeout_at(deadline + GRACE, call).await.unwrap_or_else(late)
    }
}

/// Turns `Busy` into `None`, for the `try_` forms.
pub(crate) fn unless_busy<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(label) = self.label.as_ref().filter(|label| label.len() > MAX_LABEL_BYTES) {
            return Err(Error::invalid(format!(
                "the label is too long: {} bytes, and the limit is {MAX_LABEL_BYTES}",
                label.len()
            )));
        }
        if self.expire_after == Some(Duration::ZERO) {
            return Err(Error::invalid("expire_after is zero, so the lock could never be held"));
        }
        Ok(())
    }
}

impl Plan {
    pub(crate) async fn acquire(self, wait: Wait) -> Result<Guard> {
        self.options.check()?;
        let started = Instant::now();
        let span = tracing::debug_span!("acquire", name = %self.name, mode = %Mode::of(self.kind));
        let outcome = match &self.options.owner {
            None => self.queue(wait, None).instrument(span.clone()).await,
            // Boxed, so that other acquires do not carry its size.
            Some(owner) => Box::pin(self.reenter(owner, wait)).instrument(span.clone()).await,
        };
        let waited = started.elapsed();
        let word = match &outcome {
            Ok(_) => "granted",
            Err(error) if error.kind() == ErrorKind::Busy => "busy",
            Err(_) => "failed",
        };
        let token = outcome.as_ref().ok().map(|guard| u64::from(guard.token()));
        tracing::debug!(parent: &span, ?waited, token, "{word}");
        telemetry::waited(self.client.driver().store_kind(), word, waited);
        outcome
    }

    /// Shares the owner's ticket if it has one, or else gets one for it.
    async fn reenter(&self, owner: &Owner, wait: Wait) -> Result<Guard> {
        let seat = owner.seat(&self.client, &self.name);
        // Before taking a turn, which another of the owner's tasks may have and not be polled.
        if let Some(guard) = self.nest(&seat).await? {
            return Ok(guard);
        }
        let _turn = match wait {
            Wait::Forever => seat.turn.lock().await,
            Wait::Until(deadline) => tokio::select! {
                biased;
                turn = seat.turn.lock() => turn,
                error = self.give_up_at(deadline, None) => return Err(error),
            },
            Wait::Never { explain } => match seat.turn.try_lock() {
                Ok(turn) => turn,
                Err(_) => return Err(self.busy(explain).await),
            },
        };
        match self.nest(&seat).await? {
            Some(guard) => Ok(guard),
            None => self.queue(wait, Some(&seat)).await,
        }
    }

    /// Another guard of the seat's ticket, if it has one. It never has to wait.
    async fn nest(&self, seat: &Arc<Seat>) -> Result<Option<Guard>> {
        let hold = lock(&seat.hold).upgrade();
        match hold.map(|hold| hold.share(self.kind)) {
            Some(Ok(share)) => {
                let slot = share.slot();
                let token = slot.granted().await.map_err(|ending| slot.error(ending))?;
                Ok(Some(Guard::new(share, token, Some(seat.clone()))))
            }
            Some(Err(Unshareable::HeldAs(kind))) => Err(Error::invalid(format!(
                "this owner holds {} in {} mode, so it would wait for itself: release that first",
                self.name,
                Mode::of(kind)
            ))),
            Some(Err(Unshareable::Released)) | None => Ok(None),
        }
    }

    async fn queue(&self, wait: Wait, seat: Option<&Arc<Seat>>) -> Result<Guard> {
        loop {
            let share = Share::join(&self.client, self.order(wait));
            let slot = share.slot();
            let granted = match wait {
                Wait::Forever => slot.granted().await,
                Wait::Until(deadline) => tokio::select! {
                    biased;
                    granted = slot.granted() => granted,
                    error = self.give_up_at(deadline, Some(slot)) => return Err(error),
                },
                Wait::Never { .. } => {
                    driver::within(PATIENCE, async { Ok(slot.granted().await) }).await?
                }
            };
            match (granted, wait) {
                (Ok(token), _) => {
                    if let Some(seat) = seat {
                        *lock(&seat.hold) = Arc::downgrade(share.hold());
                    }
                    return Ok(Guard::new(share, token, seat.cloned()));
                }
                (Err(Ending::Busy), Wait::Never { explain }) => {
                    return Err(self.busy(explain).await);
                }
                // Lost before this task got to see it, so nothing was done under it.
                (Err(Ending::Lapsed | Ending::Removed), Wait::Forever | Wait::Until(_)) => {}
                (Err(Ending::Closed), _) => return Err(Error::closed()),
                (Err(ending), _) => return Err(slot.error(ending)),
            }
        }
    }

    fn order(&self, wait: Wait) -> Order {
        Order {
            name: self.name.clone(),
            kind: self.kind,
            label: self.options.label.as_deref().map(Into::into),
            expire_after: self.options.expire_after,
            wait: !matches!(wait, Wait::Never { .. }),
        }
    }

    /// Waits for the deadline, and says why the lock was not had by then. The store is asked a
    /// little early, so that its answer does not make the caller late.
    async fn give_up_at(&self, deadline: Instant, slot: Option<&Arc<Slot>>) -> Error {
        let driver = self.client.driver();
        let lead = GRACE.min(deadline.saturating_duration_since(Instant::now()) / 4);
        sleep_until(deadline - lead).await;
        let answers = driver.answers();
        let mut queued = slot.is_none();
        let asking = Box::pin(async {
            if let Some(slot) = slot {
                slot.queued().await?;
                queued = true;
            }
            driver.inspect(&self.name, Extent::Holders).await
        });
        // Counted from now if this task was itself held up, which is not the store's fault.
        let error = match timeout_at(deadline.max(Instant::now()) + GRACE, asking).await {
            Ok(Ok(queue)) => self.busy_with(queue.holders),
            Ok(Err(error)) if error.is_outage() => error,
            Ok(Err(_)) => self.busy_with(Vec::new()),
            Err(_) if queued && driver.answers() > answers => self.busy_with(Vec::new()),
            Err(_) => Error::unreachable("no answer before the timeout"),
        };
        sleep_until(deadline).await;
        error
    }

    async fn busy(&self, explain: bool) -> Error {
        if !explain {
            return self.busy_with(Vec::new());
        }
        let asking = Box::pin(self.client.driver().inspect(&self.name, Extent::Holders));
        self.busy_with(driver::within(PATIENCE, asking).await.unwrap_or_default().holders)
    }

    fn busy_with(&self, holders: Vec<crate::Participant>) -> Error {
        Error::busy(format_args!("lock {}", self.name), holders)
    }
}
