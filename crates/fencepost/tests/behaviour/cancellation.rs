//! Futures and guards that are dropped at awkward moments, and what is left afterwards.

use std::pin::pin;
use std::task::Poll;

use futures_util::future::{join_all, poll_immediate};
use tokio::runtime::Builder;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(an_acquire_is_cancelled_at_any_moment).on_each_primitive(),
        case!(a_cancelled_waiter_leaves_the_others_in_order).on_each_primitive(),
        case!(a_grant_that_nobody_collects_is_passed_on).on_each_primitive(),
        case!(a_cancelled_release_finishes_anyway).on_each_primitive(),
        case!(tiny_timeouts_race_with_releases_and_leave_nothing).on_each_primitive(),
        case!(a_guard_is_dropped_off_the_runtime_and_in_a_panic).on_each_primitive(),
        case!(a_guard_is_dropped_on_one_thread_and_during_shutdown).on_each_primitive(),
        case!(a_guard_outlives_its_client).on_each_primitive(),
        case!(names_that_nobody_uses_leave_nothing_behind),
    ]
}

async fn an_acquire_is_cancelled_at_any_moment(env: Env) {
    let client = env.client().await;
    for micros in [0, 20, 100, 300, 1000, 3000, 10_000] {
        let mut acquire = env.lock(&client);
        let early = poll_immediate(&mut acquire).await;
        std::thread::sleep(Duration::from_micros(micros));
        drop((acquire, early));
        let rival = promptly("the ticket leaves", env.rival(env.observer().await)).await;
        rival.unwrap().release().await.unwrap();
    }
    env.until_queue(0, 0).await;
}

async fn a_cancelled_waiter_leaves_the_others_in_order(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let guard = env.rival(&a).await.unwrap();
    let first = env.enqueue(env.rival(&b)).await;
    let cancelled = env.enqueue(env.lock(&a)).await;
    let last = env.enqueue(env.rival(&b)).await;
    drop(cancelled);
    env.until_queue(1, 2).await;
    assert!(first.is_waiting() && last.is_waiting());

    guard.release().await.unwrap();
    let first = first.granted().await;
    assert!(last.is_waiting());
    drop(first);
    let _last = last.granted().await;
}

async fn a_grant_that_nobody_collects_is_passed_on(env: Env) {
    let client = env.client().await;
    let guard = env.rival(env.observer().await).await.unwrap();
    let mut neglected = env.lock(&client);
    assert!(poll_immediate(&mut neglected).await.is_none());
    env.until_queue(1, 1).await;
    let next = env.enqueue(env.rival(&client)).await;
    guard.release().await.unwrap();
    env.until_queue(1, 1).await;
    drop(neglected);
    let _next = next.granted().await;
}

async fn a_cancelled_release_finishes_anyway(env: Env) {
    let client = env.client().await;
    for polls in 0.. {
        let guard = env.lock(&client).await.unwrap();
        let finished = is_done_within_polls(guard.release(), polls).await;
        env.until_queue(0, 0).await;
        if finished {
            break;
        }
    }
}

/// Polls `future` as often as it is woken, but drops it after `most` polls.
async fn is_done_within_polls(future: impl Future, most: usize) -> bool {
    let mut future = pin!(future);
    let mut polls = 0;
    std::future::poll_fn(|context| {
        polls += 1;
        let done = polls <= most && future.as_mut().poll(context).is_ready();
        if done || polls >= most { Poll::Ready(done) } else { Poll::Pending }
    })
    .await
}

async fn tiny_timeouts_race_with_releases_and_leave_nothing(env: Env) {
    let connect = async || env.builder().lease(secs(5)).connect().await.unwrap();
    let clients = [connect().await, connect().await];
    let race = async |task: usize| {
        let client = &clients[task % 2];
        for round in 0..25 {
            match (task + round) % 3 {
                0 => drop(tokio::time::timeout(ms(1), env.lock(client)).await),
                1 => drop(env.lock(client).timeout(ms(1)).await),
                _ => drop(env.rival(client).timeout(ms(1)).await),
            }
        }
    };
    join_all((0..12).map(race)).await;
    env.until_queue(0, 0).await;
    env.until_clean().await;
    assert!(!env.is_taken().await);
}

async fn a_guard_is_dropped_off_the_runtime_and_in_a_panic(env: Env) {
    let client = env.client().await;
    let guard = env.lock(&client).await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    env.until_queue(0, 0).await;

    let guard = env.lock(&client).await.unwrap();
    let panicking = tokio::spawn(async move {
        let _guard = guard;
        // Unwinds as a panic does, without the message.
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(panicking.await.unwrap_err().is_panic());
    env.until_queue(0, 0).await;
}

async fn a_guard_is_dropped_on_one_thread_and_during_shutdown(env: Env) {
    let (builder, primitive) = (env.builder().lease(SHORT), env.primitive);
    let is_in_process = env.is_in_process();
    let program = tokio::task::spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let survivor = runtime.block_on(async {
            let client = builder.connect().await.unwrap();
            drop(primitive.acquire(&client, NAME).await.unwrap());
            let in_task = primitive.rival().acquire(&client, NAME).await.unwrap();
            tokio::spawn(primitive.acquire(&client, NAME));
            tokio::spawn(async move {
                std::future::pending::<()>().await;
                drop(in_task)
            });
            primitive.acquire(&client, "other").await.unwrap()
        });
        drop(runtime);
        // `memory:` alone stays on a runtime of one thread, whose time a test may pause.
        assert_eq!(survivor.check().is_ok(), !is_in_process);
    });
    wait::within("the runtime shuts down", program).await.unwrap();
    env.until_queue(0, 0).await;
    env.until_queue_of("other", 0, 0).await;
}

async fn a_guard_outlives_its_client(env: Env) {
    let guard = env.lock(&env.client_with(SHORT).await).await.unwrap();
    sleep(SHORT + ms(500)).await;
    guard.check().unwrap();
    assert!(env.is_taken().await);
    guard.release().await.unwrap();

    drop(env.lock(&env.client().await).await.unwrap());
    env.until_queue(0, 0).await;
}

/// Nobody comes back to these names, so no later request for them can tidy up.
async fn names_that_nobody_uses_leave_nothing_behind(env: Env) {
    let (live, dead) = (env.client_with(SHORT).await, env.host(SHORT).await);
    let mut abandoned = Vec::new();
    for primitive in Primitive::ALL {
        let [used, left] = ["used", "left"].map(|fate| format!("{fate}/{primitive:?}"));
        let guard = primitive.acquire(&live, &used).await.unwrap();
        let refused = primitive.rival().acquire(&live, &used).timeout(ms(50)).await;
        assert!(refused.is_err());
        guard.release().await.unwrap();

        let guard = primitive.acquire(&dead.client, &left).await.unwrap();
        abandoned.push((guard, Waiter::start(primitive.rival().acquire(&dead.client, &left))));
        env.until_queue_of(&left, 1, 1).await;
    }
    dead.crash();
    drop((abandoned, dead));
    // A store without expiry of its own sweeps when it is used for anything at all.
    let other_work = async {
        loop {
            let elsewhere = env.builder().namespace("elsewhere").connect().await.unwrap();
            drop(elsewhere.mutex(NAME).lock().await);
            sleep(secs(1)).await;
        }
    };
    tokio::select! {
        () = env.until_clean() => {}
        () = other_work => {}
    }
}
