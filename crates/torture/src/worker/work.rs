//! The kinds of work, each with random waits, holds and cancellations.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use fencepost::{Acquire, Client, ErrorKind, Guard, Held};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::batch::Credits;
use super::witness::{Watch, Witness, report};
use crate::history::{
    Event, LEASE, LONG_HELD, MUTEXES, Mode, PERMITS, RWLOCK, SEMAPHORE, Time, Work, now,
};
use crate::ledger::Ledger;

const ACCOUNTS: [&str; 2] = ["account/0", "account/1"];

/// One task of a worker.
pub(super) struct Hand<'a> {
    pub client: &'a Client,
    pub ledger: &'a Ledger,
    pub credits: &'a Credits,
    pub witness: &'a Witness,
    pub fence: bool,
    pub rest: Duration,
    pub task: usize,
    pub rng: Rng,
}

impl Hand<'_> {
    pub(super) async fn keep_doing(mut self, work: Work) {
        loop {
            sleep(self.rest.mul_f64(self.rng.f64()) * if work == Work::RunOnce { 2 } else { 1 })
                .await;
            // One turn in ten is dropped wherever it happens to be. A write never is: it stands
            // for a holder that cannot be stopped.
            let cancelled = self.rng.u8(..10) == 0 && work != Work::FencedWrite;
            let patience = if cancelled { self.up_to_millis(15) } else { Duration::MAX };
            if let Ok(outcome) = timeout(patience, self.take_turn(work)).await {
                self.judge(outcome);
            }
        }
    }

    async fn take_turn(&mut self, work: Work) -> Result<()> {
        let asked = now();
        match work {
            Work::Mutex | Work::QuietMutex => {
                let name = match work {
                    Work::Mutex => self.rng.choice(MUTEXES).unwrap().to_owned(),
                    _ => format!("quiet/{}", self.rng.u8(..64)),
                };
                let acquire = self.client.mutex(&name).lock();
                self.take(acquire, (work, &name, Mode::Exclusive), asked).await
            }
            Work::LongHold | Work::Attempt => {
                let name = self.rng.choice(LONG_HELD).unwrap();
                let (mutex, lock) = (self.client.mutex(name), (work, name, Mode::Exclusive));
                if work == Work::Attempt {
                    return self.take(mutex.lock().timeout(Duration::ZERO), lock, asked).await;
                }
                if let Some(held) = self.queue(mutex.lock(), lock, asked).await? {
                    let _ = timeout(LEASE.mul_f64(0.25 + self.rng.f64()), held.0.follow()).await;
                }
                Ok(())
            }
            Work::ReadWrite => self.read_or_write(asked).await,
            Work::Semaphore => {
                let acquire = self.client.semaphore(SEMAPHORE, PERMITS as u32).acquire();
                self.take(acquire, (work, SEMAPHORE, Mode::Permit(PERMITS)), asked).await
            }
            Work::LockAll => {
                let mut names = self.rng.choose_multiple(MUTEXES, 2);
                self.rng.shuffle(&mut names);
                let guard = self.client.lock_all(names).await?;
                let watch = |(name, held)| self.watch((work, name, Mode::Exclusive), asked, held);
                let watches: Vec<_> = guard.iter().filter_map(watch).collect();
                self.linger(&watches).await;
                drop(watches);
                Ok(guard.release().await?)
            }
            Work::Election => {
                let office = self.client.election("election").campaign("candidate").await?;
                let watch = self.watch((work, "election", Mode::Exclusive), asked, &office);
                let Some(watch) = watch else { return Ok(()) };
                self.linger([&watch]).await;
                Ok(watch.end_with(office.resign()).await?)
            }
            Work::FencedWrite => self.credit(asked).await,
            Work::Batch => {
                let outcomes = self.credits.submit_some(self.witness, &mut self.rng).await;
                outcomes.into_iter().for_each(|outcome| self.judge(outcome));
                Ok(())
            }
            Work::RunOnce => self.run_once(asked).await,
            Work::Broken => self.hold_until_broken(asked).await,
            Work::Keep | Work::Peer(_) => unreachable!("{work:?} is not among the tasks"),
        }
    }

    async fn read_or_write(&mut self, asked: Time) -> Result<()> {
        let lock = self.client.rwlock(RWLOCK);
        let [writing, reading] =
            [Mode::Exclusive, Mode::Shared].map(|mode| (Work::ReadWrite, RWLOCK, mode));
        match self.rng.u8(..6) {
            0 => self.take(lock.write(), writing, asked).await,
            1 => {
                let Some(held) = self.queue(lock.write(), writing, asked).await? else {
                    return Ok(());
                };
                self.linger([&held.0]).await;
                let reader = held.0.end_with(held.1.downgrade()).await?;
                let Some(watch) = self.watch(reading, asked, &reader) else { return Ok(()) };
                self.hold((watch, reader)).await
            }
            _ => self.take(lock.read(), reading, asked).await,
        }
    }

    /// Few pauses hit a writer at the worst moment, so some writers are made stale on purpose.
    async fn credit(&mut self, asked: Time) -> Result<()> {
        let (account, fate) = (self.rng.choice(ACCOUNTS).unwrap(), self.rng.u8(..16));
        let (expires, is_broken) = (fate == 0, fate == 1);
        let cap = if expires { Duration::from_millis(20) } else { Duration::MAX };
        let guard =
            self.with_random_timeout(self.client.mutex(account).lock().expire_after(cap)).await?;
        let watch = self.watch((Work::FencedWrite, account, Mode::Exclusive), asked, &guard);
        let Some(watch) = watch else { return Ok(()) };
        let longest = if expires || is_broken { 200 } else { 10 };
        let [before, midway] = [(); 2].map(|()| self.up_to_millis(longest));
        let write = async {
            sleep(before).await;
            let written = self.ledger.credit(account, &[], &guard, self.fence, midway).await;
            if written.as_ref().is_err_and(|error| kind_of(error) == Some(ErrorKind::Lost)) {
                report(&Event::FencedOff);
            }
            written
        };
        if is_broken {
            // Its guard may not hear of this in time, so only the database can refuse it.
            self.break_lock(account, guard.token(), true).await?;
        }
        let written = tokio::select! {
            written = write => written,
            () = watch.follow() => unreachable!(),
        };
        watch.end_with(guard.release()).await?;
        written
    }

    async fn take(
        &mut self,
        acquire: Acquire,
        lock: (Work, &str, Mode),
        asked: Time,
    ) -> Result<()> {
        match self.queue(acquire, lock, asked).await? {
            Some(held) => self.hold(held).await,
            None => Ok(()),
        }
    }

    async fn hold(&mut self, held: (Watch, Guard)) -> Result<()> {
        self.linger([&held.0]).await;
        if self.rng.bool() {
            held.0.end_with(held.1.release()).await?;
        }
        Ok(())
    }

    pub(super) fn watch(
        &self,
        lock: (Work, &str, Mode),
        asked: Time,
        held: &Held,
    ) -> Option<Watch> {
        self.witness.watch(self.task, lock, asked, held)
    }

    /// Holds on for a moment, or rarely for long enough to need renewals.
    pub(super) async fn linger(&mut self, watches: impl IntoIterator<Item = &Watch>) {
        let time = self.up_to_millis(10) * if self.rng.u16(..800) == 0 { 300 } else { 1 };
        let _ = timeout(time, join_all(watches.into_iter().map(Watch::follow))).await;
    }

    pub(super) fn judge(&self, outcome: Result<()>) {
        use ErrorKind::{Busy, Lost, OutcomeUnknown, Unreachable};
        if let Err(error) = outcome
            && !matches!(kind_of(&error), Some(Busy | Lost | Unreachable | OutcomeUnknown))
        {
            let error = format!("{error:#}").chars().take(500).collect();
            report(&Event::Failed { worker: self.witness.worker, at: now(), error });
        }
    }

    pub(super) fn up_to_millis(&mut self, most: u64) -> Duration {
        Duration::from_micros(self.rng.u64(..most * 1000))
    }
}

fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref().map(fencepost::Error::kind)
}
