//! Run-once when a runner dies, pauses, is cancelled or loses its link.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use fencepost::once::{IfInterrupted, Once, State};
use fencepost::{Error, Outcome};

use super::{claim, must_not_run, offer, recharge, state};
use crate::harness::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(after_a_crash_the_caller_chooses_between_retry_and_refusal),
        case!(interrupted_runs_are_listed_and_settled),
        case!(a_paused_runner_cannot_touch_its_successors_record),
        case!(a_paused_runner_without_a_successor_is_still_recorded),
        case!(work_is_stopped_when_its_lock_is_broken),
        case!(a_broken_lock_is_reported_unless_the_result_was_recorded),
        case!(a_call_that_is_cancelled_before_its_work_leaves_no_mark),
        case!(a_result_is_recorded_though_its_caller_is_gone),
        case!(a_replay_costs_one_round_trip).needs(Need::Link),
        case!(a_result_is_recorded_through_a_broken_link).needs(Need::Link),
    ]
}

fn at_least_once(once: Once) -> Once {
    once.if_interrupted(IfInterrupted::Retry)
}

async fn after_a_crash_the_caller_chooses_between_retry_and_refusal(env: Env) {
    let (a, b) = (env.host(SHORT).await, env.client().await);
    let doomed = claim(recharge(&a.client).fingerprint(&500)).await;
    assert!(!doomed.after_interruption());
    a.crash();
    assert_eq!(kind_of(offer(recharge(&b), 2).await), ErrorKind::OutcomeUnknown);
    assert_eq!(state(&b).await, Some(State::Interrupted));

    // A retry that fails leaves the first run's outcome as unknown as it was.
    let retry = claim(at_least_once(recharge(&b))).await;
    assert!(retry.after_interruption() && retry.token() > doomed.token());
    retry.fail().await.unwrap();
    assert_eq!(kind_of(offer(recharge(&b), 2).await), ErrorKind::OutcomeUnknown);
    let other_request = recharge(&b).fingerprint(&900);
    assert_eq!(kind_of(offer(other_request, 2).await), ErrorKind::FingerprintMismatch);

    claim(at_least_once(recharge(&b))).await.finish(&3).await.unwrap();
    assert_eq!(offer(recharge(&b), 4).await.unwrap(), Outcome::Replayed(3));
}

async fn interrupted_runs_are_listed_and_settled(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let job = |key: &str| a.once("job", key);
    let keys = ["applied \"\n😀", "not applied", "retried", &"k".repeat(4096)];
    let elsewhere = env.builder().namespace(format!("{}-b", env.namespace()));
    drop(claim(elsewhere.connect().await.unwrap().once("job", "elsewhere")).await);
    for key in keys {
        drop(claim(job(key).fingerprint(&1)).await);
        assert_eq!(kind_of(offer(job(key), 1).await), ErrorKind::OutcomeUnknown);
    }
    offer(job("finished"), 1).await.unwrap();
    let _running = claim(job("running")).await;

    let runs = b.interrupted_runs().await.unwrap();
    let listed: Vec<_> = runs.iter().map(|run| run.scope().zip(run.key())).collect();
    let named = |index: usize| Some(("job", keys[index]));
    assert_eq!(listed, [None, named(0), named(1), named(2)]);
    let [too_long, applied, not_applied, retried] = &runs[..] else { unreachable!() };
    assert_eq!(too_long.lock_name(), job(keys[3]).lock_name().unwrap());

    assert!(applied.finish(&7).await.unwrap() && not_applied.forget().await.unwrap());
    assert_eq!(offer(job(keys[0]), 2).await.unwrap(), Outcome::Replayed(7));
    let other_request = job(keys[0]).fingerprint(&2);
    assert_eq!(kind_of(offer(other_request, 2).await), ErrorKind::FingerprintMismatch);
    assert_eq!(offer(job("not applied"), 2).await.unwrap(), Outcome::Ran(2));

    // A listing that is out of date cannot undo a later success.
    offer(at_least_once(job("retried")), 3).await.unwrap();
    assert!(!retried.forget().await.unwrap() && !retried.finish(&4).await.unwrap());
    assert_eq!(offer(job("retried"), 5).await.unwrap(), Outcome::Replayed(3));
    assert_eq!(b.interrupted_runs().await.unwrap().len(), 1);
}

