//! Run-once: who runs, who is replayed, and what is kept.

mod faults;
mod periodic;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use fencepost::once::{Attempt, Begun, Claim, Once, State};
use fencepost::{Error, Outcome};
use futures_util::future::join_all;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(work_that_lasts_three_leases_runs_once),
        case!(ten_callbacks_at_once_credit_each_order_once),
        case!(one_key_serves_each_scope_and_namespace_separately),
        case!(a_duplicate_that_will_not_wait_is_told_who_runs),
        case!(an_error_is_not_recorded),
        case!(another_fingerprint_is_refused),
        case!(a_record_can_be_looked_at_and_forgotten),
        case!(a_result_is_kept_from_its_end_for_as_long_as_asked),
        case!(expired_records_go_without_a_job),
        case!(the_largest_result_is_replayed),
        case!(a_result_that_cannot_be_kept_never_runs_again),
        case!(a_result_of_another_type_never_runs_again),
        case!(bad_settings_are_refused_before_the_work),
    ];
    cases.extend(faults::cases());
    cases.extend(periodic::cases());
    cases
}

fn recharge(client: &Client) -> Once {
    client.once("recharge", "payment-7")
}

/// Offers `value` as the work's result.
async fn offer(once: Once, value: u32) -> fencepost::Result<Outcome<u32>> {
    once.run(async |_| Ok(value)).await
}

async fn must_not_run<T>(_: Attempt) -> fencepost::Result<T> {
    panic!("the work ran")
}

async fn claim(once: Once) -> Claim<u32> {
    match wait::within("a claim", once.begin()).await.unwrap() {
        Begun::Claimed(claim) => claim,
        Begun::Replayed(value) => panic!("{value} was replayed"),
    }
}

async fn state(client: &Client) -> Option<State> {
    recharge(client).record().await.unwrap().map(|record| record.state())
}

async fn work_that_lasts_three_leases_runs_once(env: Env) {
    let (a, b) = (env.client_with(secs(3)).await, env.client_with(secs(3)).await);
    let runs = AtomicU32::new(0);
    let call = async |client: &Client, delay| {
        sleep(delay).await;
        let work = async |_| {
            let run = runs.fetch_add(1, SeqCst);
            sleep(3 * client.lease()).await;
            Ok::<_, Error>(run + 100)
        };
        recharge(client).run(work).await.unwrap()
    };
    let outcomes = join_all((0..10).map(|n| call([&a, &b][n % 2], secs(n as u64)))).await;
    assert_eq!(outcomes.iter().filter(|outcome| !outcome.is_replayed()).count(), 1);
    assert!(outcomes.into_iter().all(|outcome| outcome.into_inner() == 100));
    assert_eq!(runs.into_inner(), 1);
}

async fn ten_callbacks_at_once_credit_each_order_once(env: Env) {
    let clients = [env.client().await, env.client().await, env.client().await];
    let credits = AtomicU32::new(0);
    let callback = async |order: usize, copy: usize| {
        let once = clients[copy % 3].once("recharge", order.to_string()).fingerprint(&order);
        once.run(async |_| Ok::<_, Error>(credits.fetch_add(1, SeqCst))).await.unwrap().into_inner()
    };
    let orders = (0..10).map(|order| join_all((0..10).map(move |copy| callback(order, copy))));
    for receipts in join_all(orders).await {
        assert_eq!(receipts, [receipts[0]; 10]);
    }
    assert_eq!(credits.into_inner(), 10);
    wait::until("no lock is left", || async { clients[0].list("").await.unwrap().is_empty() })
        .await;
}

async fn one_key_serves_each_scope_and_namespace_separately(env: Env) {
    let a = env.client().await;
    let b = env.builder().namespace(format!("{}-b", env.namespace())).connect().await.unwrap();
    let calls = [
        a.once("recharge", "k"),
        a.once("refund", "k"),
        b.once("recharge", "k"),
        a.once("recharge", "K"),
        a.once("recharge", "k "),
        a.once("recharg", "ek"),
        a.once("/{'\0", "\"};\n😀"),
        a.once("s".repeat(1024), "k".repeat(4096)),
    ];
    for outcome in [Outcome::Ran, Outcome::Replayed] {
        for (value, once) in (0..).zip(&calls) {
            assert_eq!(offer(once.clone(), value).await.unwrap(), outcome(value));
        }
    }
}

