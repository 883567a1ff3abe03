//! How a run ends when its writes are late or refused, or its lock is gone.

use super::*;

fn is_mark(op: &RecordOp) -> bool {
    matches!(op, RecordOp::Swap { new: Some((record, _)), .. }
        if str::from_utf8(&record.body).unwrap().contains("started"))
}

/// The first copy of the first mark fails, and arrives ten minutes later.
fn late_first_mark() -> impl FnMut(&RecordOp) -> Fault + Send {
    let mut marks = 0..;
    move |op| match is_mark(op) && marks.next() == Some(0) {
        true => Fault::Delayed(600 * SECOND),
        false => Fault::None,
    }
}

#[tokio::test(start_paused = true)]
async fn a_mark_that_arrives_after_its_run_was_forgotten_counts_for_nothing() {
    let (once, sound, _) = rig(late_first_mark()).await;
    offer(&once, "a").await.unwrap();
    assert!(sound.forget().await.unwrap());
    sleep(601 * SECOND).await;
    assert_eq!(offer(&sound, "b").await.unwrap(), Outcome::Ran("b".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_late_mark_that_met_another_record_is_withdrawn_through_an_outage() {
    let (mut late, started) = (late_first_mark(), Instant::now());
    let (once, sound, _) = rig(move |op| match op {
        RecordOp::Read => Fault::Stale(RecordReply::Found(None)),
        _ if is_mark(op) || started.elapsed() > 60 * SECOND => late(op),
        _ => Fault::Fail(Error::unreachable("reset")),
    })
    .await;
    offer(&sound, "a").await.unwrap();
    assert_eq!(offer(&once, "b").await.unwrap_err().kind(), ErrorKind::Unreachable);
    sound.forget().await.unwrap();
    sleep(601 * SECOND).await;
    assert_eq!(offer(&sound, "c").await.unwrap(), Outcome::Ran("c".to_owned()));
}

#[tokio::test(start_paused = true)]
async fn a_large_result_is_kept_though_its_first_writes_are_cut_off() {
    let mut writes = 0..;
    let (once, sound, _) = rig(move |op| match written(op) > 50_000 && writes.next() < Some(30) {
        true => Fault::Fail(Error::unreachable("reset")),
        false => Fault::None,
    })
    .await;
    let text = "x".repeat(60_000);
    claim(once).await.finish(&text).await.unwrap();
    assert!(offer(&sound, "b").await.unwrap() == Outcome::Replayed(text));
}

#[tokio::test(start_paused = true)]
async fn a_result_over_the_stores_limit_is_not_sent() {
    let (once, sound, _) = rig(|_| Fault::None).await;
    for once in [once, sound] {
        let error = offer(&once, &"x".repeat(RECORD_LIMIT)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResultNotKept);
        assert!(error.to_string().contains("its limit is 100000"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn settling_an_interrupted_run_does_not_wait_for_its_lock_for_ever() {
    let (once, _, memory) = rig(|_| Fault::None).await;
    let operator = Client::connect(memory.url()).await.unwrap();
    drop(claim(once.clone()).await);
    sleep(SECOND).await;
    let run = operator.interrupted_runs().await.unwrap().remove(0);

    let stuck = once.job().unwrap().lock(once.wait()).await.unwrap();
    let forgotten = tokio::time::timeout(6 * SECOND, run.forget()).await.unwrap();
    assert_eq!(forgotten.unwrap_err().kind(), ErrorKind::Busy);
    drop(stuck);

    let _retry = claim(once.if_interrupted(IfInterrupted::Retry)).await;
    assert!(!tokio::time::timeout(6 * SECOND, run.finish("a")).await.unwrap().unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_task_that_renews_a_mark_ends_with_its_run() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (once, ..) = rig(|_| Fault::None).await;
    claim(once.clone()).await.fail().await.unwrap();
    sleep(SECOND).await;
    let idle = tasks();
    let running = claim(once.clone()).await;
    sleep(SECOND).await;
    assert_eq!(tasks(), idle + 1);
    drop(running);
    sleep(SECOND).await;
    assert_eq!(tasks(), idle);
}

/// Has a successor take the key over and finish, unknown to the runner.
async fn overtake(successor: &Once, memory: &MemoryStore) {
    assert_eq!(memory.revoke_unheard(&successor.lock_name().unwrap()), 1);
    offer(&successor.clone().if_interrupted(IfInterrupted::Retry), "successor").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn work_that_finished_has_its_result_returned_though_it_was_overtaken() {
    let (once, successor, memory) = rig(|_| Fault::None).await;
    let outcome = once.run(async |_| {
        overtake(&successor, &memory).await;
        Ok::<_, Error>("first".to_owned())
    });
    assert_eq!(outcome.await.unwrap(), Outcome::Ran("first".to_owned()));
    assert_eq!(offer(&successor, "c").await.unwrap(), Outcome::Replayed("successor".to_owned()));
}

#[test]
fn so_has_blocking_work() {
    let memory = MemoryStore::new();
    let job = || crate::blocking::Client::connect(memory.url()).unwrap().once("job", "k");
    let outcome = job().run(|attempt| {
        memory.revoke(attempt.lock_name());
        job().if_interrupted(IfInterrupted::Retry).run(|_| Ok::<_, Error>(2)).map(|_| 1)
    });
    assert_eq!(outcome.unwrap(), Outcome::Ran(1));
    assert_eq!(job().run(|_| Ok::<_, Error>(3)).unwrap(), Outcome::Replayed(2));
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn each_doubtful_outcome_is_logged_with_its_key_and_counted_once() {
    use std::io::{Read, Seek};

    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    let _counting = metrics::set_default_local_recorder(&recorder);
    let mut log = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(log.clone()).finish();
    // With one subscriber only, tracing lets another test's thread switch a log line off for good.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _logging = tracing::subscriber::set_default(subscriber);
    let (once, other, memory) = rig(|_| Fault::None).await;

    let overtaken = claim(once.clone()).await;
    overtake(&other, &memory).await;
    overtaken.finish(&String::new()).await.unwrap_err();
    once.forget().await.unwrap();
    offer(&once, &"x".repeat(RECORD_LIMIT)).await.unwrap_err();
    once.forget().await.unwrap();
    let cut_off = claim(once.clone()).await;
    memory.set_reachable(false);
    cut_off.finish(&String::new()).await.unwrap_err();
    sleep(600 * SECOND).await;
    memory.set_reachable(true);
    offer(&once, "a").await.unwrap_err();

    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    let metrics = recorder.snapshotter().snapshot().into_vec();
    for outcome in ["rerun", "superseded", "not_kept", "unrecorded", "refused"] {
        let fields = format!(r#"scope="job" key="k" outcome="{outcome}""#);
        assert_eq!(text.matches(&fields).count(), 1, "{outcome} in {text}");
        let counted = metrics.iter().find(|it| it.0.key().labels().any(|it| it.value() == outcome));
        assert_eq!(counted.map(|it| &it.3), Some(&DebugValue::Counter(1)), "{outcome}");
    }
}
