//! How every face gets its guard: re-entry, the wait, and what a timeout means.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::maybe_done;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::Instrument;

use super::guard::Guard;
use super::held_ticket::{TicketRef, Unshareable};
use super::owner::{Owner, Reentry};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::status::{Mode, Participant};
use crate::base::sync::lock;
use crate::base::telemetry;
use crate::base::ticket::Kind;
use crate::base::wait::{GRACE, Wait, too_late};
use crate::client::Client;
use crate::driver::{Ending, TicketWatch};
use crate::store::Extent;

/// A wait is logged, with the holder, once it has taken this long.
const SLOW_WAIT: Duration = Duration::from_secs(60);

/// A request, and how its caller waits for it. A bad name or limit is kept as an error until
/// someone awaits it.
#[derive(Clone, Debug)]
pub(crate) struct Acquisition {
    pub client: Client,
    pub request: Result<LockRequest>,
    pub owner: Option<Owner>,
    pub timeout: Option<Duration>,
}

impl Acquisition {
    pub(super) fn new(client: &Client, name: &str, kind: Kind) -> Self {
        let request = client.namespace().name(name).map(|name| LockRequest::new(name, kind));
        Self { client: client.clone(), request, owner: None, timeout: None }
    }

    pub(super) fn set(&mut self, change: impl FnOnce(&mut LockRequest)) {
        self.request.iter_mut().next().map(change);
    }

    pub(super) fn with(&self, change: impl FnOnce(&mut LockRequest)) -> Self {
        let mut changed = self.clone();
        changed.set(change);
        changed
    }

    pub(super) async fn acquire(self, wait: Wait) -> Result<Guard> {
        self.client.acquire_for(self.owner.as_ref(), self.request?, wait).await
    }
}

impl Client {
    pub(crate) async fn acquire(&self, request: LockRequest, wait: Wait) -> Result<Guard> {
        self.acquire_for(None, request, wait).await
    }

    async fn acquire_for(
        &self,
        owner: Option<&Owner>,
        mut request: LockRequest,
        mut wait: Wait,
    ) -> Result<Guard> {
        match wait {
            Wait::Never { .. } => request.max_waiters = 0,
            _ if !request.waits() => wait = Wait::Never { explain: false },
            _ => {}
        }
        let LockRequest { name, kind, .. } = &request;
        let about = |error: Error| error.about(self.namespace().strip(name));
        request.check().map_err(about)?;
        let span = tracing::debug_span!("acquire", %name, mode = %Mode::of(*kind));
        let mut meter = WaitMeter::start(self.driver().store_kind(), *kind);
        let acquiring = async {
            match owner {
                None => self.queue(&request, wait, None).await,
                // Boxed, so that other acquires do not carry its size.
                Some(owner) => Box::pin(self.reenter(owner, &request, wait)).await,
            }
        };
        let outcome = self.driver().with_timers(acquiring).instrument(span.clone()).await;
        meter.outcome = match &outcome {
            Ok(_) => "granted",
            Err(error) if error.kind() == ErrorKind::Busy => "busy",
            Err(_) => "failed",
        };
        let token = outcome.as_ref().ok().map(|guard| u64::from(guard.token()));
        tracing::debug!(parent: &span, waited = ?meter.started.elapsed(), token, "{}", meter.outcome);
        outcome.map_err(about)
    }

    /// Shares the owner's ticket if it has one, or else gets one for it.
    async fn reenter(&self, owner: &Owner, request: &LockRequest, wait: Wait) -> Result<Guard> {
        let reentry = owner.reentry(self, &request.name);
        // Before taking a turn, which another of the owner's tasks may have and not be polled.
        if let Some(guard) = nest(&reentry, request).await? {
            return Ok(guard);
        }
        let _turn = match wait {
            Wait::Forever => reentry.turn.lock().await,
            Wait::Until(deadline) => tokio::select! {
                biased;
                turn = reentry.turn.lock() => turn,
                error = self.give_up_at(deadline, &request.name, None) => return Err(error),
            },
            Wait::Never { explain } => match reentry.turn.try_lock() {
                Ok(turn) => turn,
                Err(_) => return Err(self.busy(&request.name, explain).await),
            },
        };
        match nest(&reentry, request).await? {
            Some(guard) => Ok(guard),
            None => self.queue(request, wait, Some(&reentry)).await,
        }
    }

    async fn queue(
        &self,
        request: &LockRequest,
        wait: Wait,
        reentry: Option<&Arc<Reentry>>,
    ) -> Result<Guard> {
        loop {
            let ticket = TicketRef::join(self, request.clone(), None);
            let watch = ticket.watch();
            let granted = tokio::select! {
                biased;
                granted = watch.granted() => granted,
                error = self.oversee(watch, wait) => return Err(error),
            };
            match (granted, wait) {
                (Ok(token), _) => {
                    if let Some(reentry) = reentry {
                        *lock(&reentry.ticket) = Arc::downgrade(ticket.held());
                    }
                    return Ok(Guard::new(ticket, token, reentry.cloned()));
                }
                (Err(Ending::Busy), Wait::Never { explain }) => {
                    return Err(self.busy(&request.name, explain).await);
                }
                // Lost before this task got to see it, so nothing was done under it.
                (Err(Ending::Lapsed | Ending::Removed), Wait::Forever | Wait::Until(_)) => {}
                (Err(Ending::Closed), _) => return Err(Error::closed()),
                (Err(ending), _) => return Err(watch.error(ending)),
            }
        }
    }

