//! What the simulated callers do: every kind of acquire, cancelled at random.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::arrivals::{Wanted, trust};
use super::link::Link;
use super::referee::{KEYS, RETRIED, Referee, once};
use super::{CLIENTS, LEASE};
use crate::base::ticket::Kind;
use crate::once::{Begun, IfInterrupted};
use crate::{Acquire, Client, Error, ErrorKind, Guard, Held, Result};

const LONGEST_HOLD: Duration = Duration::from_secs(3);
/// A turn holds twice if it downgrades, and may then leave a ticket for the others to wait out.
pub(super) const LONGEST_TURN: Duration = LONGEST_HOLD.saturating_mul(2).saturating_add(LEASE);
/// How late a timeout may end, with the timer's rounding.
const TIMEOUT_OVERRUN: Duration = Duration::from_millis(255);

/// Takes turns until the faults end, and then one more, which must succeed. After that it keeps
/// reading, which would starve the other tasks under a rule that lets readers in first.
pub(super) async fn task(clients: &[Client], index: usize, referee: &Referee, rng: Rng) {
    let (client, link) = (&clients[index], &*referee.links[index]);
    let mut caller = Caller { clients, index, client, link, referee, rng };
    referee.count_if(Instant::now() < link.up_at, "starts with the store down");
    while referee.is_stormy() {
        let patience = (caller.rng.u8(..4) == 0).then(|| caller.up_to(LEASE));
        match timeout(patience.unwrap_or(Duration::MAX), caller.turn()).await {
            Err(_) => referee.count("cancellations"),
            Ok(Err(error)) => caller.failed(&error),
            Ok(Ok(())) => {}
        }
        sleep(caller.up_to(LEASE / 4)).await;
    }
    let last = client.mutex("a").lock().await;
    referee.require(last.is_ok(), format_args!("the last acquire gave {last:?}"));
    drop(last);
    referee.served();
    while !referee.all_are_served() {
        let _reader = client.rwlock("a").read().await;
        sleep(LEASE / 4).await;
    }
}

struct Caller<'a> {
    clients: &'a [Client],
    index: usize,
    client: &'a Client,
    link: &'a Link,
    referee: &'a Referee,
    rng: Rng,
}

