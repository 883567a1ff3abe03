//! The round trips that it takes to replay a run-once result.

use anyhow::{Result, ensure};
use fencepost::Client;

use crate::report::Report;
use crate::servers::Server;

const REPLAYS: u64 = 200;

pub(crate) async fn run(server: &Server, report: &mut Report) -> Result<()> {
    let (Some(proxy), url) = server.behind_proxy() else { return Ok(()) };
    let client = Client::connect(url).await?;
    let call = || client.once("bench", "replay").run(async |_| anyhow::Ok(42));
    // The first runs the work, and the second prepares whatever a replay needs.
    call().await?;
    call().await?;
    let before = proxy.round_trips();
    for _ in 0..REPLAYS {
        ensure!(call().await?.is_replayed(), "the work ran twice");
    }
    let each = (proxy.round_trips() - before) as f64 / REPLAYS as f64;
    client.close().await?;
    let work = format!("{}, replaying a run-once result", server.store.title);
    report.fact(work, format!("{each:.1} round trips"));
    Ok(())
}
