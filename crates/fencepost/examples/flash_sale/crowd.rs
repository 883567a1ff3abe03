//! The processes and their buyers. A worker says that it is ready, starts when its input ends,
//! and prints its buyers' figures as one line of JSON.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use crate::Options;
use crate::shop::{self, Gate, Protection, Shop};

/// Without a lock, stale writes keep putting items back, and the sale could go on for minutes.
const UNPROTECTED_SALE_ENDS: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Buyer {
    pub bought: u32,
    /// From asking for an item to having the answer.
    pub longest_wait: Duration,
}

pub(crate) struct Sale {
    pub buyers: Vec<Buyer>,
    /// Items that were sold but never left the stock.
    pub oversold: i64,
    pub took: Duration,
}

impl Sale {
    pub(crate) fn sold(&self) -> u32 {
        self.buyers.iter().map(|buyer| buyer.bought).sum()
    }
}

/// Fills the stock, and has copies of this program sell it.
pub(crate) async fn run(options: &Options, protection: Protection) -> Result<Sale> {
    let scratch = tempfile::Builder::new().prefix("flash-sale-").tempdir()?;
    let shop = shop::open(options.database.as_deref(), scratch.path()).await?;
    shop.restock(options.stock.into()).await?;

    let role = protection.to_possible_value().context("an unnamed protection")?;
    let mut arguments: Vec<OsString> =
        vec!["--worker".into(), role.get_name().into(), "--scratch".into(), scratch.path().into()];
    arguments.extend(std::env::args_os().skip(1));
    let mut workers = Vec::new();
    for _ in 0..options.processes {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(&arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut worker = command.spawn()?;
        let mut lines = BufReader::new(worker.stdout.take().context("no pipe")?).lines();
        lines.next_line().await?.context("a worker could not start")?;
        workers.push((worker, lines));
    }

    let started = Instant::now();
    workers.iter_mut().for_each(|(worker, _)| drop(worker.stdin.take()));
    let mut buyers = Vec::new();
    for (_, lines) in &mut workers {
        let figures = lines.next_line().await?.context("a worker failed")?;
        buyers.extend(serde_json::from_str::<Vec<Buyer>>(&figures)?);
    }
    let mut sale = Sale { buyers, oversold: 0, took: started.elapsed() };
    sale.oversold = i64::from(sale.sold()) + shop.left().await? - i64::from(options.stock);
    try_join_all(workers.iter_mut().map(|(worker, _)| worker.wait())).await?;
    Ok(sale)
}

/// The life of one worker.
pub(crate) async fn work(options: &Options, protection: Protection, scratch: &Path) -> Result<()> {
    let shop = shop::open(options.database.as_deref(), scratch).await?;
    let mut client = None;
    let gate = match protection {
        Protection::None => Gate::Open,
        Protection::RowLock => Gate::RowLock,
        Protection::Lock | Protection::Batch => {
            let client = client.insert(fencepost::Client::connect(&options.store).await?);
            // Each run has a lock of its own, since the last one may have used another store.
            let stock = client.mutex(scratch.file_name().unwrap_or_default().to_string_lossy());
            match protection {
                Protection::Batch => Gate::Batch(shop.clone().in_batches(&stock)),
                _ => Gate::Lock(stock),
            }
        }
    };
    println!("ready");
    tokio::io::stdin().read_to_end(&mut Vec::new()).await?;

    let buyers =
        try_join_all((0..options.buyers).map(|_| buy_until_sold_out(&*shop, &gate))).await?;
    println!("{}", serde_json::to_string(&buyers)?);
    if let Some(client) = client {
        client.close().await?;
    }
    Ok(())
}

async fn buy_until_sold_out(shop: &dyn Shop, gate: &Gate) -> Result<Buyer> {
    let (mut buyer, opened) = (Buyer::default(), Instant::now());
    while !matches!(gate, Gate::Open) || opened.elapsed() < UNPROTECTED_SALE_ENDS {
        let asked = Instant::now();
        let sold = shop.sell(gate).await?;
        buyer.longest_wait = buyer.longest_wait.max(asked.elapsed());
        if !sold {
            break;
        }
        buyer.bought += 1;
    }
    Ok(buyer)
}