    /// Logs a wait that is slow, and ends one whose time is up.
    async fn oversee(&self, watch: &Arc<TicketWatch>, wait: Wait) -> Error {
        let name = watch.name();
        let warning = async {
            // A lock that is free needs no timer.
            let _ = watch.contact().await;
            Box::pin(sleep(SLOW_WAIT)).await;
            let holder = self.holders(name).await.unwrap_or_default().into_iter().next();
            let holder = holder.map(tracing::field::display);
            tracing::warn!(%name, holder, waited = ?SLOW_WAIT, "still waiting for a lock");
            std::future::pending().await
        };
        let Wait::Until(deadline) = wait else { return warning.await };
        tokio::select! {
            biased;
            error = Box::pin(self.give_up_at(deadline, name, Some(watch))) => error,
            never = warning => never,
        }
    }

    /// Waits for the deadline, and says why the lock was not had by then. The store is asked a
    /// little early, so that its answer does not make the caller late.
    pub(super) async fn give_up_at(
        &self,
        deadline: Instant,
        name: &Name,
        watch: Option<&Arc<TicketWatch>>,
    ) -> Error {
        let lead = GRACE.min(deadline.saturating_duration_since(Instant::now()) / 4);
        sleep_until(deadline - lead).await;
        let answers = self.driver().answers(name);
        let has_answered = || self.driver().answers(name) > answers;
        let asking = async {
            let Some(watch) = watch else { return self.holders(name).await };
            watch.contact().await?;
            let mut look = pin!(maybe_done(self.holders(name)));
            let _ = timeout(GRACE / 4, &mut look).await;
            // The look may lack a connection of its own, which does not make the store unreachable.
            if !matches!(look.as_mut().output_mut(), Some(Ok(_))) && !has_answered() {
                self.driver().probe(watch).await?;
            }
            look.as_mut().await;
            Ok(look.take_output().and_then(Result::ok).unwrap_or_default())
        };
        // Counted from now if this task was itself held up, which is not the store's fault.
        let error = match timeout_at(deadline.max(Instant::now()) + GRACE, asking).await {
            Ok(Ok(holders)) => busy_with(name, holders),
            Ok(Err(error)) if error.is_outage() => error,
            Err(_) if !has_answered() => too_late(),
            // A wait behind this client's other requests is no outage either.
            _ => busy_with(name, Vec::new()),
        };
        sleep_until(deadline).await;
        error
    }

    async fn holders(&self, name: &Name) -> Result<Vec<Participant>> {
        Ok(Box::pin(self.driver().inspect(name, Extent::Holders)).await?.holders)
    }

    async fn busy(&self, name: &Name, explain: bool) -> Error {
        let holders = if explain { self.holders(name).await } else { Ok(Vec::new()) };
        busy_with(name, holders.unwrap_or_default())
    }
}

/// Another guard of the owner's ticket, if it has one. It never has to wait.
async fn nest(reentry: &Arc<Reentry>, request: &LockRequest) -> Result<Option<Guard>> {
    let held = lock(&reentry.ticket).upgrade();
    let how = match held.map(|held| held.share(request.kind, request.permits)) {
        Some(Ok(ticket)) => {
            let watch = ticket.watch();
            let token = watch.granted().await.map_err(|ending| watch.error(ending))?;
            return Ok(Some(Guard::new(ticket, token, Some(reentry.clone()))));
        }
        Some(Err(Unshareable::Released)) | None => return Ok(None),
        Some(Err(Unshareable::HeldAs(kind))) => format!("in {} mode", Mode::of(kind)),
        Some(Err(Unshareable::TooFew(permits))) => format!("with only {permits} permits"),
    };
    Err(Error::invalid(format!(
        "this owner holds {} {how}, so it would wait for itself: release that first",
        request.name
    )))
}

fn busy_with(name: &Name, holders: Vec<Participant>) -> Error {
    Error::busy(format_args!("lock {name}"), holders)
}

/// Counts a wait however it ends.
struct WaitMeter {
    store: &'static str,
    kind: Kind,
    started: Instant,
    outcome: &'static str,
}

impl WaitMeter {
    fn start(store: &'static str, kind: Kind) -> Self {
        telemetry::waiters(store, kind, 1.0);
        Self { store, kind, started: Instant::now(), outcome: "cancelled" }
    }
}

impl Drop for WaitMeter {
    fn drop(&mut self) {
        telemetry::waiters(self.store, self.kind, -1.0);
        telemetry::waited(self.store, self.kind, self.outcome, self.started.elapsed());
    }
}