async fn a_paused_runner_cannot_touch_its_successors_record(env: Env) {
    let (a, b) = (env.host(SHORT).await, env.client().await);
    let keys = ["running", "finished", "failing"];
    let [one, two, three] = keys.map(|key| claim(a.client.once("job", key)));
    let stale = tokio::join!(one, two, three);
    a.freeze();
    let [one, two, three] = keys.map(|key| claim(at_least_once(b.once("job", key))));
    let successors = tokio::join!(one, two, three);
    successors.1.finish(&2).await.unwrap();
    a.thaw();

    assert_eq!(kind_of(stale.0.finish(&1).await), ErrorKind::Lost);
    assert_eq!(kind_of(stale.1.finish(&1).await), ErrorKind::Lost);
    assert_eq!(kind_of(stale.2.fail().await), ErrorKind::Lost);
    assert_eq!(b.once("job", "failing").record().await.unwrap().unwrap().state(), State::Running);
    successors.0.finish(&2).await.unwrap();
    successors.2.finish(&2).await.unwrap();
    for key in keys {
        assert_eq!(offer(b.once("job", key), 3).await.unwrap(), Outcome::Replayed(2));
    }
}

async fn a_paused_runner_without_a_successor_is_still_recorded(env: Env) {
    let (a, b) = (env.host(SHORT).await, env.client().await);
    let late = claim(recharge(&a.client)).await;
    a.freeze();
    env.until_queue_of(late.lock_name(), 0, 0).await;
    a.thaw();
    late.finish(&1).await.unwrap();
    assert_eq!(offer(recharge(&b), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn work_is_stopped_when_its_lock_is_broken(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client().await);
    let operator = &b;
    let outcome = recharge(&a).run(async |attempt| {
        operator.break_lock(attempt.lock_name(), attempt.token()).await?.unwrap();
        std::future::pending::<fencepost::Result<u32>>().await
    });
    assert_eq!(kind_of(promptly("the work is stopped", outcome).await), ErrorKind::Lost);
    assert!(claim(at_least_once(recharge(&b))).await.after_interruption());
}

async fn a_broken_lock_is_reported_unless_the_result_was_recorded(env: Env) {
    let (a, b) = (env.client_with(LONG).await, env.client().await);
    let broken_claim = async |once| {
        let claim = claim(once).await;
        b.break_lock(claim.lock_name(), claim.token()).await.unwrap().unwrap();
        claim
    };
    // A key of its own, since its mark stays if the holder hears of the break before it fails.
    assert_eq!(kind_of(broken_claim(a.once("job", "failing")).await.fail().await), ErrorKind::Lost);
    broken_claim(recharge(&a)).await.finish(&1).await.unwrap();
    assert_eq!(offer(recharge(&b), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn a_call_that_is_cancelled_before_its_work_leaves_no_mark(env: Env) {
    let a = env.client().await;
    for polls in 1.. {
        let started = AtomicBool::new(false);
        let mut call = Box::pin(recharge(&a).run(async |_| {
            started.store(true, SeqCst);
            Ok::<_, Error>(1)
        }));
        // Cancels it at its n-th wait, and only when what it waits for has happened.
        let mut polled = 0;
        let finished = std::future::poll_fn(|context| {
            polled += 1;
            if polled > polls {
                return std::task::Poll::Ready(None);
            }
            call.as_mut().poll(context).map(Some)
        });
        if let Some(outcome) = promptly("a step", finished).await {
            outcome.unwrap();
        }
        drop(call);
        if started.into_inner() {
            break;
        }
        claim(recharge(&a)).await.fail().await.unwrap();
    }
    assert_eq!(offer(recharge(&a), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn a_result_is_recorded_though_its_caller_is_gone(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    drop(claim(recharge(&a)).await.finish(&1));
    drop(a);
    assert_eq!(offer(recharge(&b), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn a_replay_costs_one_round_trip(env: Env) {
    let (a, link) = env.linked(LONG).await;
    offer(recharge(&a), 1).await.unwrap();
    // The least of several, since a store also opens connections, pings and sweeps.
    let mut least = u64::MAX;
    for _ in 0..10 {
        let before = link.round_trips();
        assert_eq!(recharge(&a).run(must_not_run).await.unwrap(), Outcome::Replayed(1));
        least = least.min(link.round_trips() - before);
    }
    assert_eq!(least, 1);
}

async fn a_result_is_recorded_through_a_broken_link(env: Env) {
    let (a, link) = env.linked(LONG).await;
    for direction in [Direction::Requests, Direction::Replies] {
        let once = a.once("job", format!("{direction:?}"));
        let running = claim(once.clone()).await;
        link.swallow(direction);
        let sent = link.bytes(Direction::Requests);
        let finishing = running.finish(&1);
        wait::until("the result is sent", || async { link.bytes(Direction::Requests) > sent })
            .await;
        link.heal();
        link.reset();
        wait::within("the result is recorded", finishing).await.unwrap();
        assert_eq!(offer(once, 2).await.unwrap(), Outcome::Replayed(1));
    }
}
