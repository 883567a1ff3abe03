//! A process whose buyers buy as fast as they can. `interop/peers` has its twin for Java.
//!
//! It connects and says `ready`. For each line with a number of milliseconds, its buyers then ask
//! for that long, and it answers with the wait for each sale, in microseconds.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use fencepost::{Client, Mutex};
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::database::Database;
use crate::worker;

/// What keeps two buyers from getting the same item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub(crate) enum Way {
    Batch,
    LockEach,
    ForUpdate,
    Conditional,
    BatchByHand,
    RLock,
    Curator,
}

impl Way {
    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Batch => "in batches",
            Self::LockEach => "our lock for each buyer",
            Self::ForUpdate => "SELECT FOR UPDATE for each buyer",
            Self::Conditional => "a conditional UPDATE for each buyer",
            Self::BatchByHand => "SELECT FOR UPDATE, batched by hand",
            Self::RLock => "Redisson RLock for each buyer",
            Self::Curator => "Curator InterProcessMutex for each buyer",
        }
    }

    pub(super) fn is_java(self) -> bool {
        matches!(self, Self::RLock | Self::Curator)
    }

    /// `urls` are the store's and the database's.
    pub(super) fn command(self, urls: &[String; 2], buyers: u32) -> Result<Command> {
        let mut command =
            if self.is_java() { worker::java("Seller") } else { worker::ourselves("seller")? };
        command.arg(format!("{self:?}").to_lowercase()).args(urls).arg(buyers.to_string());
        Ok(command)
    }
}

#[derive(Clone)]
enum Till {
    Batch(fencepost::Batch<i64, ()>),
    LockEach(Mutex, Database),
    ForUpdate(Database),
    Conditional(Database),
    BatchByHand(mpsc::UnboundedSender<Order>),
}

type Order = (i64, oneshot::Sender<()>);

impl Till {
    async fn open(way: Way, store: &str, database: Database) -> Result<Self> {
        let stock = async || anyhow::Ok(Client::connect(store).await?.mutex("stock"));
        Ok(match way {
            Way::Batch => Self::Batch(stock().await?.batch(async move |held, buyers: Vec<i64>| {
                let receipts = vec![(); buyers.len()];
                database.sell(Some(held), || buyers).await.map(|()| receipts)
            })),
            Way::LockEach => Self::LockEach(stock().await?, database),
            Way::ForUpdate => Self::ForUpdate(database),
            Way::Conditional => Self::Conditional(database),
            Way::BatchByHand => {
                let (orders, queue) = mpsc::unbounded_channel();
                tokio::spawn(async {
                    batch_by_hand(database, queue).await.expect("a sale failed")
                });
                Self::BatchByHand(orders)
            }
            Way::RLock | Way::Curator => bail!("{} runs in the Java seller", way.title()),
        })
    }

    async fn buy(&self, buyer: i64) -> Result<()> {
        match self {
            Self::Batch(sales) => Ok(sales.submit(buyer).await?),
            Self::LockEach(stock, database) => {
                stock.lock().run(|held| database.sell(Some(held), move || vec![buyer])).await
            }
            Self::ForUpdate(database) => database.sell(None, move || vec![buyer]).await,
            Self::Conditional(database) => database.sell_if_any(buyer).await,
            Self::BatchByHand(orders) => {
                let (receipt, sold) = oneshot::channel();
                orders.send((buyer, receipt))?;
                Ok(sold.await?)
            }
        }
    }
}

/// As in our batches, orders gather until the lock is granted.
async fn batch_by_hand(
    database: Database,
    mut queue: mpsc::UnboundedReceiver<Order>,
) -> Result<()> {
    while let Some(first) = queue.recv().await {
        let mut orders = vec![first];
        let gather = || {
            orders.extend(std::iter::from_fn(|| queue.try_recv().ok()));
            orders.iter().map(|&(buyer, _)| buyer).collect()
        };
        database.sell(None, gather).await?;
        for (_, receipt) in orders {
            let _ = receipt.send(());
        }
    }
    Ok(())
}

pub(crate) async fn serve(way: Way, store: &str, database: &str, buyers: u32) -> Result<()> {
    let till = Till::open(way, store, Database::connect(database).await?).await?;
    println!("ready");
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let end = Instant::now() + Duration::from_millis(line.parse()?);
        let buyers = (0..buyers).map(|buyer| tokio::spawn(repeat(till.clone(), buyer.into(), end)));
        println!("{}", try_join_all(buyers).await?.into_iter().collect::<Result<String>>()?);
    }
    Ok(())
}

/// Buys at least once, and gives its waits.
async fn repeat(till: Till, buyer: i64, end: Instant) -> Result<String> {
    let mut waits = String::new();
    while waits.is_empty() || Instant::now() < end {
        let asked = Instant::now();
        till.buy(buyer).await?;
        waits += &format!("{} ", asked.elapsed().as_micros());
    }
    Ok(waits)
}
