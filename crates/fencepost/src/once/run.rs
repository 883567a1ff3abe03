//! A runner's mark in the store, and the two ways to settle it: with a result, or by taking it back.
//!
//! Every write expects the version of the mark, so none can touch a successor's record.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::body::{Entry, WITHDRAWAL};
use super::handle::{Ledger, new_record};
use super::key::{DEFAULT_KEEP, Fingerprint};
use crate::base::error::{Error, Result};
use crate::driver::Work;
use crate::lock::guard::Guard;
use crate::store::{Record, RecordReply};

/// How long a write is sent again through an outage. Even after the lock is lost, it may arrive
/// before the next caller does, and save a second run.
const PERSISTENCE: Duration = Duration::from_secs(5 * 60);
/// How often a running key's mark is kept anew. It is also longer than any write is on its way.
const MARK_RENEWAL: Duration = Duration::from_secs(60 * 60);
/// Some servers and proxies answer a request that is too large for them by hanging up. A record
/// over this size, which fails so often while small writes work, is taken to be such a request.
const LARGE_BYTES: usize = 16 * 1024;
const LARGE_FAILURES: u8 = 3;

#[derive(Debug)]
pub(super) struct Stake {
    pub ledger: Ledger,
    pub guard: Guard,
    /// The record that says that this runner has started.
    pub mark: Record,
    pub after_interruption: bool,
    pub fingerprint: Option<Fingerprint>,
    pub keep: Duration,
    /// An attempt to write the mark failed, so a copy of it may still be on its way.
    pub may_arrive_late: bool,
    /// Ends with the stake.
    pub renewal: JoinSet<()>,
    pub _work: Work,
}

impl Stake {
    /// Writes the mark over the record of that version, and renews it from then on.
    pub(super) async fn start(&mut self, over: Option<i64>) -> Result<RecordReply> {
        let failures = self.ledger.client.driver().failed_records();
        let reply = self.place(over).await;
        self.may_arrive_late = self.ledger.client.driver().failed_records() != failures;
        let (ledger, mark, keep) = (self.ledger.clone(), self.mark.clone(), self.mark_keep());
        self.renewal.spawn(async move {
            loop {
                sleep(MARK_RENEWAL).await;
                // The mark has days to spare, so a failure can wait for the next turn.
                let _ = ledger.swap(Some(mark.version), Some((mark.clone(), keep))).await;
            }
        });
        reply
    }

    async fn place(&self, over: Option<i64>) -> Result<RecordReply> {
        self.ledger.swap(over, Some((self.mark.clone(), self.mark_keep()))).await
    }

    /// An interruption is remembered as long as a result would be, and a week at least.
    fn mark_keep(&self) -> Duration {
        self.keep.max(DEFAULT_KEEP) + MARK_RENEWAL
    }

    /// Takes the mark back, for work that failed or never started.
    pub(super) async fn withdraw(&self) -> Result<()> {
        // The earlier run's outcome is as unknown as before, and this mark now stands for it.
        if self.after_interruption {
            return Ok(());
        }
        let removal = persist(|| self.ledger.swap(Some(self.mark.version), None), || true);
        if !self.may_arrive_late {
            return removal.await.map(drop);
        }
        let withdrawal = self.ledger.withdrawal_of(self.mark.version);
        let note = Record { body: WITHDRAWAL.into(), ..self.mark };
        let keep = self.mark_keep() + MARK_RENEWAL;
        let noting = persist(|| withdrawal.swap(None, Some((note.clone(), keep))), || true);
        let (removed, noted) = tokio::join!(removal, noting);
        removed.and(noted).map(drop)
    }

    /// Replaces the mark with the finished entry or, if the store will not take that, with a
    /// short one that still prevents a second run.
    pub(super) async fn complete(&self, entry: Entry) -> Result<()> {
        let full = new_record(&entry)?;
        let hang_ups = AtomicU8::new(0);
        let is_too_large = || hang_ups.load(Relaxed) >= LARGE_FAILURES;
        let write = || async {
            let outcome = self.replace_with(&full).await;
            if outcome.is_err() && full.body.len() > LARGE_BYTES && self.takes_small_writes().await
            {
                hang_ups.fetch_add(1, Relaxed);
            }
            outcome
        };
        match persist(write, || !is_too_large()).await {
            Ok(None) => Ok(()),
            Ok(Some(_)) => Err(self.superseded()),
            Err(outage) if outage.is_outage() && !is_too_large() => Err(outage),
            Err(refusal) => self.complete_without(&full, &refusal).await,
        }
    }

    /// Writes the mark again, as a probe.
    async fn takes_small_writes(&self) -> bool {
        match self.place(Some(self.mark.version)).await {
            Ok(RecordReply::Found(None)) => self.place(None).await.is_ok(),
            outcome => outcome.is_ok(),
        }
    }

    async fn complete_without(&self, full: &Record, refusal: &Error) -> Result<()> {
        let reason = format!("the store did not take its {} bytes: {refusal}", full.body.len());
        let (entry, not_kept) = Entry::not_kept(&self.ledger.key, self.fingerprint.clone(), reason);
        let short = new_record(&entry)?;
        match persist(|| self.replace_with(&short), || true).await? {
            None => Err(not_kept),
            // It arrived after all, but only a write's own reply says that the replicas have it.
            Some(version) if version == full.version => {
                self.replace_with(full).await?.map_or(Ok(()), |_| Err(self.superseded()))
            }
            Some(_) => Err(self.superseded()),
        }
    }

    /// Gives the version of the record that is in the way, if one is.
    async fn replace_with(&self, record: &Record) -> Result<Option<i64>> {
        let mut expected = Some(self.mark.version);
        loop {
            match self.ledger.swap(expected, Some((record.clone(), self.keep))).await? {
                RecordReply::Swapped => return Ok(None),
                RecordReply::Found(Some(other)) => return Ok(Some(other.version)),
                // The work outlasted its mark. It has succeeded all the same.
                RecordReply::Found(None) => expected = None,
            }
        }
    }

    fn superseded(&self) -> Error {
        let key = &self.ledger.key;
        Error::lost(
            format_args!("of {key}"),
            "the work finished, but another caller had taken over, whose result stands",
        )
    }
}

async fn persist<T, F>(call: impl FnMut() -> F, is_worthwhile: impl Fn() -> bool) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(250))
        .with_jitter()
        .without_max_times();
    call.retry(pauses)
        .when(|error| error.is_outage() && started.elapsed() < PERSISTENCE && is_worthwhile())
        .await
}
