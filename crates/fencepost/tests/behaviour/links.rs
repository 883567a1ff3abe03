//! One client's link to the store fails, while the store and the other clients go on.

use testkit::proxy::{Proxies, Proxy};
use tokio::time::Instant;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    let on_each_primitive = [
        case!(a_failed_renewal_does_not_end_renewing),
        case!(a_silenced_holder_loses_before_a_rival_is_granted),
        case!(an_overdue_grant_is_discarded),
        case!(a_lost_wake_up_is_made_up_for),
        case!(an_acquire_is_cancelled_in_flight),
        case!(a_grant_whose_reply_is_lost_is_held_once),
        case!(a_release_is_sent_when_the_link_is_back),
        case!(a_late_request_does_not_take_the_lock_for_nobody),
    ];
    let others = [
        case!(a_holder_survives_connections_that_go_silent),
        case!(a_distant_holder_survives_connections_that_go_silent),
        case!(a_distant_holder_does_not_keep_reconnecting),
        case!(a_holder_survives_a_store_that_refuses_new_connections),
        case!(a_holder_survives_a_store_that_stalls_new_connections),
        case!(validity_counts_from_when_the_request_was_sent),
        case!(a_waiter_keeps_its_place_through_resets),
        case!(a_resent_release_spares_the_successor),
        case!(a_downgrade_whose_reply_is_lost_still_reads),
        case!(a_timeout_tells_a_silent_store_from_a_busy_lock),
        case!(a_store_that_is_down_at_the_start_is_reported),
        case!(closing_and_dropping_end_every_connection),
    ];
    let cases = on_each_primitive.map(Case::on_each_primitive).into_iter().chain(others);
    cases.map(|case| case.needs(Need::Link)).collect()
}

/// A client that has used the primitive once, so that its connections are open and its scripts
/// loaded, and a fault hits the request that the case is about.
async fn warmed(env: &Env, lease: Duration) -> (Client, Proxies) {
    let (client, link) = env.linked(lease).await;
    env.lock(&client).await.unwrap().release().await.unwrap();
    (client, link)
}

async fn until_sent(link: &Proxy, before: u64) {
    wait::until("a request", || async { link.bytes(Direction::Requests) > before }).await;
}

/// Lets replies through in steps, until the store has a holder of which the client has not heard.
async fn withhold_grant(env: &Env, link: &Proxy, acquire: fencepost::Acquire) -> Waiter {
    link.hold(Direction::Replies);
    let waiter = Waiter::start(acquire);
    loop {
        sleep(ms(50)).await;
        // A reply that came before a look that finds no holder cannot be the grant.
        let before = Instant::now();
        if !env.fresh_status().await.holders.is_empty() {
            return waiter;
        }
        link.release_held_before(before);
    }
}

async fn a_failed_renewal_does_not_end_renewing(env: Env) {
    let (a, link) = warmed(&env, secs(6)).await;
    let guard = env.lock(&a).await.unwrap();
    link.swallow(Direction::Requests);
    until_sent(&link, link.bytes(Direction::Requests)).await;
    link.heal();
    link.reset();
    assert_kept_for(&env, &guard, a.lease()).await;
    guard.release().await.unwrap();

    let guard = env.lock(&a).await.unwrap();
    assert_kept_for(&env, &guard, 3 * a.lease()).await;
    guard.release().await.unwrap();
}

async fn assert_kept_for(env: &Env, guard: &Guard, time: Duration) {
    let end = Instant::now() + time;
    while Instant::now() < end {
        assert!(env.is_taken().await);
        guard.check().unwrap();
        sleep(ms(400)).await;
    }
}

async fn a_holder_survives_connections_that_go_silent(env: Env) {
    let (a, link) = warmed(&env, secs(9)).await;
    let guard = env.lock(&a).await.unwrap();
    link.strand();
    assert_kept_for(&env, &guard, a.lease() + secs(1)).await;
    drop(guard);
    env.until_queue(0, 0).await;
}

/// A new connection takes long enough that the silent ones are tried meanwhile.
async fn a_distant_holder_survives_connections_that_go_silent(env: Env) {
    let (a, link) = warmed(&env, secs(12)).await;
    let guard = env.lock(&a).await.unwrap();
    link.delay(ms(60));
    link.strand();
    assert_kept_for(&env, &guard, a.lease()).await;
}

