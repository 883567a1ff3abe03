//! Tries on the live store all that a lock and a run-once record need, so that a missing right
//! shows now, and not at the first wait or renewal.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout};

use super::Client;
use crate::base::diagnosis::{Diagnosis, Finding, Severity};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::name::Name;
use crate::base::request::LockRequest;
use crate::base::ticket::Kind;
use crate::base::timeout::{PATIENCE, within};
use crate::driver::{Driver, Ending, TicketWatch};
use crate::store::{Extent, Record, RecordOp, RecordReply, RecordRequest};

const NAME: &str = "fencepost-doctor";
/// A lease should last this many round trips, so that a renewal has time for a second attempt.
const ROUND_TRIPS_IN_A_LEASE: u32 = 4;
/// How far the store's clock may be from ours without a finding.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);

/// It leaves when it is dropped.
struct TestTicket<'a>(&'a Driver, Arc<TicketWatch>);

impl Client {
    /// Checks the store's settings against the promises, and tries a test lock's whole life: it
    /// joins, waits, is woken, renews and leaves. It also writes and deletes a test record, and
    /// compares the round trip with the lease, and the store's clock with this host's.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves nothing held.
    pub async fn diagnose(&self) -> Result<Diagnosis> {
        let (server, mut findings) = self.driver().diagnose().await?;
        // A store can be too slow for any lock, and still answer this.
        let started = Instant::now();
        let ping = self.driver().ping().await.map(|()| started.elapsed()).ok();
        let round_trip = self.time_a_lock().await;
        let tried = match &round_trip {
            Ok(round_trip) => self.try_everything(*round_trip, &mut findings).await,
            Err(error) => Err(failed("a test lock", error)),
        };
        findings.extend(tried.err());
        let round_trip = round_trip.ok();
        findings.extend(round_trip.or(ping).and_then(|time| too_slow(time, self.driver().lease())));
        findings.extend(self.compare_clocks().await);
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        Ok(Diagnosis { server, round_trip, findings })
    }

    /// The best of three, as the first may pay for loading scripts or opening a connection.
    async fn time_a_lock(&self) -> Result<Duration> {
        // One fixed name, since some layouts keep a counter for each mutex.
        let name = self.namespace().name(NAME)?;
        let request = LockRequest { max_waiters: 0, ..LockRequest::new(name, Kind::Mutex) };
        let mut best = Duration::MAX;
        for _ in 0..3 {
            let started = Instant::now();
            let ticket = TestTicket::join(self.driver(), request.clone());
            let outcome = ticket.1.granted().await;
            best = best.min(started.elapsed());
            match outcome {
                Ok(_) => ticket.leave().await?,
                // Another check has it.
                Err(Ending::Busy) => {}
                Err(ending) => return Err(ticket.1.error(ending)),
            }
        }
        Ok(best)
    }

    /// Stops at the first step that fails.
    async fn try_everything(
        &self,
        round_trip: Duration,
        findings: &mut Vec<Finding>,
    ) -> Result<(), Finding> {
        let (driver, patience) = (self.driver(), PATIENCE + 4 * round_trip);
        let random = getrandom::u64().unwrap_or_else(|_| std::process::id().into());
        let name = self.namespace().name(&format!("{NAME}-{random:016x}"));
        let request = LockRequest::new(name.map_err(|it| failed("a test lock", &it))?, Kind::Write);

        let holder = TestTicket::join(driver, request.clone());
        step("a test lock", patience, holder.granted()).await?;
        let waiter = TestTicket::join(driver, request.clone());
        step("waiting for a test lock", patience, waiter.answered(waiter.1.contact())).await?;
        step("renewing a test lock", patience, holder.answered(driver.probe(&holder.1))).await?;
        step("looking at a test lock", patience, driver.inspect(&request.name, Extent::Everyone))
            .await?;
        step("releasing a test lock", patience, holder.leave()).await?;
        if timeout(patience, waiter.1.granted()).await.is_err() {
            step("polling a test lock", patience, waiter.answered(driver.probe(&waiter.1))).await?;
            findings.push(Finding::new(
                "wake-ups",
                Severity::Note,
                format!("a waiter was not woken within {patience:.1?}, so hand-offs are slow"),
                "let this user send and receive the store's notifications, also through a proxy",
            ));
        }
        step("handing a test lock over", patience, waiter.granted()).await?;
        step("releasing a test lock", patience, waiter.leave()).await?;

        let name = self.namespace().run_once_name(&random.to_be_bytes().repeat(4));
        step("a test run-once record", 3 * patience, try_a_record(driver, name)).await
    }

