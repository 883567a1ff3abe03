//! What a service needs: starting without its store, shedding load, leading again, and errors and
//! a status that it can act on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use fencepost::{Error, blocking};
use futures_util::future::join_all;
use tokio::sync::mpsc::unbounded_channel;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_lazy_client_starts_while_its_store_is_down).needs(Need::Link),
        case!(credentials_are_asked_for_until_they_come).needs(Need::Link),
        case!(a_store_that_answers_late_costs_no_lock).needs(Need::Link),
        case!(a_loss_says_what_the_last_renewal_met).needs(Need::Link),
        case!(callers_beyond_the_most_waiters_are_turned_away),
        case!(a_crowd_that_looks_or_times_out_is_not_told_of_an_outage),
        case!(a_leader_stands_again_after_a_loss),
        case!(status_tells_the_time_held_from_the_time_waited),
        case!(a_blocking_client_elects_lists_and_breaks),
    ]
}

async fn a_lazy_client_starts_while_its_store_is_down(env: Env) {
    let link = env.link();
    link.cut();
    let builder = |url: String| Client::builder(url).namespace(env.namespace()).lease(LONG);
    assert_eq!(kind_of(builder(link.url()).lease(ms(1)).connect_lazy()), ErrorKind::Invalid);
    let client = builder(link.url()).connect_lazy().unwrap();
    let waiter = Waiter::start(env.lock(&client));
    let outage = client.ping().await.unwrap_err();
    assert!(outage.kind() == ErrorKind::Unreachable && outage.is_transient(), "{outage}");
    assert!(waiter.is_waiting());

    link.heal();
    let _guard = waiter.outcome().await.unwrap();
    client.ping().await.unwrap();
    link.cut();
    assert_eq!(kind_of(client.ping().await), ErrorKind::Unreachable);
}

async fn credentials_are_asked_for_until_they_come(env: Env) {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let sealed = move || {
        count.fetch_add(1, SeqCst);
        async { Err::<(&str, &str), _>(std::io::Error::other("the vault is sealed")) }
    };
    let client = env.builder().credentials(sealed).connect_lazy().unwrap();
    let waiter = Waiter::start(env.lock(&client));
    let error = client.ping().await.unwrap_err();
    assert!(error.is_transient() && error.to_string().contains("the vault is sealed"), "{error}");
    let so_far = asked.load(SeqCst);
    wait::until("it asks again", || async { asked.load(SeqCst) > so_far }).await;
    assert!(waiter.is_waiting());
}

async fn a_store_that_answers_late_costs_no_lock(env: Env) {
    let link = env.link();
    let client = Client::builder(link.url()).namespace(env.namespace()).connect().await.unwrap();
    let guard = env.lock(&client).await.unwrap();
    link.delay(ms(1600));
    // Its request times out, which must not cost the renewals their connection.
    let _another = tokio::spawn(client.mutex("another").lock());
    let kept = tokio::time::timeout(secs(23), guard.lost()).await;
    assert!(kept.is_err() && env.is_taken().await, "{kept:?}");
}

async fn a_loss_says_what_the_last_renewal_met(env: Env) {
    let (client, link) = env.linked(SHORT).await;
    let guard = env.lock(&client).await.unwrap();
    link.swallow(Direction::Requests);
    let loss = guard.lost().await;
    let met = std::error::Error::source(&loss).unwrap_or_else(|| panic!("no source: {loss}"));
    assert!(loss.to_string().contains(&met.to_string()), "{loss}");
    assert_eq!((loss.name(), loss.is_transient(), loss.is_fenced()), (Some(NAME), false, false));
}

async fn callers_beyond_the_most_waiters_are_turned_away(env: Env) {
    let client = env.client().await;
    let lock = || env.lock(&client).max_waiters(2);
    let guard = lock().await.unwrap();
    let (first, second) = (env.enqueue(lock()).await, env.enqueue(lock()).await);
    for refusal in join_all((0..100).map(|_| lock())).await {
        let error = refusal.unwrap_err();
        assert_eq!((error.kind(), error.name()), (ErrorKind::Busy, Some(NAME)));
    }
    assert_eq!(kind_of(env.lock(&client).max_waiters(0).await), ErrorKind::Busy);
    let _elsewhere = client.mutex("another").lock().max_waiters(1).await.unwrap();
    assert_eq!(env.fresh_status().await.waiters.len(), 2);

    drop(guard);
    let _guard = first.granted().await;
    let _third = env.enqueue(lock()).await;
    assert!(second.is_waiting());
}

