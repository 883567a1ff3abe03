//! Several processes sell from one stock: without a lock, with one for each buyer, and in batches.
//!
//! ```text
//! cargo run --example flash_sale --features local
//! cargo run --example flash_sale --all-features -- redis://127.0.0.1
//! cargo run --example flash_sale --all-features -- zk://127.0.0.1 --database postgres:///shop
//! cargo run --example flash_sale --all-features -- --database postgres:///shop --row-lock
//! ```
//!
//! The locking is in `file.rs`, and in `table.rs` for a stock in a database. The rest runs the
//! crowd and counts.

mod crowd;
mod file;
mod shop;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crowd::Sale;
use shop::Protection;

/// Sells a stock from several processes: without a lock, with one for each buyer, and in batches.
#[derive(Parser)]
struct Options {
    /// Where the lock is kept: local:, redis://, zk://, postgres://, mysql:// and so on
    #[arg(default_value = "local:")]
    store: String,

    /// Keep the stock in this database, and fence each sale: postgres://, mysql:// or
    /// sqlite:FILE?mode=rwc. The table flash_sale_stock is replaced
    #[arg(long, value_name = "URL")]
    database: Option<String>,

    /// Use the database's row lock, and no store
    #[arg(long, requires = "database")]
    row_lock: bool,

    /// Items for sale
    #[arg(long, default_value_t = 1000)]
    stock: u32,

    /// Processes that sell
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=64))]
    processes: u16,

    /// Buyers in each process
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    buyers: u16,

    /// Be one of the processes that sell
    #[arg(long, hide = true, requires = "scratch")]
    worker: Option<Protection>,

    /// The directory of the run that this worker is part of
    #[arg(long, hide = true)]
    scratch: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let (Some(protection), Some(scratch)) = (options.worker, &options.scratch) {
        return crowd::work(&options, protection, scratch).await;
    }
    let sales: &[_] = match (&options.database, options.row_lock) {
        (None, _) => &[(Protection::Lock, "lock"), (Protection::Batch, "batch")],
        (Some(_), false) => {
            &[(Protection::Lock, "lock + fence"), (Protection::Batch, "batch + fence")]
        }
        (Some(_), true) => &[(Protection::RowLock, "row lock")],
    };
    // A bad URL is reported here, once, and not by every worker.
    if !options.row_lock {
        let private = options.store.trim().to_lowercase().starts_with("memory:");
        ensure!(!private, "processes cannot share memory:; use local: for one host");
        fencepost::Client::connect(&options.store).await?.close().await?;
    }

    let Options { processes, buyers, stock, .. } = options;
    println!("{processes} processes of {buyers} buyers, {stock} items\n");
    println!("                sold  oversold  items/s  longest wait  one round  items a buyer");
    print("no lock", &crowd::run(&options, Protection::None).await?);
    for &(protection, title) in sales {
        let sale = crowd::run(&options, protection).await?;
        print(title, &sale);
        ensure!(sale.sold() == stock && sale.oversold == 0, "the lock did not keep the count");
    }
    Ok(())
}

fn print(title: &str, sale: &Sale) {
    let shares = || sale.buyers.iter().map(|buyer| buyer.bought);
    let longest_wait = sale.buyers.iter().map(|buyer| buyer.longest_wait).max().unwrap_or_default();
    let rate = f64::from(sale.sold()) / sale.took.as_secs_f64();
    // A fair queue serves every buyer once in this time.
    let round = sale.buyers.len() as f64 / rate;
    println!(
        "{title:<13} {:>6} {:>9} {rate:>8.0} {:>10.1} ms {:>7.1} ms  {} to {}",
        sale.sold(),
        sale.oversold,
        longest_wait.as_secs_f64() * 1000.0,
        round * 1000.0,
        shares().min().unwrap_or_default(),
        shares().max().unwrap_or_default(),
    );
}
