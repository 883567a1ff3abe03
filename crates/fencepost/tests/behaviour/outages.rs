//! The whole store goes away and comes back. A restart is slow, so each case checks a lot.

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(an_outage_longer_than_a_lease_leaves_one_holder).needs(Need::Outage),
        case!(an_outage_within_a_lease_costs_nothing).needs(Need::Outage),
    ]
}

async fn an_outage_longer_than_a_lease_leaves_one_holder(env: Env) {
    let (a, b) = (env.client_with(SHORT).await, env.client_with(SHORT).await);
    let mut before = Vec::new();
    for primitive in Primitive::ALL {
        let name = format!("{primitive:?}");
        let guard = primitive.acquire(&a, &name).await.unwrap();
        let waiter = Waiter::start(primitive.rival().acquire(&b, &name));
        env.until_queue_of(&name, 1, 1).await;
        before.push((primitive, name, guard, waiter));
    }

    env.stop().await;
    let stopped = Instant::now();
    let newcomer = Waiter::start(env.lock(&a));
    let (timed, tried) = (a.mutex("timed").lock().timeout(secs(1)), a.mutex("tried").try_lock());
    let (timed, tried) = promptly("both give up", async { tokio::join!(timed, tried) }).await;
    assert_eq!([kind_of(timed), kind_of(tried)], [ErrorKind::Unreachable; 2]);
    promptly("every guard is lost", join_all(before.iter().map(|(_, _, it, _)| it.lost()))).await;
    tokio::time::sleep_until(stopped + a.lease() + secs(1)).await;
    assert!(newcomer.is_waiting());
    env.start().await;

    let _newcomer = newcomer.outcome().await.unwrap();
    for (primitive, name, stale, waiter) in before {
        let successor = waiter.outcome().await.unwrap();
        if primitive.mode() == fencepost::Mode::Exclusive {
            assert!(successor.token() > stale.token());
        }
        assert_eq!(kind_of(stale.release().await), ErrorKind::Lost);
        let again = Waiter::start(primitive.acquire(&a, &name));
        env.until_queue_of(&name, 1, 1).await;
        assert!(again.is_waiting());
        drop(successor);
        let _again = again.granted().await;
    }
}

async fn an_outage_within_a_lease_costs_nothing(env: Env) {
    // Longer than any restart that the harness would wait for.
    let client = || env.client_with(10 * wait::PATIENCE);
    let (a, b, leaving) = (client().await, client().await, client().await);
    let kept = env.lock(&a).await.unwrap();
    let waiter = env.enqueue(env.lock(&b)).await;
    let released = a.mutex("released").lock().await.unwrap();
    let left = leaving.mutex("left").lock().await.unwrap();

    env.stop().await;
    drop(left);
    let (release, close) = tokio::join!(released.release(), leaving.close());
    assert_eq!([kind_of(release), kind_of(close)], [ErrorKind::Unreachable; 2]);
    env.start().await;

    env.until_queue_of("released", 0, 0).await;
    env.until_queue(1, 1).await;
    assert!(waiter.is_waiting());
    let token = kept.token();
    kept.release().await.unwrap();
    assert!(waiter.outcome().await.unwrap().token() > token);
}
