//! What the simulated callers do: every kind of acquire, cancelled at random.

use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::LEASE;
use super::referee::{KEYS, RETRIED, Referee, once};
use crate::base::ticket::Kind;
use crate::once::{Begun, IfInterrupted};
use crate::{Client, Error, ErrorKind, Guard, Held, Result};

const LONGEST_HOLD: Duration = Duration::from_secs(3);
/// A turn holds twice if it downgrades, and may then leave a ticket for the others to wait out.
pub(super) const LONGEST_TURN: Duration = LONGEST_HOLD.saturating_mul(2).saturating_add(LEASE);
/// How late a timeout may end, with the timer's rounding.
const TIMEOUT_OVERRUN: Duration = Duration::from_millis(255);
const PERMITS: NonZeroU32 = NonZeroU32::new(2).unwrap();

/// Takes turns until the faults end, and then one more, which must succeed. After that it keeps
/// reading, which would starve the other tasks under a rule that lets readers in first.
pub(super) async fn task(client: &Client, referee: &Referee, rng: Rng) {
    let mut caller = Caller { client, referee, rng };
    while referee.is_stormy() {
        let patience = (caller.rng.u8(..4) == 0).then(|| caller.up_to(LEASE));
        match timeout(patience.unwrap_or(Duration::MAX), caller.turn()).await {
            Err(_) => referee.tally().cancellations += 1,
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
    client: &'a Client,
    referee: &'a Referee,
    rng: Rng,
}

impl Caller<'_> {
    async fn turn(&mut self) -> Result<()> {
        let kinds = [Kind::Mutex, Kind::Mutex, Kind::Write, Kind::Read, Kind::Permit(PERMITS)];
        let Some(&kind) = kinds.get(self.rng.usize(..kinds.len() + 2)) else {
            return self.run_once().await;
        };
        let mut guard = self.acquire(kind).await?;
        if self.rng.u8(..10) == 0 {
            self.referee.tally().breaks += 1;
            self.referee.onlooker.break_lock(guard.fence_name(), guard.token()).await?;
        }
        self.hold(&guard).await?;
        if kind == Kind::Write && self.rng.bool() {
            guard = guard.downgrade().await?;
            self.referee.granted(Kind::Read, &guard);
            self.hold(&guard).await?;
        }
        if self.rng.bool() { guard.release().await } else { Ok(()) }
    }

    async fn acquire(&mut self, kind: Kind) -> Result<Guard> {
        let name = if self.rng.u8(..3) == 0 { "b" } else { "a" };
        let asking = self.referee.arrivals.ask(name, kind);
        let acquire = match kind {
            Kind::Mutex => self.client.mutex(name).lock(),
            Kind::Write => self.client.rwlock(name).write(),
            Kind::Read => self.client.rwlock(name).read(),
            Kind::Permit(limit) => self.client.semaphore(name, limit.get()).acquire(),
        };
        let mut acquire = acquire.label(asking.label());
        if self.rng.u8(..4) == 0 {
            acquire = acquire.expire_after(self.up_to(LONGEST_HOLD) + Duration::from_millis(1));
        }
        let guard = match self.rng.u8(..4) {
            0 => acquire.timeout(Duration::ZERO).await,
            1 => {
                let (limit, started) =
                    (self.up_to(LEASE) + Duration::from_millis(1), Instant::now());
                let outcome = acquire.timeout(limit).await;
                let took = started.elapsed();
                let on_time = took <= limit + TIMEOUT_OVERRUN && (outcome.is_ok() || took >= limit);
                self.referee.require(on_time, format_args!("a timeout of {limit:?} took {took:?}"));
                outcome
            }
            _ => acquire.await,
        }?;
        self.referee.granted(kind, &guard);
        self.referee.require_order(&asking, &guard);
        Ok(guard)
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
                self.referee.tally().replays += 1;
                self.referee.recorded(key, result);
                return Ok(());
            }
        };
        self.referee.running(key, &claim);
        self.hold(&claim).await?;
        if self.rng.u8(..3) == 0 {
            self.referee.failed(key, &claim);
            return claim.fail().await.inspect(|()| self.referee.failure_confirmed(key));
        }
        let result = self.rng.u64(..);
        claim.finish(&result).await?;
        self.referee.recorded(key, result);
        Ok(())
    }

    async fn hold(&mut self, held: &Held) -> Result<()> {
        timeout(self.up_to(LONGEST_HOLD), held.lost()).await.map_or(Ok(()), Err)
    }

    fn failed(&self, error: &Error) {
        match error.kind() {
            ErrorKind::Lost => self.referee.tally().losses += 1,
            ErrorKind::Busy | ErrorKind::Unreachable => self.referee.tally().timeouts += 1,
            ErrorKind::OutcomeUnknown => self.referee.tally().refusals += 1,
            _ => self.referee.require(false, format_args!("unexpected {error:?}")),
        }
    }

    /// Mostly short, so that cancellations land among the round trips.
    fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64().powi(4))
    }
}
