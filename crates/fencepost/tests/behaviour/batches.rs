//! Many requests under one grant.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use fencepost::{Batch, Error, blocking};
use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::unbounded_channel;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(requests_gather_in_order_and_clients_take_turns),
        case!(a_request_that_gives_up_in_time_is_left_out),
        case!(a_request_past_its_timeout_is_left_out_before_its_caller_notices),
        case!(a_runtime_that_lies_idle_holds_up_no_other_caller),
        case!(a_bad_batch_fails_all_its_callers_and_no_others),
        case!(a_batch_goes_on_without_its_callers_until_its_lock_is_lost),
        case!(threads_share_a_blocking_batch),
    ]
}

type Log = Arc<Mutex<Vec<Vec<u32>>>>;

/// Doubles each request, and logs each batch.
fn doubling(client: &Client, log: &Log) -> Batch<u32, u32> {
    let log = log.clone();
    client.mutex(NAME).batch(async move |held, requests: Vec<u32>| {
        log.lock().unwrap().push(requests.clone());
        held.check().map(|()| requests.iter().map(|request| 2 * request).collect())
    })
}

async fn requests_gather_in_order_and_clients_take_turns(env: Env) {
    let (log, a, b) = (Log::default(), env.client().await, env.client().await);
    let (first, second) = (doubling(&a, &log).max_size(3), doubling(&b, &log));
    let guard = env.lock(&a).await.unwrap();
    let many = tokio::spawn(join_all((1..=5).map(|n| first.submit(n))));
    env.until_queue(1, 1).await;
    let one = tokio::spawn(second.submit(9));
    env.until_queue(1, 2).await;
    guard.release().await.unwrap();

    let results = promptly("the batches", many).await.unwrap();
    assert_eq!(results.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [2, 4, 6, 8, 10]);
    assert_eq!(one.await.unwrap().unwrap(), 18);
    assert_eq!(*log.lock().unwrap(), [vec![1, 2, 3], vec![9], vec![4, 5]]);
    env.until_queue(0, 0).await;
}

async fn a_request_that_gives_up_in_time_is_left_out(env: Env) {
    let (log, client) = (Log::default(), env.client().await);
    let batch = doubling(&client, &log).max_queue(2);
    let guard = env.lock(&client).await.unwrap();
    let mut dropped = batch.submit(1);
    assert!(poll!(&mut dropped).is_pending());
    env.until_queue(1, 1).await;
    drop(dropped);
    env.until_queue(1, 0).await;

    let (mut kept, mut timed) = (batch.submit(2), batch.submit(3).timeout(ms(300)));
    assert!(poll!(&mut kept).is_pending() && poll!(&mut timed).is_pending());
    assert_eq!(kind_of(batch.submit(4).await), ErrorKind::Busy);
    assert!(timed.await.unwrap_err().is_transient());
    drop(guard);
    assert_eq!(promptly("the batch", kept).await.unwrap(), 4);
    assert_eq!(*log.lock().unwrap(), [[2]]);

    client.close().await.unwrap();
    assert_eq!(kind_of(batch.submit(5).await), ErrorKind::Closed);
}

async fn a_request_past_its_timeout_is_left_out_before_its_caller_notices(env: Env) {
    let (log, client) = (Log::default(), env.client().await);
    let batch = doubling(&client, &log);
    let guard = env.lock(&client).await.unwrap();
    let (mut late, mut kept) = (batch.submit(1).timeout(ms(1)), batch.submit(2));
    assert!(poll!(&mut late).is_pending() && poll!(&mut kept).is_pending());
    tokio::time::sleep(ms(1)).await;
    drop(guard);
    assert_eq!(promptly("the batch", kept).await.unwrap(), 4);
    env.until_queue(0, 0).await;
    assert!(late.await.unwrap_err().is_transient());
    assert!(batch.submit(3).timeout(ms(0)).await.unwrap_err().is_transient());
    assert_eq!(*log.lock().unwrap(), [[2]]);
}

