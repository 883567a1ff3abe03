//! Timeouts, `expire_after`, owners and `run`.

use std::pin::pin;

use fencepost::{Error, Owner};
use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_timeout_names_the_holder_and_leaves_the_queue).on_each_primitive(),
        case!(a_timeout_of_any_size_takes_a_free_lock),
        case!(expire_after_ends_a_hold_but_not_the_wait_for_it).on_each_primitive(),
        case!(expire_after_outlasts_the_lease),
        case!(an_owners_locks_nest_and_count).on_each_primitive(),
        case!(an_owners_concurrent_acquires_share_one_ticket),
        case!(an_owner_reads_under_its_write_but_cannot_upgrade),
        case!(run_releases_after_the_work_whatever_it_returns).on_each_primitive(),
        case!(run_stops_the_work_when_the_lock_is_lost).on_each_primitive(),
        case!(run_returns_finished_work_even_if_the_release_fails),
    ]
}

async fn a_timeout_names_the_holder_and_leaves_the_queue(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let guard = env.rival(&a).label("checkout").await.unwrap();
    mostly_waits();
    let started = Instant::now();
    let late = promptly("it gives up", env.lock(&b).timeout(SHORT)).await.unwrap_err();
    assert!(started.elapsed() >= SHORT);
    assert_eq!(late.kind(), ErrorKind::Busy, "{late}");
    env.until_queue(1, 0).await;

    let at_once = env.lock(&b).timeout(Duration::ZERO).await.unwrap_err();
    assert_eq!(at_once.kind(), ErrorKind::Busy);
    assert_eq!(at_once.holders()[0].token, Some(guard.token()));
    assert!(at_once.to_string().contains("checkout"), "{at_once}");
}

async fn a_timeout_of_any_size_takes_a_free_lock(env: Env) {
    let client = env.client().await;
    for limit in [Duration::ZERO, secs(30), Duration::MAX] {
        let acquire = env.lock(&client).timeout(limit).expire_after(Duration::MAX);
        acquire.await.unwrap().release().await.unwrap();
    }
}

async fn expire_after_ends_a_hold_but_not_the_wait_for_it(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let first = env.rival(&b).await.unwrap();
    let capped = env.enqueue(env.lock(&a).expire_after(SHORT)).await;
    let next = env.enqueue(env.rival(&b)).await;
    sleep(SHORT + ms(500)).await;
    first.release().await.unwrap();

    let capped = capped.granted().await;
    assert!(capped.remaining() <= SHORT);
    let _next = next.granted().await;
    assert_eq!(kind_of(capped.release().await), ErrorKind::Lost);
}

async fn expire_after_outlasts_the_lease(env: Env) {
    let client = env.client_with(SHORT).await;
    let started = Instant::now();
    let guard = env.lock(&client).expire_after(2 * SHORT).await.unwrap();
    let loss = promptly("it expires", guard.lost()).await;
    assert!(started.elapsed() >= 2 * SHORT, "{loss}");
    env.until_queue(0, 0).await;
}

async fn an_owners_locks_nest_and_count(env: Env) {
    let (client, owner) = (env.client().await, Owner::new());
    let outer = env.lock(&client).owner(&owner).await.unwrap();
    let stranger = env.enqueue(env.rival(&client).owner(&Owner::new())).await;
    let inner = promptly("re-entry", env.lock(&client).owner(&owner)).await.unwrap();
    let tried = env.try_lock(&client).owner(&owner.clone()).await.unwrap().unwrap();
    assert_eq!([inner.token(), tried.token()], [outer.token(); 2]);

    outer.release().await.unwrap();
    tried.release().await.unwrap();
    env.until_queue(1, 1).await;
    assert!(stranger.is_waiting());
    inner.release().await.unwrap();
    let _stranger = stranger.granted().await;
    assert!(env.try_lock(&client).owner(&owner).await.unwrap().is_none());
}

async fn an_owners_concurrent_acquires_share_one_ticket(env: Env) {
    let (client, owner) = (env.client().await, Owner::new());
    let blocker = env.lock(&client).await.unwrap();
    let cancelled = env.enqueue(env.lock(&client).owner(&owner)).await;
    let others = [(); 3].map(|()| Waiter::start(env.lock(&client).owner(&owner)));
    drop((cancelled, blocker));
    let guards = join_all(others.map(Waiter::granted)).await;
    assert!(guards.iter().all(|guard| guard.token() == guards[0].token()));
    env.until_queue(1, 0).await;
}

async fn an_owner_reads_under_its_write_but_cannot_upgrade(env: Env) {
    let (lock, owner) = (env.client().await.rwlock(NAME), Owner::new());
    let writer = lock.write().owner(&owner).await.unwrap();
    let reader = lock.read().owner(&owner).await.unwrap();
    assert!(lock.try_read().await.unwrap().is_none());

    writer.release().await.unwrap();
    reader.check().unwrap();
    assert!(lock.try_write().await.unwrap().is_none());
    assert!(lock.try_read().await.unwrap().is_some());
    assert_eq!(kind_of(lock.write().owner(&owner).await), ErrorKind::Invalid);
}

async fn run_releases_after_the_work_whatever_it_returns(env: Env) {
    let client = env.client().await;
    let view = env.lock(&client).run(async |held| {
        assert!(env.is_taken().await);
        let skipped = env.try_rival(&client).run(async |_| Ok::<_, Error>(())).await;
        assert_eq!(skipped?, None);
        held.check().map(|()| held)
    });
    assert_eq!(kind_of(view.await.unwrap().check()), ErrorKind::Lost);
    assert!(!env.is_taken().await);

    let failed = env.lock(&client).run(async |_| Err::<(), _>(anyhow::anyhow!("sold out"))).await;
    assert_eq!(failed.unwrap_err().to_string(), "sold out");
    assert!(!env.is_taken().await);
}

async fn run_stops_the_work_when_the_lock_is_lost(env: Env) {
    let client = env.client_with(SHORT).await;
    let (in_work, work_dropped) = oneshot::channel::<()>();
    let run = env.lock(&client).run(async |held| {
        let _in_work = in_work;
        env.observer().await.break_lock(NAME, held.token()).await?;
        std::future::pending::<Result<(), Error>>().await
    });
    let mut run = pin!(run);
    assert_eq!(kind_of(promptly("the loss", &mut run).await), ErrorKind::Lost);
    promptly("the work is dropped", work_dropped).await.unwrap_err();
}

async fn run_returns_finished_work_even_if_the_release_fails(env: Env) {
    let client = env.client().await;
    mostly_waits();
    let run = env.lock(&client).expire_after(secs(2)).run(async |held| {
        // Blocks, so that it cannot be stopped, until the lock is gone.
        while held.check().is_ok() {
            std::thread::sleep(ms(50));
        }
        Ok::<_, Error>("done")
    });
    assert_eq!(run.await.unwrap(), "done");
}
