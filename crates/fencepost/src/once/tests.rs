//! Faults that must strike one exact request, on `memory:` with time paused.

mod endings;
mod periodic;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::{Begun, Claim, IfInterrupted, Once, Outcome, State};
use crate::store::{self, Capabilities, Extent, Queue, Renewal, Request, Standing, Store};
use crate::store::{Identity, RecordOp, RecordReply, RecordRequest};
use crate::{Client, Error, ErrorKind, Finding, MemoryStore, Result, base::name::Name};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(24 * 3600);
const RECORD_LIMIT: usize = 100_000;

enum Fault {
    None,
    /// The request takes effect, and its reply is late.
    Slow(Duration),
    /// The request takes effect, and its reply is lost.
    Unanswered,
    Fail(Error),
    /// The request fails, and takes effect this much later all the same.
    Delayed(Duration),
    Stale(RecordReply),
}

type Script = Box<dyn FnMut(&RecordOp) -> Fault + Send>;

struct Faulty(Arc<dyn Store>, Mutex<Script>);

#[async_trait]
impl Store for Faulty {
    async fn records(&self, batch: &[RecordRequest]) -> Result<Vec<Result<RecordReply>>> {
        if batch.len() > 1 {
            // Each request meets a fault of its own.
            let mut replies = Vec::new();
            for request in batch.chunks(1) {
                replies
                    .extend(self.records(request).await.unwrap_or_else(|error| vec![Err(error)]));
            }
            return Ok(replies);
        }
        let fault = self.1.lock().unwrap()(&batch[0].op);
        let replies = match &fault {
            Fault::Fail(error) => return Err(error.clone()),
            Fault::Delayed(delay) => {
                let (store, batch, delay) = (self.0.clone(), batch.to_vec(), *delay);
                tokio::spawn(async move {
                    sleep(delay).await;
                    store.records(&batch).await
                });
                return Err(Error::unreachable("timed out"));
            }
            Fault::Stale(reply) => return Ok(vec![Ok(reply.clone())]),
            _ => self.0.records(batch).await,
        };
        match fault {
            Fault::Unanswered => return Err(Error::unreachable("hung up")),
            Fault::Slow(delay) => sleep(delay).await,
            _ => {}
        }
        replies
    }
    fn kind(&self) -> &'static str {
        self.0.kind()
    }
    fn capabilities(&self) -> Capabilities {
        Capabilities { record_bytes: RECORD_LIMIT, ..self.0.capabilities() }
    }
    fn clock(&self) -> crate::base::clock::Clock {
        self.0.clock()
    }
    async fn ping(&self) -> Result<()> {
        self.0.ping().await
    }
    async fn time(&self) -> Result<std::time::SystemTime> {
        self.0.time().await
    }
    async fn apply(&self, batch: &[Request]) -> Result<Vec<Result<Standing>>> {
        self.0.apply(batch).await
    }
    async fn renew(&self, batch: &[Renewal]) -> Result<Vec<Result<bool>>> {
        self.0.renew(batch).await
    }
    async fn inspect(&self, name: &Name, extent: Extent) -> Result<Queue> {
        self.0.inspect(name, extent).await
    }
    async fn list(&self, prefix: &str) -> Result<Vec<(Name, Queue)>> {
        self.0.list(prefix).await
    }
    async fn find_records(&self, prefix: &str, marker: &str) -> Result<Vec<(Name, store::Record)>> {
        self.0.find_records(prefix, marker).await
    }

    async fn revoke(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.0.revoke(name, handle).await
    }

    async fn evict(&self, name: &Name, handle: &[u8]) -> Result<bool> {
        self.0.evict(name, handle).await
    }
    async fn diagnose(&self) -> Result<(String, Vec<Finding>)> {
        self.0.diagnose().await
    }
}

/// The same key through a client whose record requests follow `script`, and through a sound one.
async fn rig(script: impl FnMut(&RecordOp) -> Fault + Send + 'static) -> (Once, Once, MemoryStore) {
    let memory = MemoryStore::new();
    let open = |url, context| {
        let store = Faulty(store::open(url, context)?, Mutex::new(Box::new(script)));
        Ok(Arc::new(store) as Arc<dyn Store>)
    };
    let faulty = Client::builder(memory.url()).open_with(Identity::new().unwrap(), open);
    let clients = [faulty, Client::connect(memory.url()).await];
    let [faulty, sound] = clients.map(|it| it.unwrap().once("job", "k"));
    (faulty, sound, memory)
}