async fn a_runtime_that_lies_idle_holds_up_no_other_caller(env: Env) {
    let (log, client) = (Log::default(), env.client().await);
    let batch = doubling(&client, &log);
    let guard = env.lock(&client).await.unwrap();
    // Tokio does not let a task drop a runtime.
    let idle = ManuallyDrop::new(tokio::runtime::Builder::new_current_thread().build().unwrap());
    let mut stalled = batch.submit(1);
    {
        let _inside = idle.enter();
        assert!((&mut stalled).now_or_never().is_none());
    }
    let (busy, mut second) = (ManuallyDrop::new(Runtime::new().unwrap()), batch.submit(2));
    {
        let _inside = busy.enter();
        assert!((&mut second).now_or_never().is_none());
    }
    drop(guard);
    assert_eq!(promptly("another runtime's batch", second).await.unwrap(), 4);
    assert_eq!(stalled.await.unwrap(), 2);
    ManuallyDrop::into_inner(busy).shutdown_background();
    ManuallyDrop::into_inner(idle).shutdown_background();
}

async fn a_bad_batch_fails_all_its_callers_and_no_others(env: Env) {
    let client = env.client().await;
    let batch =
        client.mutex(NAME).batch(async |_, requests: Vec<&'static str>| match requests[0] {
            "fail" => Err(std::io::Error::other("sold out")),
            "panic" => std::panic::resume_unwind(Box::new(())),
            "miscount" => Ok(vec!["one"]),
            _ => Ok(requests),
        });
    let guard = env.lock(&client).await.unwrap();
    let batch = batch.max_size(2);
    let requests = ["fail", "a", "panic", "b", "miscount", "c", "good"];
    let mut all = join_all(requests.map(|request| batch.submit(request)));
    assert!(poll!(&mut all).is_pending());
    drop(guard);

    let results = promptly("the batches", all).await;
    let source = std::error::Error::source(results[1].as_ref().unwrap_err()).unwrap();
    assert!(source.downcast_ref::<std::io::Error>().is_some());
    let (failed, unknown) = (Err(ErrorKind::BatchFailed), Err(ErrorKind::OutcomeUnknown));
    let kinds: Vec<_> = results.into_iter().map(|it| it.map_err(|error| error.kind())).collect();
    assert_eq!(kinds, [failed, failed, unknown, unknown, unknown, unknown, Ok("good")]);
}

async fn a_batch_goes_on_without_its_callers_until_its_lock_is_lost(env: Env) {
    let (client, (report, mut started)) = (env.client_with(SHORT).await, unbounded_channel());
    let batch = client.mutex(NAME).batch(async move |held, requests: Vec<u32>| {
        report.send(held).unwrap();
        if requests.len() > 1 {
            std::future::pending::<()>().await;
        }
        Ok::<_, Error>(requests)
    });
    let guard = env.lock(&client).await.unwrap();
    let (mut dropped, mut kept) = (batch.submit(1), batch.submit(2));
    assert!(poll!(&mut dropped).is_pending() && poll!(&mut kept).is_pending());
    drop(guard);
    let held = promptly("the batch", started.recv()).await.unwrap();
    drop(dropped);
    assert!(env.is_taken().await);

    env.fresh_status().await;
    env.observer().await.break_lock(NAME, held.token()).await.unwrap().unwrap();
    assert_eq!(kind_of(promptly("the loss", kept).await), ErrorKind::Lost);
    assert_eq!(promptly("a later batch", batch.submit(4)).await.unwrap(), 4);
}

async fn threads_share_a_blocking_batch(env: Env) {
    let builder = blocking::Client::builder(env.url()).namespace(env.namespace()).lease(LONG);
    let threads = tokio::task::spawn_blocking(move || {
        let double =
            |_, requests: Vec<u32>| Ok::<_, Error>(requests.iter().map(|n| 2 * n).collect());
        let batch = &builder.connect().unwrap().mutex(NAME).batch(double).max_size(4).max_queue(8);
        std::thread::scope(|scope| {
            let submit = |n| scope.spawn(move || batch.submit(n).timeout(LONG).wait().unwrap());
            [1, 2, 3, 4, 5, 6].map(submit).map(|thread| thread.join().unwrap())
        })
    });
    assert_eq!(wait::within("the threads", threads).await.unwrap(), [2, 4, 6, 8, 10, 12]);
}