async fn a_crowd_that_looks_or_times_out_is_not_told_of_an_outage(env: Env) {
    let client = env.client().await;
    let _guard = env.lock(&client).await.unwrap();
    for status in join_all((0..5000).map(|_| client.status(NAME))).await {
        assert_eq!(status.unwrap().holders.len(), 1);
    }
    for attempt in join_all((0..50).map(|_| env.lock(&client).timeout(Duration::ZERO))).await {
        assert_eq!(kind_of(attempt), ErrorKind::Busy);
    }
}

async fn a_leader_stands_again_after_a_loss(env: Env) {
    let election = env.client_with(SHORT).await.election(NAME);
    let (report, mut terms) = unbounded_channel();
    let leader = tokio::spawn(async move {
        let mut count = 0;
        let work = async move |held: fencepost::Held| {
            count += 1;
            report.send(held.token()).unwrap();
            match count {
                1 => std::future::pending().await,
                2 => Err(held.lost().await),
                _ => Ok(count),
            }
        };
        election.lead("host-a", work).await
    });
    let mut last = None;
    for _ in 0..2 {
        let token = wait::within("a term", terms.recv()).await.unwrap();
        assert!(last.replace(token) < Some(token));
        env.fresh_status().await;
        env.observer().await.break_lock(NAME, token).now().await.unwrap().unwrap();
    }
    assert_eq!(wait::within("the last term", leader).await.unwrap().unwrap(), 3);
    env.until_queue(0, 0).await;

    let failing = async |_| Err::<(), _>(anyhow::anyhow!("its own failure"));
    assert!(env.observer().await.election(NAME).lead("host-a", failing).await.is_err());
}

async fn status_tells_the_time_held_from_the_time_waited(env: Env) {
    let client = env.builder().lease(SHORT).command("backup").connect().await.unwrap();
    let first = env.lock(&client).await.unwrap();
    let waiter = env.enqueue(env.lock(&client)).await;
    sleep(secs(2)).await;
    let status = env.fresh_status().await;
    let (holder, waiting) = (&status.holders[0], &status.waiters[0]);
    assert_eq!([&holder.command, &waiting.command].map(Option::as_deref), [Some("backup"); 2]);
    assert!(holder.held_for >= Some(secs(1)) && waiting.held_for.is_none(), "{status:?}");

    first.release().await.unwrap();
    let _second = waiter.granted().await;
    wait::until("the wait is left out", || async {
        let holder = env.fresh_status().await.holders.remove(0);
        holder.held_for.map(|held| held + secs(1)) < holder.age && holder.held_for.is_some()
    })
    .await;
}

async fn a_blocking_client_elects_lists_and_breaks(env: Env) {
    let builder = blocking::Client::builder(env.url()).namespace(env.namespace()).lease(SHORT);
    mostly_waits();
    let on_a_thread = tokio::task::spawn_blocking(move || -> Result<(), Error> {
        let client = builder.connect_lazy()?;
        client.ping()?;
        let (election, mut terms) = (client.election(NAME), 0);
        election.lead("host-a", |held| {
            terms += 1;
            assert_eq!(election.changed(None)?.map(|leader| leader.value).unwrap(), "host-a");
            assert!(held.wait_lost(ms(1)).is_none());
            if terms == 1 {
                assert_eq!(client.list("")?[0].name, NAME);
                assert!(client.break_lock(NAME, held.token()).now().wait()?.is_some());
                return Err(held.wait_lost(LONG).unwrap());
            }
            Ok::<_, Error>(())
        })?;
        assert_eq!(terms, 2);
        election.campaign("host-b").timeout(LONG).wait()?.resign()?;
        client
            .semaphore("gpu", 3)
            .changing_limit()
            .acquire_many(3)
            .max_waiters(1)
            .wait()?
            .run(|held| held.check())
    });
    wait::within("the thread", on_a_thread).await.unwrap().unwrap();
}