fn written(op: &RecordOp) -> usize {
    match op {
        RecordOp::Swap { new: Some((record, _)), .. } => record.body.len(),
        _ => 0,
    }
}

async fn offer(once: &Once, text: &str) -> Result<Outcome<String>> {
    once.clone().run(async |_| Ok(text.to_owned())).await
}

async fn claim(once: Once) -> Claim<String> {
    let Begun::Claimed(claim) = once.begin().await.unwrap() else { panic!("replayed") };
    claim
}

#[tokio::test(start_paused = true)]
async fn a_run_takes_three_record_requests_and_a_replay_one() {
    let count = Arc::new(AtomicU32::new(0));
    let counter = count.clone();
    let (once, ..) = rig(move |_| (counter.fetch_add(1, SeqCst), Fault::None).1).await;
    offer(&once, "a").await.unwrap();
    assert_eq!(count.swap(0, SeqCst), 3);
    offer(&once, "b").await.unwrap();
    assert_eq!(count.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn stale_reads_cause_no_second_run() {
    let (stale, sound, _) = rig(|op| match op {
        RecordOp::Read => Fault::Stale(RecordReply::Found(None)),
        RecordOp::Swap { .. } => Fault::None,
    })
    .await;
    offer(&sound, "a").await.unwrap();
    assert_eq!(offer(&stale, "b").await.unwrap(), Outcome::Replayed("a".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_is_busy_with_duplicates_does_not_hide_the_result() {
    let mut requests = 0..;
    let (hasty, sound, _) = rig(move |_| match requests.next() {
        Some(0..=2) => Fault::Stale(RecordReply::Found(None)),
        _ => Fault::None,
    })
    .await;
    offer(&sound, "a").await.unwrap();
    let _duplicate = sound.job().unwrap().lock(sound.wait()).await.unwrap();
    let hasty = hasty.timeout(Duration::ZERO);
    let busy = offer(&hasty, "b").await.unwrap_err().to_string();
    assert!(busy.starts_with(r#"key "k" of "job" is busy"#), "{busy}");
    assert_eq!(offer(&hasty, "b").await.unwrap(), Outcome::Replayed("a".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_under_way_is_busy_and_not_replayed() {
    let (first, second, _) = rig(|_| Fault::None).await;
    let _running = claim(first).await;
    assert_eq!(second.try_run(async |_| Ok::<_, Error>(())).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_mark_whose_reply_never_comes_is_taken_back() {
    let (deaf, sound, _) =
        rig(|op| if written(op) > 0 { Fault::Unanswered } else { Fault::None }).await;
    assert_eq!(offer(&deaf, "a").await.unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(offer(&sound, "b").await.unwrap(), Outcome::Ran("b".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_ends_on_time_at_each_slow_request_and_leaves_no_mark() {
    for slow in 0..2 {
        let mut requests = 0..;
        let (once, sound, _) = rig(move |_| match requests.next() == Some(slow) {
            true => Fault::Slow(4 * SECOND),
            false => Fault::None,
        })
        .await;
        let started = Instant::now();
        let error = offer(&once.timeout(SECOND), "a").await.unwrap_err();
        assert_eq!((error.kind(), started.elapsed()), (ErrorKind::Unreachable, SECOND * 5 / 4));
        assert_eq!(offer(&sound, "b").await.unwrap(), Outcome::Ran("b".to_owned()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_a_timeout_waits_for_the_store_and_is_told_its_reason() {
    let (once, _, memory) = rig(|_| Fault::None).await;
    memory.set_reachable(false);
    let started = Instant::now();
    let error = offer(&once.clone().timeout(20 * SECOND), "a").await.unwrap_err();
    assert!(error.to_string().contains("told to be unreachable"), "{error}");
    assert_eq!(started.elapsed().as_secs(), 20);

    let once = once.timeout(20 * SECOND).every(DAY);
    let (outcome, ()) = tokio::join!(offer(&once, "a"), async {
        sleep(15 * SECOND).await;
        memory.set_reachable(true);
    });
    assert!(!outcome.unwrap().is_replayed());
}

#[tokio::test(start_paused = true)]
async fn a_lock_that_is_lost_while_the_mark_is_written_is_taken_again() {
    let (mut requests, mut removals) = (0.., 0..9);
    let (once, _, memory) = rig(move |op| match (requests.next(), op) {
        (Some(1), _) => Fault::Slow(2 * SECOND),
        // The next turn must wait for this, or it finds its own mark.
        (_, RecordOp::Swap { expected: Some(_), new: None }) if removals.next().is_some() => {
            Fault::Fail(Error::unreachable("reset"))
        }
        _ => Fault::None,
    })
    .await;
    let name = once.lock_name().unwrap();
    let (running, revoked) = tokio::join!(claim(once), async {
        sleep(SECOND).await;
        memory.revoke(&name)
    });
    assert_eq!(revoked, 1);
    assert!(running.check().is_ok() && !running.after_interruption());
}

#[tokio::test(start_paused = true)]
async fn a_caller_whose_lock_is_broken_unawares_spares_its_successors_mark() {
    let newer = crate::Token::new(i64::MAX).unwrap();
    let key = super::Key::new("job", "k").unwrap();
    let body = super::RecordBody::started(&key, None, newer, DAY, None);
    let mark = super::handle::new_record(body.encode()).unwrap();
    let version = mark.version;
    let (once, ..) = rig(move |op| match op {
        RecordOp::Read | RecordOp::Swap { expected: None, new: None } => Fault::None,
        RecordOp::Swap { expected, .. } => {
            assert_ne!(*expected, Some(version), "the successor's mark was overwritten");
            Fault::Stale(RecordReply::Found(Some(mark.clone())))
        }
    })
    .await;
    let once = once.if_interrupted(IfInterrupted::Retry);
    assert_eq!(once.try_run(async |_| Ok::<_, Error>(())).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_result_that_the_store_will_not_take_still_marks_the_key_done() {
    for refusal in [Error::new(ErrorKind::Store, "packet too large"), Error::unreachable("reset")] {
        let (once, sound, _) = rig(move |op| match written(op) > 50_000 {
            true => Fault::Fail(refusal.clone()),
            false => Fault::None,
        })
        .await;
        for once in [once, sound] {
            let error = offer(&once, &"x".repeat(60_000)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ResultNotKept, "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_result_that_arrived_unanswered_is_not_given_up() {
    let (once, sound, _) =
        rig(|op| if written(op) > 50_000 { Fault::Unanswered } else { Fault::None }).await;
    let text = "x".repeat(60_000);
    let started = Instant::now();
    let unconfirmed = claim(once).await.finish(&text).await.unwrap_err();
    assert_eq!(unconfirmed.kind(), ErrorKind::Unreachable);
    assert!((299..=301).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
    assert!(offer(&sound, "b").await.unwrap() == Outcome::Replayed(text));
}

#[tokio::test(start_paused = true)]
async fn a_large_result_is_kept_once_a_store_that_only_read_writes_again() {
    let mut writes = 0..;
    let (once, sound, _) = rig(move |op| {
        match written(op) > 0 && writes.next().is_some_and(|write| (1..60).contains(&write)) {
            true => Fault::Fail(Error::unreachable("NOREPLICAS")),
            false => Fault::None,
        }
    })
    .await;
    let text = "x".repeat(60_000);
    assert!(!offer(&once, &text).await.unwrap().is_replayed());
    assert!(offer(&sound, "b").await.unwrap() == Outcome::Replayed(text));
}

#[tokio::test(start_paused = true)]
async fn work_that_ends_in_an_outage_is_returned_and_recorded_afterwards() {
    let (once, sound, memory) = rig(|_| Fault::None).await;
    let text = "x".repeat(60_000);
    let work = once.run(async |_| {
        memory.set_reachable(false);
        Ok::<_, Error>(text.clone())
    });
    assert!(!work.await.unwrap().is_replayed());
    assert_eq!(offer(&sound, "b").await.unwrap_err().kind(), ErrorKind::Unreachable);

    sleep(60 * SECOND).await;
    memory.set_reachable(true);
    sleep(SECOND).await;
    assert!(offer(&sound, "b").await.unwrap() == Outcome::Replayed(text));
}

#[tokio::test(start_paused = true)]
async fn a_mark_that_arrives_after_it_was_withdrawn_counts_for_nothing() {
    // The mark's first copy is late. Either the others are too, or one gets through and work fails.
    for late_copies in [3, 1] {
        let mut marks = 0..;
        let (once, sound, memory) = rig(move |op| {
            match written(op) > 20 && marks.next().is_some_and(|mark| mark < late_copies) {
                true => Fault::Delayed(60 * SECOND),
                false => Fault::None,
            }
        })
        .await;
        let failing = once.fingerprint(&1).run(async |_| Err::<(), _>(Error::invalid("declined")));
        failing.await.unwrap_err();
        sleep(DAY).await;
        assert!(sound.record().await.unwrap().is_none());
        let operator = Client::connect(memory.url()).await.unwrap();
        assert!(operator.interrupted_runs().await.unwrap().is_empty());
        let sound = if late_copies == 1 { sound.fingerprint(&2) } else { sound };
        assert!(!claim(sound).await.after_interruption());
    }
}

async fn patient() -> Once {
    Client::builder("memory:").lease(DAY).connect().await.unwrap().once("job", "k")
}

#[tokio::test(start_paused = true)]
async fn a_result_is_kept_for_a_week() {
    let once = patient().await;
    offer(&once, "a").await.unwrap();
    sleep(7 * DAY - SECOND).await;
    assert!(offer(&once, "b").await.unwrap().is_replayed());
    sleep(2 * SECOND).await;
    assert!(!offer(&once, "c").await.unwrap().is_replayed());
}

#[tokio::test(start_paused = true)]
async fn the_interruption_of_a_run_of_any_length_is_remembered_for_a_week() {
    let once = patient().await.keep(SECOND);
    let running = claim(once.clone()).await;
    sleep(30 * DAY + 1800 * SECOND).await;
    assert_eq!(once.record().await.unwrap().unwrap().state(), State::Running);
    drop(running);
    sleep(7 * DAY).await;
    assert_eq!(offer(&once, "b").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    sleep(DAY).await;
    assert!(once.record().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_result_is_recorded_though_the_store_has_lost_its_mark() {
    let once = patient().await;
    let running = claim(once.clone()).await;
    let handle = &once.job().unwrap().record;
    handle.swap(handle.read().await.unwrap().map(|mark| mark.version), None).await.unwrap();
    running.finish(&"a".to_owned()).await.unwrap();
    assert_eq!(offer(&once, "b").await.unwrap(), Outcome::Replayed("a".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn an_old_mark_is_an_interruption_even_if_tokens_have_started_again() {
    let once = patient().await;
    let handle = &once.job().unwrap().record;
    let body = br#"{"format":1,"state":{"started":{"token":9223372036854775807}}}"#;
    let mark = store::Record { version: 1, body: body.as_slice().into() };
    handle.swap(None, Some((mark, DAY))).await.unwrap();
    let error = once.try_run(async |_| Ok::<_, Error>(())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test(start_paused = true)]
async fn a_mark_that_does_not_name_its_key_is_listed_and_settled() {
    let once = patient().await;
    let handle = &once.job().unwrap().record;
    let body = br#"{"format":1,"state":{"started":{"token":1}}}"#.as_slice().into();
    handle.swap(None, Some((store::Record { version: 1, body }, DAY))).await.unwrap();
    let [run] = &handle.client.interrupted_runs().await.unwrap()[..] else { panic!("not one") };
    assert_eq!((run.scope(), run.key(), run.lock_name()), (None, None, &*handle.lock_name()));
    assert!(run.finish("a").await.unwrap());
    assert_eq!(offer(&once, "b").await.unwrap(), Outcome::Replayed("a".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_settled_result_is_kept_as_long_as_its_run_asked() {
    for keep in [30 * DAY, DAY] {
        let once = patient().await.keep(keep);
        drop(claim(once.clone()).await);
        assert_eq!(offer(&once, "a").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        let runs = once.job().unwrap().record.client.interrupted_runs().await.unwrap();
        assert!(runs[0].finish("a").await.unwrap());
        sleep(keep - SECOND).await;
        assert_eq!(offer(&once, "b").await.unwrap(), Outcome::Replayed("a".to_owned()));
        sleep(2 * SECOND).await;
        assert!(!offer(&once, "c").await.unwrap().is_replayed());
    }
}