impl Caller<'_> {
    async fn turn(&mut self) -> Result<()> {
        let limit = if self.link.conditions.changing_limit { self.rng.u32(2..=3) } else { 3 };
        let (kind, permits) = match self.rng.u8(..18) {
            0..4 => (Kind::Mutex, 1),
            4..6 => (Kind::Write, 1),
            6..8 => (Kind::Read, 1),
            8..12 => (Kind::Permit(NonZeroU32::new(limit).unwrap()), self.rng.usize(1..=2)),
            12..16 => return self.run_once().await,
            16 => return self.lead().await,
            _ => return self.ping().await,
        };
        let name = if self.rng.u8(..3) == 0 { "b" } else { "a" };
        let waits = self.rng.u8(..4) > 0;
        let only_waiter = waits && self.rng.u8(..4) == 0;
        let mut wanted = Wanted { client: self.index, name, kind, permits, waits, only_waiter };

        let expires = self.rng.u8(..4) == 0;
        let Some(mut guard) = self.acquire(wanted, expires).await? else { return Ok(()) };
        let broken = self.rng.u8(..10) == 0;
        if broken {
            self.referee.count("breaks");
            self.referee.onlooker.break_lock(name, guard.token()).await?;
        }
        self.hold(&guard, expires || broken).await?;
        if kind == Kind::Write && self.rng.bool() {
            (guard, wanted.kind) = (guard.downgrade().await?, Kind::Read);
            self.referee.granted(Kind::Read, 1, &guard);
            self.hold(&guard, expires || broken).await?;
        }
        match self.rng.u8(..5) {
            0 if !expires => self.detach(guard, wanted).await,
            0..3 => guard.release().await,
            _ => Ok(()),
        }
    }

    fn request(&self, Wanted { name, kind, permits, .. }: Wanted) -> Acquire {
        match kind {
            Kind::Mutex => self.client.mutex(name).lock(),
            Kind::Write => self.client.rwlock(name).write(),
            Kind::Read => self.client.rwlock(name).read(),
            Kind::Permit(limit) => {
                let mut semaphore = self.client.semaphore(name, limit.get());
                if self.link.conditions.changing_limit {
                    semaphore = semaphore.changing_limit();
                }
                semaphore.acquire_many(permits as u32)
            }
        }
    }

    /// Gives `None` if its client has too many waiters.
    async fn acquire(&mut self, wanted: Wanted, expires: bool) -> Result<Option<Guard>> {
        let (referee, started) = (self.referee, Instant::now());
        let asking = referee.arrivals.ask(wanted);
        let mut acquire = self.request(wanted).label(asking.label());
        if expires {
            acquire = acquire.expire_after(self.up_to(LONGEST_HOLD) + Duration::from_millis(1));
        }
        let guard = if !wanted.waits {
            acquire.timeout(Duration::ZERO).await?
        } else if !wanted.only_waiter && self.rng.u8(..5) < 2 {
            let limit = self.up_to(LEASE) + Duration::from_millis(1);
            let outcome = acquire.timeout(limit).await;
            let took = started.elapsed();
            let may_be_early = outcome.as_ref().err().is_none_or(|error| self.is_too_slow(error));
            let on_time = took <= limit + TIMEOUT_OVERRUN && (may_be_early || took >= limit);
            referee.require(on_time, format_args!("a timeout of {limit:?} took {took:?}"));
            outcome?
        } else {
            match acquire.max_waiters(if wanted.only_waiter { 1 } else { usize::MAX }).await {
                Err(busy) if busy.kind() == ErrorKind::Busy && wanted.only_waiter => {
                    referee.count("waiters turned away");
                    let is_free = started.elapsed().is_zero() && !asking.has_sent_a_join();
                    referee.require(is_free && asking.found_own_client, format_args!("{busy:?}"));
                    return Ok(None);
                }
                outcome => outcome.inspect_err(|error| self.require_too_slow(error))?,
            }
        };
        let is_permit = matches!(wanted.kind, Kind::Permit(_));
        let changing = is_permit && self.link.conditions.changing_limit;
        referee.count_if(changing, "grants with a changing limit");
        referee.granted(wanted.kind, wanted.permits, &guard);
        referee.require_order(&asking, &guard);
        Ok(Some(guard))
    }

    /// Nothing else may end a wait that has no limit, not even a store that was never reached.
    fn require_too_slow(&self, error: &Error) {
        self.referee.require(self.is_too_slow(error), format_args!("a wait ended with {error:?}"));
    }

    fn is_too_slow(&self, error: &Error) -> bool {
        error.to_string().contains("too slow for a lease") && !self.link.is_perfect()
    }

    /// Leaves the lock to the store, and then mostly has two clients resume it at once.
    async fn detach(&mut self, guard: Guard, wanted: Wanted) -> Result<()> {
        let (referee, token) = (self.referee, guard.token());
        let (length, sent) = (LEASE / 4 + (2 * LEASE).mul_f64(self.rng.f64()), Instant::now());
        let handle = guard.detach(length).await?;
        referee.count("detaches");
        referee.detached(wanted, token, sent + trust(length));
        let other = (self.index + 1) % CLIENTS;
        if self.rng.bool() {
            let (length, sent) = (LEASE / 4 + LEASE.mul_f64(self.rng.f64()), Instant::now());
            self.clients[other].extend(&handle, length).await?;
            referee.count("extensions");
            referee.detached(wanted, token, sent + trust(length));
        }
        sleep(self.up_to(2 * LEASE)).await;
        if self.rng.u8(..4) == 0 {
            return Ok(());
        }
        let left = referee.resuming(wanted.name, token);
        let won = Cell::new(false);
        let resume = async |client: &Client| {
            let guard =
                client.resume(&handle).await.inspect_err(|error| self.failed(error)).ok()?;
            referee.require(!won.replace(true), format_args!("{guard:?} was resumed twice"));
            referee.resumed(wanted.kind, wanted.permits, &guard, token);
            Some(guard)
        };
        let (ours, theirs) = tokio::join!(resume(self.client), resume(&self.clients[other]));
        let could =
            self.link.is_perfect() && referee.links[other].is_perfect() && left > LEASE / 10;
        referee.require(won.get() || !could, format_args!("nobody resumed {handle:?}"));
        // It may have been lost while the other resumer was still waiting.
        let Some(guard) = ours.or(theirs) else { return Ok(()) };
        self.hold(&guard, true).await
    }

    /// Its first term is cut short, so it must stand again.
    async fn lead(&mut self) -> Result<()> {
        let (referee, terms, length) = (self.referee, &Cell::new(0), self.up_to(LEASE));
        let election = self.client.election("leader");
        let leading = election.lead("candidate", move |held: Held| async move {
            referee.granted(Kind::Mutex, 1, &held);
            if terms.replace(terms.get() + 1) == 0 {
                referee.onlooker.break_lock(held.fence_name(), held.token()).await?;
                return std::future::pending().await;
            }
            referee.count("re-elections");
            sleep(length).await;
            Ok::<_, Error>(())
        });
        leading.await.inspect_err(|error| self.require_too_slow(error))
    }

    async fn ping(&self) -> Result<()> {
        let outcome = self.client.ping().await;
        let is_true = match outcome {
            Ok(()) => Instant::now() >= self.link.up_at,
            Err(_) => !self.link.is_reliable(),
        };
        self.referee.count("pings");
        self.referee.require(is_true, format_args!("a ping gave {outcome:?}"));
        outcome
    }

    async fn run_once(&mut self) -> Result<()> {
        let key = KEYS[self.rng.usize(..KEYS.len())];
        let mut job = once(self.client, key);
        if key == RETRIED {
            job = job.if_interrupted(IfInterrupted::Retry);
        }
        let claim = match job.begin().await? {
            Begun::Claimed(claim) => claim,
            Begun::Replayed(result) => {
                self.referee.count("replays");
                self.referee.recorded(key, result);
                return Ok(());
            }
        };
        self.referee.running(key, &claim);
        self.hold(&claim, false).await?;
        if self.rng.u8(..3) == 0 {
            self.referee.failed(key, &claim);
            return claim.fail().await.inspect(|()| self.referee.failure_confirmed(key));
        }
        let result = self.rng.u64(..);
        claim.finish(&result).await?;
        self.referee.recorded(key, result);
        Ok(())
    }

    /// `may_end`: the guard may be lost even on a sound network.
    async fn hold(&mut self, held: &Held, may_end: bool) -> Result<()> {
        // Long enough to need a slow store's renewal.
        let is_slow = !may_end && self.link.is_reliable() && !self.link.slowness().is_zero();
        self.referee.count_if(is_slow, "holds on a slow store");
        let length = if is_slow { LEASE } else { self.up_to(LONGEST_HOLD) };
        let was_valid = held.check().is_ok();
        let Ok(loss) = timeout(length, held.lost()).await else { return Ok(()) };
        if was_valid && !may_end {
            self.referee.require_needful_loss(self.index, held);
        }
        Err(loss)
    }

    fn failed(&self, error: &Error) {
        match error.kind() {
            ErrorKind::Lost => self.referee.count("losses"),
            ErrorKind::Busy | ErrorKind::Unreachable => self.referee.count("timeouts"),
            ErrorKind::OutcomeUnknown => self.referee.count("refusals"),
            _ => self.referee.require(false, format_args!("unexpected {error:?}")),
        }
    }

    /// Mostly short, so that cancellations land among the round trips.
    fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64().powi(4))
    }
}
