//! One client that holds very many locks for three leases.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use fencepost::Client;
use futures_util::{StreamExt, TryStreamExt, stream};
use testkit::process::Talker;
use testkit::proxy::Proxy;
use testkit::wait::PATIENCE;

use crate::effort::Effort;
use crate::report::Report;
use crate::servers::Server;

const ACQUIRES_AT_ONCE: usize = 256;

pub(crate) async fn run(server: &Server, effort: Effort, report: &mut Report) -> Result<()> {
    let count = server.store.benchmark.held_locks / effort.shrink;
    let (proxy, url) = server.behind_proxy();
    // A process of its own, so that its memory is the client's alone.
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["hold", &url, &count.to_string(), &effort.lease.as_millis().to_string()]);
    let holder = Talker::spawn(command);
    let line = holder.line_within(5 * PATIENCE).await.context("the holder did not finish")?;
    let (lost, bytes) = line.split_once(' ').context("the holder's answer is malformed")?;
    let (lost, bytes): (usize, usize) = (lost.parse()?, bytes.parse()?);
    let connections = proxy.as_ref().map_or(0, Proxy::open);
    holder.ask("release").await;

    report.fact(
        format!("{}, {count} locks held for three leases", server.store.title),
        format!("{lost} lost, {} bytes each, {connections} connections", bytes / count),
    );
    Ok(())
}

/// Prints how many locks it lost and by how many bytes it grew, and releases when told to.
pub(crate) async fn hold(url: &str, count: usize, lease: Duration) -> Result<()> {
    let client = Client::builder(url).lease(lease).connect().await?;
    client.mutex("held/warm-up").lock().await?.release().await?;
    let before = resident_bytes()?;
    let acquires = stream::iter(0..count).map(|index| client.mutex(format!("held/{index}")).lock());
    let guards: Vec<_> = acquires.buffer_unordered(ACQUIRES_AT_ONCE).try_collect().await?;
    tokio::time::sleep(3 * client.lease()).await;
    let lost = guards.iter().filter(|guard| guard.check().is_err()).count();
    println!("{lost} {}", resident_bytes()?.saturating_sub(before));

    tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?;
    stream::iter(guards)
        .map(|guard| guard.release())
        .buffer_unordered(ACQUIRES_AT_ONCE)
        .count()
        .await;
    println!("released");
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}
