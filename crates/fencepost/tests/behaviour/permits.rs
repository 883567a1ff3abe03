//! Several permits at once, and a limit that changes.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use fencepost::{Owner, Semaphore};
use futures_util::future::join_all;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(several_permits_are_granted_together_and_in_turn),
        case!(an_attempt_at_too_many_permits_leaves_nothing),
        case!(callers_of_several_permits_never_deadlock),
        case!(a_hundred_permits_are_the_most),
        case!(the_loss_of_one_permit_is_the_loss_of_all),
        case!(an_owner_nests_no_more_permits_than_it_has),
        case!(a_limit_changes_under_load),
        case!(permits_whose_reply_is_lost_are_held_once).needs(Need::Link),
    ]
}

async fn several_permits_are_granted_together_and_in_turn(env: Env) {
    let (a, b) = (env.client().await.semaphore(NAME, 4), env.client().await.semaphore(NAME, 4));
    let (two, one) = (a.acquire_many(2).await.unwrap(), a.acquire().await.unwrap());
    let three = Waiter::start(b.acquire_many(3));
    env.until_queue(4, 2).await;
    let late = env.enqueue(a.acquire()).await;

    one.release().await.unwrap();
    env.until_queue(4, 2).await;
    assert!(three.is_waiting() && late.is_waiting());
    two.release().await.unwrap();
    let (three, _late) = (three.granted().await, late.granted().await);
    assert!(env.fresh_status().await.holders.iter().all(|holder| holder.limit == Some(4)));

    let cancelled = Waiter::start(a.acquire_many(2));
    env.until_queue(4, 2).await;
    drop(cancelled);
    env.until_queue(4, 0).await;
    three.release().await.unwrap();
    env.until_queue(1, 0).await;
}

async fn an_attempt_at_too_many_permits_leaves_nothing(env: Env) {
    let permits = env.client().await.semaphore(NAME, 3);
    let _two = permits.try_acquire_many(2).await.unwrap().unwrap();
    assert!(permits.try_acquire_many(2).await.unwrap().is_none());
    // The permit that was free is given back ahead of this client's next request.
    let _third = permits.try_acquire().await.unwrap().unwrap();
    env.until_queue(3, 0).await;
}

/// Takes permits a few times, and gives the most that were in use together.
async fn take_turns(semaphore: Semaphore, permits: u32, in_use: &AtomicU32) -> u32 {
    let mut most = 0;
    for _ in 0..4 {
        let guard = wait::within("permits", semaphore.acquire_many(permits)).await.unwrap();
        most = most.max(in_use.fetch_add(permits, SeqCst) + permits);
        sleep(ms(2)).await;
        in_use.fetch_sub(permits, SeqCst);
        guard.release().await.unwrap();
    }
    most
}

async fn callers_of_several_permits_never_deadlock(env: Env) {
    let (clients, in_use) = ([env.client().await, env.client().await], AtomicU32::new(0));
    let callers = clients.iter().cycle().zip([3, 3, 4, 2, 5, 1]);
    let turns = callers.map(|(client, n)| take_turns(client.semaphore(NAME, 5), n, &in_use));
    assert_eq!(join_all(turns).await.into_iter().max(), Some(5));
    env.until_queue(0, 0).await;
}

async fn a_hundred_permits_are_the_most(env: Env) {
    let client = env.client().await;
    for (limit, permits) in [(200, 101), (3, 4), (3, 0)] {
        let refused = client.semaphore(NAME, limit).acquire_many(permits).await;
        assert_eq!(kind_of(refused), ErrorKind::Invalid, "{permits} of {limit}");
    }
    let all = client.semaphore(NAME, 100).acquire_many(100).await.unwrap();
    env.until_queue(100, 0).await;
    all.release().await.unwrap();
    env.until_queue(0, 0).await;
}

async fn the_loss_of_one_permit_is_the_loss_of_all(env: Env) {
    let guard = env.client_with(SHORT).await.semaphore(NAME, 3).acquire_many(3).await.unwrap();
    let first = env.fresh_status().await.holders[0].token.unwrap();
    env.observer().await.break_lock(NAME, first).now().await.unwrap().unwrap();
    assert_eq!(promptly("the loss", guard.lost()).await.kind(), ErrorKind::Lost);
    env.until_queue(0, 0).await;
}

async fn an_owner_nests_no_more_permits_than_it_has(env: Env) {
    let (permits, owner) = (env.client().await.semaphore(NAME, 5), Owner::new());
    let outer = permits.acquire_many(3).owner(&owner).await.unwrap();
    let inner = permits.acquire_many(2).owner(&owner).await.unwrap();
    assert_eq!(inner.token(), outer.token());
    assert_eq!(kind_of(permits.acquire_many(4).owner(&owner).await), ErrorKind::Invalid);
    outer.release().await.unwrap();
    env.until_queue(3, 0).await;
}

async fn a_limit_changes_under_load(env: Env) {
    let (clients, in_use) = ([env.client().await, env.client().await], AtomicU32::new(0));
    let of = |client: &Client, limit| client.semaphore(NAME, limit).changing_limit();
    let old = of(&clients[0], 2).acquire().await.unwrap();
    let new = env.enqueue(of(&clients[1], 3).acquire()).await;
    assert_eq!(kind_of(clients[1].semaphore(NAME, 4).acquire().await), ErrorKind::Invalid);
    old.release().await.unwrap();
    new.granted().await.release().await.unwrap();

    let callers = clients.iter().cycle().zip([2, 3, 3, 2, 3, 3, 3, 2]);
    let most = join_all(callers.map(|(client, limit)| take_turns(of(client, limit), 1, &in_use)));
    assert!(most.await.into_iter().all(|most| most <= 3));
    env.until_queue(0, 0).await;
}

async fn permits_whose_reply_is_lost_are_held_once(env: Env) {
    let (client, link) = env.linked(LONG).await;
    let permits = client.semaphore(NAME, 5);
    permits.acquire_many(3).await.unwrap().release().await.unwrap();
    env.until_queue(0, 0).await;

    link.swallow(Direction::Replies);
    let before = link.bytes(Direction::Requests);
    let waiter = Waiter::start(permits.acquire_many(3));
    wait::until("the request", || async { link.bytes(Direction::Requests) > before }).await;
    link.reset();
    link.heal();
    let guard = waiter.outcome().await.unwrap();
    env.until_queue(3, 0).await;
    guard.release().await.unwrap();
    env.until_queue(0, 0).await;
}
