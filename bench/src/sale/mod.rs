//! A flash sale on one item, in a durable database: each way to run it, in alternating rounds.

mod database;
pub(crate) mod seller;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use testkit::stores::Store;

use self::database::Database;
use self::seller::Way::{self, *};
use crate::effort::Effort;
use crate::report::{Comparison, Report, Sample};
use crate::servers::Server;
use crate::worker::Crew;

/// A peer takes seconds to serve its queue at a distance.
const DISTANT_ROUNDS: u32 = 3;

pub(crate) struct Sale {
    /// That of the store which has the lock.
    pub feature: &'static str,
    pub work: &'static str,
    processes: u32,
    /// In each process.
    buyers: u32,
    /// Ours, and what it is compared with.
    pairs: &'static [(Way, Way)],
}

pub(crate) fn all() -> [Sale; 5] {
    const ON_POSTGRES: &[(Way, Way)] =
        &[(Batch, ForUpdate), (Batch, Conditional), (Batch, BatchByHand), (LockEach, ForUpdate)];
    let work = "a sale, 256 buyers in 4 processes";
    let crowd = |feature, pairs| Sale { feature, work, processes: 4, buyers: 64, pairs };
    let alone = crowd("postgres", &[(Batch, LockEach)][..]);
    [
        crowd("redis", &[(Batch, RLock)]),
        crowd("zookeeper", &[(Batch, Curator)]),
        crowd("postgres", ON_POSTGRES),
        Sale { work: "a sale, 1 buyer", processes: 1, buyers: 1, ..alone },
        crowd("mysql", &ON_POSTGRES[..3]),
    ]
}

struct Entrant {
    way: Way,
    crew: Crew,
    rates: Sample,
    waits_ms: Sample,
}

impl Sale {
    /// The stock is in `server` if that is a database, and otherwise in a PostgreSQL.
    pub(crate) async fn run(
        &self,
        title: &str,
        (server, is_distant): (&Server, bool),
        effort: Effort,
        report: &mut Report,
    ) -> Result<()> {
        let beside = match self.feature {
            "postgres" | "mysql" => None,
            _ => Some(Server::start(Store::named("postgres"), report).await?),
        };
        let stock = beside.as_ref().unwrap_or(server);
        let database = Database::connect(&stock.url).await?;
        database.create().await?;
        let url = |it: &Server| if is_distant { it.at_a_distance() } else { Ok(it.url.clone()) };
        let urls = [url(server)?, url(stock)?];

        let shrink = u32::try_from(effort.shrink)?;
        let (processes, buyers) =
            (self.processes.div_ceil(shrink), self.buyers.div_ceil(shrink.isqrt()));
        let mut entrants = Vec::<Entrant>::new();
        // Peers come first, so that a JVM's long warm-up is also ZooKeeper's.
        for way in self.pairs.iter().flat_map(|&(ours, peer)| [peer, ours]) {
            if entrants.iter().all(|entrant| entrant.way != way) {
                let crew = Crew::of(processes, || way.command(&urls, buyers)).await?;
                let warm_up = if way.is_java() { effort.java_warm_up } else { effort.round / 2 };
                round(&crew, &database, warm_up).await?;
                let (rates, waits_ms) = Default::default();
                entrants.push(Entrant { way, crew, rates, waits_ms });
            }
        }
        for _ in 0..effort.rounds.min(if is_distant { DISTANT_ROUNDS } else { u32::MAX }) {
            for entrant in &mut entrants {
                let (rate, wait_ms) = round(&entrant.crew, &database, effort.round).await?;
                entrant.rates.push(rate);
                entrant.waits_ms.push(wait_ms);
            }
        }
        self.compare(title, &entrants, report);
        Ok(())
    }

    fn compare(&self, title: &str, entrants: &[Entrant], report: &mut Report) {
        for &pair in self.pairs {
            let [ours, peer] = [pair.0, pair.1]
                .map(|way| entrants.iter().find(|it| it.way == way).expect("each way has run"));
            let mut row = |what, unit, sample: fn(&Entrant) -> &Sample| {
                report.comparisons.push(Comparison {
                    work: format!("{title}, {}{what}", ours.way.title()),
                    peer: peer.way.title(),
                    unit,
                    ours: sample(ours).clone(),
                    theirs: sample(peer).clone(),
                    requests: None,
                });
            };
            row("", "/s", |it| &it.rates);
            if matches!(pair, (Batch, ForUpdate | Conditional | RLock | Curator)) {
                row(": 99th-percentile wait", " ms", |it| &it.waits_ms);
            }
        }
    }
}

/// Sales a second until the last buyer has an answer, and the 99th-percentile wait in milliseconds.
async fn round(crew: &Crew, database: &Database, window: Duration) -> Result<(f64, f64)> {
    database.restock().await?;
    let started = Instant::now();
    let lines = crew.answers(window).await;
    let took = started.elapsed();
    let waits = lines.iter().flat_map(|line| line.split_whitespace().map(str::parse));
    let mut micros = waits.collect::<Result<Vec<u32>, _>>()?;
    let (told, (taken, orders)) = (micros.len(), database.sold().await?);
    ensure!(
        told > 0 && [taken, orders] == [i64::try_from(told)?; 2],
        "{told} buyers were served, with {orders} orders and {taken} items out of the stock"
    );
    let (_, wait, _) = micros.select_nth_unstable((told * 99).div_ceil(100) - 1);
    Ok((told as f64 / took.as_secs_f64(), f64::from(*wait) / 1000.0))
}