/// The first renewal goes by both connections, and must not leave the next to do the same.
async fn a_distant_holder_does_not_keep_reconnecting(env: Env) {
    let (a, link) = warmed(&env, secs(12)).await;
    let guard = env.lock(&a).await.unwrap();
    let before = link.accepted();
    link.delay(ms(120));
    assert_kept_for(&env, &guard, a.lease()).await;
    assert!(link.accepted() - before <= 2, "{} new connections", link.accepted() - before);
}

async fn a_holder_survives_a_store_that_refuses_new_connections(env: Env) {
    survives_without_new_connections(env, Proxy::refuse_new).await;
}

async fn a_holder_survives_a_store_that_stalls_new_connections(env: Env) {
    survives_without_new_connections(env, Proxy::stall_new).await;
}

async fn survives_without_new_connections(env: Env, fail: fn(&Proxy)) {
    let (a, link) = warmed(&env, secs(6)).await;
    fail(&link);
    let guard = env.lock(&a).await.unwrap();
    assert_kept_for(&env, &guard, 2 * a.lease()).await;
    guard.release().await.unwrap();
    a.close().await.unwrap();
    wait::until("it has no connection", || async { link.open() == 0 }).await;
}

async fn a_silenced_holder_loses_before_a_rival_is_granted(env: Env) {
    for direction in [Direction::Both, Direction::Replies] {
        let (a, link) = env.linked(SHORT).await;
        let guard = env.lock(&a).await.unwrap();
        let rival = env.enqueue(env.rival(env.observer().await)).await;
        link.swallow(direction);
        let rival = rival.granted().await;
        assert_eq!(kind_of(guard.check()), ErrorKind::Lost);

        link.heal();
        sleep(SHORT / 2).await;
        assert_eq!(kind_of(guard.release().await), ErrorKind::Lost, "a lost guard stays lost");
        rival.release().await.unwrap();
    }
}

async fn validity_counts_from_when_the_request_was_sent(env: Env) {
    let (a, link) = warmed(&env, LONG).await;
    let fresh = env.lock(&a).await.unwrap();
    let validity = fresh.remaining();
    assert!(validity <= a.lease() - a.lease() / 10);
    fresh.release().await.unwrap();

    link.delay(ms(300));
    let guard = env.lock(&a).await.unwrap();
    assert!(guard.remaining() <= a.lease() - a.lease() / 10 - ms(600), "{guard:?}");
}

async fn an_overdue_grant_is_discarded(env: Env) {
    let (a, link) = warmed(&env, SHORT).await;
    let overdue = withhold_grant(&env, &link, env.lock(&a)).await;
    let rival = promptly("its lease ends", env.rival(env.observer().await)).await.unwrap();
    link.heal();
    env.until_queue(1, 1).await;
    assert!(overdue.is_waiting());
    rival.release().await.unwrap();
    overdue.granted().await.release().await.unwrap();
}

async fn a_lost_wake_up_is_made_up_for(env: Env) {
    let (b, link) = warmed(&env, secs(15)).await;
    let guard = env.rival(env.observer().await).await.unwrap();
    let waiter = env.enqueue(env.lock(&b)).await;
    let behind = env.enqueue(env.rival(env.observer().await)).await;
    link.swallow(Direction::Replies);
    guard.release().await.unwrap();
    sleep(ms(200)).await;
    link.heal();
    // Had it not asked by the end of its lease, the one behind would hold the lock now.
    let _guard = waiter.granted().await;
    assert!(behind.is_waiting());
}

async fn a_waiter_keeps_its_place_through_resets(env: Env) {
    let (b, link) = warmed(&env, LONG).await;
    let guard = env.lock(env.observer().await).await.unwrap();
    let waiter = env.enqueue(env.lock(&b)).await;
    let behind = env.enqueue(env.lock(env.observer().await)).await;
    for _ in 0..3 {
        link.reset();
        sleep(ms(300)).await;
    }
    guard.release().await.unwrap();
    let _guard = waiter.outcome().await.unwrap();
    assert!(behind.is_waiting());
}

async fn an_acquire_is_cancelled_in_flight(env: Env) {
    let (a, link) = warmed(&env, LONG).await;
    drop(withhold_grant(&env, &link, env.lock(&a)).await);
    link.heal();
    let rival = promptly("the ticket leaves", env.rival(env.observer().await)).await.unwrap();
    rival.release().await.unwrap();
    env.until_queue(0, 0).await;
}

