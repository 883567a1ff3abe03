//! Periodic keys and histories, over hours of paused time.

use futures_util::future::join_all;
use tokio::time::sleep_until;

use super::*;
use crate::once::RunStatus;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// An hourly key, whose calls are given in minutes from the start.
struct Cron {
    once: Once,
    start: Instant,
}

impl Cron {
    async fn new() -> Self {
        Self { once: patient().await.every(HOUR).keep(SECOND), start: Instant::now() }
    }

    async fn at(&self, minute: u32) -> Once {
        sleep_until(self.start + minute * MINUTE).await;
        self.once.clone()
    }

    /// Which of these calls run work that takes `lasting` minutes.
    async fn runs(&self, minutes: &[u32], lasting: u32) -> Vec<u32> {
        let call = async |minute: u32| {
            let work = async |_| {
                sleep(lasting * MINUTE).await;
                Ok::<_, Error>(minute.to_string())
            };
            let outcome = self.at(minute).await.run(work).await.unwrap();
            (!outcome.is_replayed()).then_some(minute)
        };
        join_all(minutes.iter().copied().map(call)).await.into_iter().flatten().collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_may_be_a_tenth_early_and_that_does_not_move_the_schedule() {
    let calls = [0, 3, 53, 55, 61, 110, 113, 115, 120, 173, 175];
    assert_eq!(Cron::new().await.runs(&calls, 0).await, [0, 55, 115, 175]);
}

#[tokio::test(start_paused = true)]
async fn missed_periods_are_not_made_up_for() {
    assert_eq!(Cron::new().await.runs(&[0, 160, 161, 180, 181], 0).await, [0, 160, 180]);
}

#[tokio::test(start_paused = true)]
async fn a_late_retry_does_not_make_the_next_period_be_skipped() {
    let cron = Cron::new().await;
    for hour in [0, 120] {
        claim(cron.at(hour).await).await.fail().await.unwrap();
        let calls = [hour + 50, hour + 51, hour + 60, hour + 61];
        assert_eq!(cron.runs(&calls, 0).await, [hour + 50, hour + 60]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_waiters_of_a_run_that_outlasts_its_period_do_not_pile_up() {
    let calls = [0, 1, 2, 3, 60, 61, 62];
    assert_eq!(Cron::new().await.runs(&calls, 150).await, [0, 60]);
}

#[tokio::test(start_paused = true)]
async fn an_interruption_is_refused_and_keeps_the_schedule_however_it_is_settled() {
    for settled_by_hand in [true, false] {
        let cron = Cron::new().await;
        drop(claim(cron.at(0).await).await);
        let once = cron.at(110).await;
        assert_eq!(offer(&once, "a").await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        let expected = if settled_by_hand {
            let runs = once.job().unwrap().record.client.interrupted_runs().await.unwrap();
            assert!(runs[0].finish("a").await.unwrap());
            vec![111, 120]
        } else {
            offer(&once.if_interrupted(IfInterrupted::Retry), "a").await.unwrap();
            vec![120]
        };
        assert_eq!(cron.runs(&[111, 112, 120], 0).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_no_period_settles_only_the_period_that_was_interrupted() {
    let cron = Cron::new().await;
    drop(claim(cron.at(0).await).await);
    let plain = cron.at(20).await.job().unwrap().record.client.once("job", "k");
    offer(&plain.if_interrupted(IfInterrupted::Retry), "a").await.unwrap();
    assert_eq!(cron.runs(&[60, 61, 120], 0).await, [60, 120]);
}

#[tokio::test(start_paused = true)]
async fn forgetting_starts_the_schedule_anew() {
    let cron = Cron::new().await;
    assert_eq!(cron.runs(&[0], 0).await, [0]);
    assert!(cron.at(30).await.forget().await.unwrap());
    assert_eq!(cron.runs(&[30, 60, 90], 0).await, [30, 90]);
}

#[tokio::test(start_paused = true)]
async fn forgetting_an_interrupted_run_keeps_the_schedule() {
    let cron = Cron::new().await;
    drop(claim(cron.at(0).await).await);
    assert!(cron.at(20).await.forget().await.unwrap());
    assert!(!cron.at(20).await.forget().await.unwrap(), "as after a lost reply");
    assert_eq!(cron.runs(&[20, 21, 60], 0).await, [20, 60]);
}

#[tokio::test(start_paused = true)]
async fn a_fingerprint_binds_only_its_own_period() {
    let cron = Cron::new().await;
    offer(&cron.at(0).await.fingerprint(&1), "a").await.unwrap();
    let other = offer(&cron.at(1).await.fingerprint(&2), "b").await;
    assert_eq!(other.unwrap_err().kind(), ErrorKind::FingerprintMismatch);
    assert!(!offer(&cron.at(60).await.fingerprint(&2), "b").await.unwrap().is_replayed());
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_no_period_and_one_with_it_never_repeat_each_other() {
    let cron = Cron::new().await;
    let plain = cron.once.job().unwrap().record.client.once("job", "k");
    offer(&plain, "plain").await.unwrap();
    assert_eq!(cron.runs(&[1, 2, 61], 0).await, [61]);
    sleep(2 * HOUR + MINUTE).await;
    assert_eq!(offer(&plain, "plain").await.unwrap(), Outcome::Replayed("61".to_owned()));
}

#[test]
fn a_blocking_caller_has_periods_claims_and_the_history() {
    use crate::blocking::{Begun, Client};

    let job = Client::connect("memory:").unwrap().once("job", "k").every(HOUR);
    let claim = || match job.clone().begin::<u32>().unwrap() {
        Begun::Claimed(claim) => claim,
        Begun::Replayed(value) => panic!("{value} was replayed"),
    };
    claim().fail().unwrap();
    assert_eq!(job.history().unwrap().state, RunStatus::Failed);
    claim().finish(&1).unwrap();
    assert_eq!(job.history().unwrap().state, RunStatus::Done);
    assert!(matches!(job.begin().unwrap(), Begun::Replayed(1)));
}

#[tokio::test(start_paused = true)]
async fn the_history_has_the_times_of_the_stores_clock() {
    let cron = Cron::new().await;
    let start = cron.once.history().await.unwrap().now;
    let minutes =
        |time: std::time::SystemTime| (time + SECOND).duration_since(start).unwrap().as_secs() / 60;
    cron.runs(&[5], 7).await;
    claim(cron.at(70).await).await.fail().await.unwrap();
    let history = cron.at(6 * 24 * 60).await.history().await.unwrap();
    let (success, failure) = (history.last_success.unwrap(), history.last_failure.unwrap());
    assert_eq!((history.state, success.duration), (RunStatus::Failed, 7 * MINUTE));
    let times = [success.started, failure.started, history.next_due.unwrap()];
    assert_eq!(times.map(minutes), [5, 70, 65]);
}

#[tokio::test(start_paused = true)]
async fn a_history_that_is_damaged_or_newer_decides_nothing() {
    for (body, is_newer) in
        [(&br#"{"format":1,"success":7}"#[..], false), (br#"{"format":2}"#, true)]
    {
        let once = patient().await.with_history();
        let record = store::Record { version: 1, body: body.into() };
        let history = once.job().unwrap().record.beside("history");
        history.swap(None, Some((record, DAY))).await.unwrap();
        assert!(!offer(&once, "a").await.unwrap().is_replayed());
        let seen = once.history().await.map(|it| it.last_success.is_some()).map_err(|it| it.kind());
        assert_eq!(seen, if is_newer { Err(ErrorKind::Incompatible) } else { Ok(true) });
    }
}
