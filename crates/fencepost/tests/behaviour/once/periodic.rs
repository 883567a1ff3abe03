//! Periodic keys, by each store's clock, and the history of a key.

use std::time::SystemTime;

use fencepost::Outcome;
use fencepost::once::RunStatus;
use futures_util::future::join_all;

use super::{claim, offer, recharge};
use crate::harness::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(many_callers_in_one_period_have_one_success),
        case!(successes_move_the_due_time_on_by_whole_periods),
        case!(a_history_tells_the_five_states_apart),
    ]
}

const HOUR: Duration = secs(3600);

async fn many_callers_in_one_period_have_one_success(env: Env) {
    let clients = [env.client().await, env.client().await];
    let hourly = |n: u32| recharge(&clients[n as usize % 2]).every(HOUR).keep(ms(1));
    claim(hourly(0)).await.fail().await.unwrap();
    let due = hourly(1).history().await.unwrap().next_due.unwrap();

    let outcomes = join_all((0..8).map(async |n| offer(hourly(n), n).await.unwrap())).await;
    assert_eq!(outcomes.iter().filter(|outcome| !outcome.is_replayed()).count(), 1);
    assert!(outcomes.iter().all(|outcome| outcome.into_inner() == outcomes[0].into_inner()));
    assert_eq!(hourly(1).history().await.unwrap().next_due, Some(due + HOUR));
}

async fn successes_move_the_due_time_on_by_whole_periods(env: Env) {
    let (a, period) = (env.client().await, secs(1));
    let job = || recharge(&a).every(period);
    assert_eq!(offer(job(), 1).await.unwrap(), Outcome::Ran(1));
    let first = job().history().await.unwrap().next_due.unwrap();
    wait::until("it is due", || async { !offer(job(), 2).await.unwrap().is_replayed() }).await;

    let history = job().history().await.unwrap();
    assert!(history.now + period / 10 >= first, "it ran early: {history:?}");
    let moved = history.next_due.unwrap().duration_since(first).unwrap();
    assert!(moved >= period && moved.subsec_nanos() == 0, "it moved by {moved:?}");
}

async fn a_history_tells_the_five_states_apart(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let job = || recharge(&a).with_history();
    let history = async || recharge(&b).history().await.unwrap();
    let before = history().await;
    assert_eq!((before.state, before.last_success), (RunStatus::Unknown, None));
    // The store is on this host.
    let skew = SystemTime::now().duration_since(before.now).unwrap_or_else(|it| it.duration());
    assert!(skew < secs(600), "the store's clock is off by {skew:?}");

    claim(job()).await.fail().await.unwrap();
    assert_eq!(history().await.state, RunStatus::Failed);
    let running = claim(job()).await;
    assert_eq!(history().await.state, RunStatus::Running);
    sleep(ms(200)).await;
    running.finish(&1).await.unwrap();

    let done = history().await;
    assert_eq!((done.state, done.next_due), (RunStatus::Done, None));
    let success = done.last_success.unwrap();
    assert!(done.last_failure.is_some() && !success.host.is_empty());
    assert!(success.duration >= ms(200) && success.pid == std::process::id());
    assert!(success.started + success.duration <= done.now + ms(5), "{success:?}");

    job().forget().await.unwrap();
    assert_eq!(history().await.state, RunStatus::Unknown);
    drop(claim(job()).await);
    wait::until("it is interrupted", || async { history().await.state == RunStatus::Interrupted })
        .await;
    assert_eq!(history().await.last_success, Some(success));
    assert_eq!(b.interrupted_runs().await.unwrap().len(), 1);
}