async fn a_duplicate_that_will_not_wait_is_told_who_runs(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let running = claim(recharge(&a)).await;
    assert_eq!(running.lock_name(), recharge(&b).lock_name().unwrap());
    assert_eq!(recharge(&b).try_run(must_not_run::<u32>).await.unwrap(), None);
    for timeout in [Duration::ZERO, secs(3)] {
        let busy = offer(recharge(&b).timeout(timeout), 2).await.unwrap_err();
        assert_eq!(busy.kind(), ErrorKind::Busy);
        assert_eq!(busy.holders()[0].label.as_deref(), Some("recharge: payment-7"));
        assert!(busy.to_string().starts_with(r#"key "payment-7" of "recharge" is busy"#), "{busy}");
    }
    running.finish(&1).await.unwrap();
    assert_eq!(recharge(&b).try_run(must_not_run).await.unwrap(), Some(Outcome::Replayed(1)));
}

async fn an_error_is_not_recorded(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let failing = recharge(&a).fingerprint("first").run(async |_| anyhow::bail!("declined"));
    let failed: anyhow::Result<Outcome<u32>> = failing.await;
    assert_eq!(failed.unwrap_err().to_string(), "declined");
    assert_eq!(state(&b).await, None);

    let first = claim(recharge(&a).fingerprint("second").timeout(Duration::ZERO)).await;
    let waiter = tokio::spawn(claim(recharge(&b)));
    env.until_queue_of(first.lock_name(), 1, 1).await;
    first.fail().await.unwrap();
    let second = waiter.await.unwrap();
    assert!(!second.after_interruption());
    second.fail().await.unwrap();
    env.until_clean().await;
}

async fn another_fingerprint_is_refused(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let of = |client, amount: u32| recharge(client).fingerprint(&("account-1", amount));
    let running = claim(of(&a, 500)).await;
    assert_eq!(kind_of(offer(of(&b, 900), 2).await), ErrorKind::FingerprintMismatch);
    running.finish(&1).await.unwrap();
    assert_eq!(kind_of(offer(of(&b, 900), 2).await), ErrorKind::FingerprintMismatch);
    assert_eq!(offer(of(&b, 500), 2).await.unwrap(), Outcome::Replayed(1));
    assert_eq!(offer(recharge(&b), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn a_record_can_be_looked_at_and_forgotten(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let result = async || recharge(&b).record().await.unwrap().unwrap().result::<u32>().unwrap();
    assert!(!recharge(&b).forget().await.unwrap());

    let running = claim(recharge(&a)).await;
    assert_eq!((state(&b).await, result().await), (Some(State::Running), None));
    assert_eq!(kind_of(recharge(&b).timeout(Duration::ZERO).forget().await), ErrorKind::Busy);
    running.finish(&1).await.unwrap();
    assert_eq!((state(&b).await, result().await), (Some(State::Finished), Some(1)));

    assert!(recharge(&b).forget().await.unwrap());
    assert_eq!(state(&a).await, None);
    assert_eq!(offer(recharge(&a), 2).await.unwrap(), Outcome::Ran(2));
}

async fn a_result_is_kept_from_its_end_for_as_long_as_asked(env: Env) {
    let a = env.client().await;
    let decade = a.once("recharge", "lasting").keep(secs(10 * 366 * 24 * 3600));
    offer(decade.clone(), 1).await.unwrap();

    let running = claim(recharge(&a).keep(secs(2))).await;
    sleep(secs(3)).await;
    assert_eq!(state(&a).await, Some(State::Running));
    let ended = tokio::time::Instant::now();
    running.finish(&1).await.unwrap();
    wait::until("the result expires", || async { state(&a).await.is_none() }).await;
    assert!(ended.elapsed() > ms(1900));
    assert_eq!(offer(recharge(&a), 2).await.unwrap(), Outcome::Ran(2));
    assert_eq!(offer(decade, 2).await.unwrap(), Outcome::Replayed(1));
}

async fn expired_records_go_without_a_job(env: Env) {
    let a = env.client().await;
    for key in 0..20 {
        offer(a.once("brief", key.to_string()).keep(ms(1)), key).await.unwrap();
    }
    // Other keys' traffic is what removes them.
    let others = env.builder().namespace("traffic").connect().await.unwrap();
    let traffic = async {
        for key in 0.. {
            let once = others.once("job", key.to_string());
            offer(once.clone(), 0).await.unwrap();
            once.forget().await.unwrap();
            sleep(ms(100)).await;
        }
    };
    tokio::select! { () = traffic => {}, () = env.until_clean() => {} }
}

async fn the_largest_result_is_replayed(env: Env) {
    let (a, b) = (env.client().await, env.client().await);
    let largest = "é".repeat(999_000 / 2 - 1);
    let once = recharge(&a).fingerprint(&1);
    once.run(async |_| Ok::<_, Error>(largest.clone())).await.unwrap();
    let replays = join_all((0..4).map(|_| recharge(&b).run(must_not_run::<String>))).await;
    assert!(replays.into_iter().all(|replay| replay.unwrap().into_inner() == largest));
}

async fn a_result_that_cannot_be_kept_never_runs_again(env: Env) {
    let a = env.client().await;
    let (large, odd) = (a.once("export", "large"), a.once("export", "odd"));
    let too_large = large.clone().run(async |_| Ok::<_, Error>("x".repeat(999_000 - 1))).await;
    let not_json = odd.clone().run(async |_| Ok::<_, Error>(BTreeMap::from([((1, 2), 3)]))).await;
    for (once, first, cause) in
        [(large, too_large.map(drop), "limit is 999000"), (odd, not_json.map(drop), "as JSON")]
    {
        for error in [first.unwrap_err(), once.run(must_not_run::<()>).await.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::ResultNotKept);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

async fn a_result_of_another_type_never_runs_again(env: Env) {
    let a = env.client().await;
    offer(recharge(&a), 1).await.unwrap();
    let error = recharge(&a).run(must_not_run::<String>).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert!(error.to_string().contains("String"), "{error}");
    assert_eq!(offer(recharge(&a), 2).await.unwrap(), Outcome::Replayed(1));
}

async fn bad_settings_are_refused_before_the_work(env: Env) {
    let a = env.client().await;
    for (once, cause) in [
        (a.once("", "k"), "scope is empty"),
        (a.once("s", ""), "key is empty"),
        (a.once("s".repeat(1025), "k"), "limit is 1024"),
        (a.once("s", "k".repeat(4097)), "limit is 4096"),
        (recharge(&a).keep(Duration::ZERO), "1 ms"),
        (recharge(&a).keep(Duration::MAX), "10 years"),
        (recharge(&a).every(Duration::ZERO), "1 ms"),
        (recharge(&a).every(Duration::MAX), "5 years"),
        (recharge(&a).label("l".repeat(1025)), "label"),
        (recharge(&a).fingerprint(&BTreeMap::from([((1, 2), 3)])), "fingerprint"),
    ] {
        let error = once.run(must_not_run::<()>).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(cause), "{error}");
    }
    env.until_clean().await;
}