async fn a_grant_whose_reply_is_lost_is_held_once(env: Env) {
    let (a, link) = warmed(&env, LONG).await;
    for lose_reply in [Proxy::close, Proxy::reset, Proxy::strand] {
        let waiter = withhold_grant(&env, &link, env.lock(&a)).await;
        lose_reply(&link);
        link.heal();
        let guard = waiter.outcome().await.unwrap();
        env.until_queue(1, 0).await;
        assert_eq!(env.status().await.holders[0].token, Some(guard.token()));
        guard.release().await.unwrap();
        assert!(!env.is_taken().await);
    }
}

async fn a_release_is_sent_when_the_link_is_back(env: Env) {
    let (a, link) = env.linked(LONG).await;
    let guard = env.lock(&a).await.unwrap();
    link.cut();
    assert_eq!(kind_of(guard.release().await), ErrorKind::Unreachable);
    assert!(env.is_taken().await);
    link.heal();
    env.until_queue(0, 0).await;
}

/// The request reaches the store after its sender has given up on it.
async fn a_late_request_does_not_take_the_lock_for_nobody(env: Env) {
    let (a, link) = warmed(&env, SHORT).await;
    link.hold(Direction::Requests);
    assert_eq!(kind_of(env.lock(&a).timeout(secs(1)).await), ErrorKind::Unreachable);
    link.heal();
    sleep(ms(200)).await;
    env.until_queue(0, 0).await;
    promptly("it is free", env.rival(&a)).await.unwrap().release().await.unwrap();
}

async fn a_resent_release_spares_the_successor(env: Env) {
    let (a, link) = warmed(&env, LONG).await;
    let guard = env.lock(&a).await.unwrap();
    let next = env.enqueue(env.lock(env.observer().await)).await;
    link.hold(Direction::Replies);
    let release = tokio::spawn(guard.release());
    sleep(ms(300)).await;
    link.reset();
    link.heal();
    release.await.unwrap().unwrap();
    let next = next.granted().await;
    assert!(env.try_lock(&a).await.unwrap().is_none());
    next.release().await.unwrap();
}

async fn a_downgrade_whose_reply_is_lost_still_reads(env: Env) {
    let (a, link) = env.linked(LONG).await;
    let writer = a.rwlock(NAME).write().await.unwrap();
    let next = env.enqueue(env.observer().await.rwlock(NAME).write()).await;
    link.hold(Direction::Replies);
    let downgrade = tokio::spawn(writer.downgrade());
    sleep(ms(300)).await;
    link.reset();
    link.heal();
    let reader = downgrade.await.unwrap().unwrap();
    env.until_queue(1, 1).await;
    assert!(next.is_waiting());
    reader.release().await.unwrap();
    let _next = next.granted().await;
}

async fn a_timeout_tells_a_silent_store_from_a_busy_lock(env: Env) {
    let (a, link) = warmed(&env, LONG).await;
    let _guard = env.lock(env.observer().await).await.unwrap();
    let waiter = env.enqueue(env.lock(&a).timeout(secs(5))).await;
    link.hold(Direction::Both);
    assert_eq!(kind_of(waiter.outcome().await), ErrorKind::Unreachable);
    assert_eq!(kind_of(promptly("it gives up", env.try_lock(&a)).await), ErrorKind::Unreachable);
}

async fn a_store_that_is_down_at_the_start_is_reported(env: Env) {
    let link = env.link();
    for fail in [Proxy::cut, |link: &Proxy| link.hold(Direction::Both)] {
        fail(&link);
        let outcome = promptly("connecting fails", Client::connect(link.url())).await;
        assert_eq!(kind_of(outcome), ErrorKind::Unreachable);
        link.heal();
    }
    wait::until("it has stopped trying", || async { link.open() == 0 }).await;
}

async fn closing_and_dropping_end_every_connection(env: Env) {
    let (closed, link) = warmed(&env, LONG).await;
    closed.close().await.unwrap();
    wait::until("a closed client has no connection", || async { link.open() == 0 }).await;

    let (dropped, link) = warmed(&env, LONG).await;
    drop(dropped);
    wait::until("a dropped client has no connection", || async { link.open() == 0 }).await;
}
