//! What a hand-off costs when very many wait, beside its cost when ten do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail};
use fencepost::Client;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::effort::Effort;
use crate::report::{Comparison, Report, Sample};
use crate::servers::Server;

const FEW: usize = 10;

pub(crate) async fn run(server: &Server, effort: Effort, report: &mut Report) -> Result<()> {
    let many = server.store.benchmark.waiters / effort.shrink;
    let (mut long, mut few) = (Sample::default(), Sample::default());
    for _ in 0..effort.rounds.min(3) {
        long.push(micros_per_hand_off(&server.url, many, effort).await?);
        few.push(micros_per_hand_off(&server.url, FEW, effort).await?);
    }
    report.comparisons.push(Comparison {
        work: format!("{}, a hand-off with {many} waiters", server.store.title),
        peer: "the same with 10",
        unit: " µs",
        ours: long,
        theirs: few,
        requests: None,
    });
    Ok(())
}

/// Each waiter queues again after its turn, so the queue keeps its length.
async fn micros_per_hand_off(url: &str, waiters: usize, effort: Effort) -> Result<f64> {
    let client = Client::connect(url).await?;
    let name = format!("hand-off-{}", fastrand::u64(..));
    let gate = client.mutex(&name).lock().await?;
    let grants = Arc::new(AtomicU64::new(0));
    let mut tasks = JoinSet::<fencepost::Result<()>>::new();
    for _ in 0..=waiters {
        let (mutex, grants) = (client.mutex(&name), grants.clone());
        tasks.spawn(async move {
            loop {
                mutex.lock().await?.release().await?;
                grants.fetch_add(1, Ordering::Relaxed);
            }
        });
    }
    while client.status(&name).await?.waiters.len() <= waiters {
        sleep(effort.round / 10).await;
    }
    gate.release().await?;
    sleep(effort.round / 4).await;

    let (started, before) = (Instant::now(), grants.load(Ordering::Relaxed));
    sleep(effort.round).await;
    let (elapsed, count) = (started.elapsed(), grants.load(Ordering::Relaxed) - before);
    if let Some(failure) = tasks.try_join_next() {
        bail!("a waiter stopped: {failure:?}");
    }
    tasks.shutdown().await;
    // The next measurement starts when all of these have left.
    client.mutex(&name).lock().await?.release().await?;
    client.close().await?;
    Ok(elapsed.as_secs_f64() * 1e6 / count as f64)
}
