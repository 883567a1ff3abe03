//! Work that blocks its thread, inside an async program.

use std::sync::mpsc;

use fencepost::{Error, Outcome};
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::harness::prelude::*;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        case!(a_task_that_blocks_the_runtime_costs_no_lock),
        case!(run_blocking_keeps_its_lock_when_it_is_cancelled),
        case!(run_once_on_a_thread_is_recorded_when_it_is_cancelled),
    ]
}

async fn a_task_that_blocks_the_runtime_costs_no_lock(env: Env) {
    mostly_waits();
    let builder = env.builder().lease(SHORT);
    let program = async move {
        let client = builder.connect().await?;
        let (other, lease) = (client.mutex(NAME).lock().await?, client.lease());
        let mail = client.once("mail", "k").run(async move |attempt| {
            std::thread::sleep(lease + secs(1));
            attempt.check()
        });
        assert_eq!(mail.await?, Outcome::Ran(()));
        other.release().await
    };
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let outcome = wait::within("the program ends", runtime.spawn(program)).await;
    runtime.shutdown_background();
    outcome.unwrap().unwrap();
}

/// Work that says when it has started, and blocks until the sender is dropped.
fn blocked() -> (impl FnOnce() + Send, oneshot::Receiver<()>, mpsc::Sender<()>) {
    let ((start, started), (finish, may_finish)) = (oneshot::channel(), mpsc::channel());
    let work = move || {
        start.send(()).unwrap();
        may_finish.recv().unwrap_err();
    };
    (work, started, finish)
}

async fn run_blocking_keeps_its_lock_when_it_is_cancelled(env: Env) {
    let client = env.client().await;
    let exports = client.semaphore(NAME, 1);
    let (work, started, finish) = blocked();
    let run = exports.acquire().run_blocking(|held| {
        work();
        held.check()
    });
    tokio::select! {
        outcome = run => panic!("it ended with {outcome:?}"),
        started = started => started.unwrap(),
    }
    // A release would have been sent before this.
    assert!(exports.try_acquire().await.unwrap().is_none());
    drop(finish);
    env.until_queue(0, 0).await;
}

async fn run_once_on_a_thread_is_recorded_when_it_is_cancelled(env: Env) {
    let job = env.client().await.once("export", "k");
    let failed = job.clone().run_blocking(|_| Err::<u32, _>(anyhow::anyhow!("declined"))).await;
    assert_eq!(failed.unwrap_err().to_string(), "declined");

    let (work, started, finish) = blocked();
    let run = job.clone().run_blocking(|_| {
        work();
        Ok::<_, Error>(1)
    });
    tokio::select! {
        outcome = run => panic!("it ended with {outcome:?}"),
        started = started => started.unwrap(),
    }
    assert_eq!(job.clone().try_run(async |_| Ok::<_, Error>(2)).await.unwrap(), None);
    drop(finish);
    assert_eq!(job.run_blocking(|_| Ok::<_, Error>(3)).await.unwrap(), Outcome::Replayed(1));
}
