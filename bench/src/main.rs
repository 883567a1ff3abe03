//! fencepost beside its peers, on the same work. Run it through `scripts/bench`.

mod capacity;
mod command;
mod distance;
mod effort;
mod hand_off;
mod races;
mod replay;
mod report;
mod sale;
mod servers;
mod subject;
mod worker;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use testkit::stores::{STORES, Store};

use crate::effort::Effort;
use crate::report::Report;
use crate::sale::seller::{self, Way};
use crate::servers::Server;
use crate::subject::Subject;
use crate::worker::Load;

#[derive(Parser)]
#[command(name = "scripts/bench", about, args_conflicts_with_subcommands = true)]
struct Arguments {
    /// Run only the rows whose title has all of these words, such as: redis free
    words: Vec<String>,
    /// Leave out the rows whose title has this, such as: capacity
    #[arg(long, value_name = "WORD")]
    skip: Vec<String>,
    /// Rounds for each subject
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only show that every row runs: the figures mean nothing
    #[arg(long)]
    smoke: bool,
    #[command(subcommand)]
    part: Option<Part>,
}

/// The processes that the benchmark starts.
#[derive(Subcommand)]
enum Part {
    #[command(hide = true)]
    Worker {
        subject: Subject,
        url: String,
        #[command(flatten)]
        load: Load,
    },
    #[command(hide = true)]
    Seller { way: Way, store: String, database: String, buyers: u32 },
    #[command(hide = true)]
    Hold { url: String, count: usize, lease_ms: u64 },
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.part {
        Some(Part::Worker { subject, url, load }) => worker::serve(subject, &url, load).await,
        Some(Part::Seller { way, store, database, buyers }) => {
            seller::serve(way, &store, &database, buyers).await
        }
        Some(Part::Hold { url, count, lease_ms }) => {
            capacity::hold(&url, count, Duration::from_millis(lease_ms)).await
        }
        None => {
            let report = measure(&arguments).await?;
            print!("{report}");
            Ok(())
        }
    }
}

async fn measure(arguments: &Arguments) -> Result<Report> {
    let effort = if arguments.smoke { Effort::SMOKE } else { Effort::full(arguments.rounds) };
    let mut report = Report::default();
    for store in STORES {
        let mut started = None;
        for (title, row) in rows(store, arguments.smoke) {
            let has = |word: &String| title.to_lowercase().contains(&word.to_lowercase());
            if !arguments.words.iter().all(has) || arguments.skip.iter().any(has) {
                continue;
            }
            eprintln!("{title}");
            let server = match &mut started {
                Some(server) => server,
                None => started.insert(Server::start(store, &mut report).await?),
            };
            match row {
                Row::Race(race) => {
                    race.run(&title, (server, &server.url), effort, &mut report).await?
                }
                Row::DistantRace(race) => {
                    let url = server.at_a_distance()?;
                    race.run(&title, (server, &url), effort, &mut report).await?;
                }
                Row::Sale { sale, is_distant } => {
                    sale.run(&title, (server, is_distant), effort, &mut report).await?;
                }
                Row::HandOff => hand_off::run(server, effort, &mut report).await?,
                Row::Capacity => capacity::run(server, effort, &mut report).await?,
                Row::Replay => replay::run(server, &mut report).await?,
                Row::Command => command::run(server, effort, &mut report)?,
            }
        }
    }
    ensure!(!report.setting.is_empty(), "no row's title has all of {:?}", arguments.words);
    Ok(report)
}

enum Row {
    Race(races::Race),
    DistantRace(races::Race),
    Sale { sale: sale::Sale, is_distant: bool },
    HandOff,
    Capacity,
    Replay,
    Command,
}

fn rows(store: &Store, smoke: bool) -> Vec<(String, Row)> {
    let title = |work: &str| format!("{}, {work}", store.title);
    let races = || races::all().into_iter().filter(|race| race.feature == store.feature);
    let mut rows: Vec<_> = races().map(|race| (title(&race.work()), Row::Race(race))).collect();
    let distant = races().filter(|race| race.also_distant).take(if smoke { 1 } else { usize::MAX });
    rows.extend(distant.map(|race| (title(&race.work()) + ", +2 ms", Row::DistantRace(race))));
    for (is_distant, ending) in [(false, ""), (true, ", +2 ms")] {
        let sales = sale::all().into_iter().filter(|sale| sale.feature == store.feature);
        rows.extend(sales.map(|sale| (title(sale.work) + ending, Row::Sale { sale, is_distant })));
    }
    let last =
        if store.has_server { ("replay", Row::Replay) } else { ("the command", Row::Command) };
    let others = [("hand-off", Row::HandOff), last, ("capacity", Row::Capacity)];
    rows.extend(others.map(|(work, row)| (title(work), row)));
    rows
}