    async fn compare_clocks(&self) -> Option<Finding> {
        let before = SystemTime::now();
        let theirs = match self.driver().time().await {
            Ok(time) => time,
            Err(error) => {
                let problem = format!("the store's clock could not be read: {error}");
                return Some(Finding::new("clock", Severity::Note, problem, "mend that cause"));
            }
        };
        clock_offset(before, theirs, SystemTime::now())
    }
}

impl<'a> TestTicket<'a> {
    fn join(driver: &'a Driver, request: LockRequest) -> Self {
        Self(driver, driver.join(request, None))
    }

    /// A waiter would sit out an outage, whose cause is what we are after.
    async fn granted(&self) -> Result<()> {
        self.answered(self.1.contact()).await?;
        self.1.granted().await.map(drop).map_err(|ending| self.1.error(ending))
    }

    /// The store's answer, or the error with which the ticket ends first.
    async fn answered(&self, answer: impl Future<Output = Result<()>>) -> Result<()> {
        let ending = async {
            match self.1.granted().await {
                Ok(_) => self.1.ended(false).await,
                Err(ending) => ending,
            }
        };
        tokio::select! {
            biased;
            ending = ending => Err(self.1.error(ending)),
            answer = answer => answer,
        }
    }

    async fn leave(&self) -> Result<()> {
        self.0.leave(&self.1).wait().await
    }
}

impl Drop for TestTicket<'_> {
    fn drop(&mut self) {
        self.0.leave(&self.1);
    }
}

async fn try_a_record(driver: &Driver, name: Name) -> Result<()> {
    let record = Record { version: 1, body: Arc::default() };
    let write = RecordOp::Swap { expected: None, new: Some((record, Duration::from_secs(60))) };
    for op in [RecordOp::Read, write, RecordOp::Swap { expected: Some(1), new: None }] {
        let is_read = matches!(op, RecordOp::Read);
        let reply = driver.record(RecordRequest { name: name.clone(), op }).await?;
        if !is_read && reply != RecordReply::Swapped {
            return Err(Error::new(ErrorKind::Store, "the store did not keep it"));
        }
    }
    Ok(())
}

async fn step<T>(
    what: &str,
    patience: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<(), Finding> {
    within(patience, call).await.map(drop).map_err(|error| failed(what, &error))
}

fn failed(what: &str, error: &Error) -> Finding {
    let (code, remedy) = match error.kind() {
        ErrorKind::Refused => ("rights", "grant this user the right that the message names"),
        _ => ("lock", "mend the other findings, or see the server's log"),
    };
    Finding::new(code, Severity::Error, format!("{what} failed: {error}"), remedy)
}

fn too_slow(round_trip: Duration, lease: Duration) -> Option<Finding> {
    let needed = round_trip * ROUND_TRIPS_IN_A_LEASE;
    (needed > lease).then(|| {
        let problem = format!(
            "an answer takes {round_trip:.1?}, so with a lease of {lease:?} one slow renewal loses it"
        );
        let remedy = format!("use a lease of {} s or more", needed.as_secs() + 1);
        Finding::new("lease", Severity::Warning, problem, remedy)
    })
}

/// The store read its clock between two readings of ours.
fn clock_offset(before: SystemTime, theirs: SystemTime, after: SystemTime) -> Option<Finding> {
    let ahead = theirs.duration_since(after).map(|offset| (offset, "ahead of"));
    let (offset, side) = ahead.or(before.duration_since(theirs).map(|it| (it, "behind"))).ok()?;
    (offset > CLOCK_TOLERANCE).then(|| {
        let problem = format!(
            "the store's clock is {} s {side} this host's, which is harmless until the store's is \
             set: a step forward ends leases early, and a step back makes them last",
            offset.as_secs()
        );
        Finding::new("clock", Severity::Note, problem, "keep both right with NTP, without steps")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offset_that_the_round_trip_cannot_explain_is_found() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let problem = |theirs| clock_offset(at(100), at(theirs), at(120)).map(|it| it.problem);
        assert_eq!([95, 110, 125].map(problem), [None, None, None]);
        assert!(problem(40).unwrap().contains("60 s behind"));
        assert!(problem(420).unwrap().contains("300 s ahead of"));
    }
}
