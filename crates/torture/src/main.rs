//! Checks fencepost's promises under faults. `scripts/torture` builds and runs it.

mod check;
mod crew;
mod history;
mod ledger;
mod link;
mod peers;
mod report;
mod round;
mod schedule;
mod soak;
mod worker;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use clap::Parser;
use clap::builder::PossibleValuesParser;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use testkit::network::Network;
use testkit::process::Talker;
use testkit::stores::{STORES, Setup};

use crate::report::Row;
use crate::round::Goal;

/// Its tasks rest for long enough that two cores can run every set-up at once.
const SHORT: Goal = Goal {
    grants: 1000,
    faults: 0,
    rest: Duration::from_millis(400),
    catching_up: Duration::from_secs(4),
    limit: Duration::from_secs(300),
};
const LONG_GRANTS: u32 = 100_000;

fn long_goal(grants: u32) -> Goal {
    let scale = grants.div_ceil(LONG_GRANTS).max(1);
    Goal {
        grants: grants as usize,
        faults: 200,
        rest: Duration::from_millis(100),
        catching_up: SHORT.catching_up * scale,
        limit: Duration::from_secs(3600) * scale,
    }
}

static THIS_PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| std::env::current_exe().unwrap());

/// Starts real servers and workers on loopback, injects faults, and checks the history.
#[derive(Parser)]
struct Options {
    /// The stores to test [default: all]
    #[arg(value_parser = PossibleValuesParser::new(setups().map(|setup| setup.name)))]
    stores: Vec<String>,
    /// At least 100,000 grants and 200 faults for each store, or a soak of a million names
    #[arg(long)]
    long: bool,
    /// How many grants a long round must reach
    #[arg(long, requires = "long", conflicts_with = "soak", default_value_t = LONG_GRANTS)]
    grants: u32,
    /// Instead of faults, use many names once each, and check that nothing grows
    #[arg(long)]
    soak: bool,
    /// Leave `fence` out, and require the checker to find a lost update [default store: postgres]
    #[arg(long, conflicts_with = "soak")]
    without_fence: bool,
    /// Decides the faults, their order and their lengths [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How many stores are tested at once [default: all, or one for each core with --long]
    #[arg(long)]
    jobs: Option<NonZeroUsize>,

    #[arg(long, hide = true)]
    test: Option<String>,
    #[arg(long, hide = true)]
    worker: Option<String>,
    #[arg(long, hide = true)]
    soaker: Option<String>,
}

/// One store's test, which has a process and a network of its own.
#[derive(Serialize, Deserialize)]
struct Test {
    store: String,
    long: bool,
    grants: u32,
    soak: bool,
    fence: bool,
    seed: u64,
}

fn setups() -> impl Iterator<Item = &'static Setup> {
    STORES.iter().flat_map(|store| store.setups)
}

fn setup_named(name: &str) -> &'static Setup {
    setups().find(|setup| setup.name == name).expect("the command line has checked it")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    match (&options.test, &options.worker, &options.soaker) {
        (Some(test), ..) => {
            let row = serde_json::from_str::<Test>(test).unwrap().run().await;
            println!("{}", serde_json::to_string(&row).unwrap());
        }
        (_, Some(brief), _) => worker::run(serde_json::from_str(brief).unwrap()).await,
        (.., Some(url)) => soak::serve(url).await,
        _ => return conduct(options).await,
    }
    ExitCode::SUCCESS
}

async fn conduct(options: Options) -> ExitCode {
    let Options { long, grants, soak, without_fence, .. } = options;
    let stores: Vec<_> = match &options.stores[..] {
        [] if without_fence => vec![setup_named("postgres")],
        [] => setups().filter(|setup| !(soak && setup.is_mild)).collect(),
        chosen => chosen.iter().map(|name| setup_named(name)).collect(),
    };
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    eprintln!("seed {seed}");
    let test = async |store: &Setup| {
        let test =
            Test { store: store.name.into(), long, grants, soak, fence: !without_fence, seed };
        let row = test.run_isolated().await;
        if row.failures.is_empty() {
            eprintln!("{}: passed", store.name);
        } else {
            eprintln!("{}: FAILED. For the same faults again: {}", store.name, test.command());
            row.failures.iter().for_each(|failure| eprintln!("  {failure}"));
        }
        (store.name, row)
    };
    // A long round that is short of a processor spends it all on recovering from faults.
    let jobs = options.jobs.or(available_parallelism().ok().filter(|_| long));
    let jobs = jobs.map_or(stores.len(), NonZeroUsize::get);
    let tests = stream::iter(stores).map(test).buffer_unordered(jobs);
    let mut rows: Vec<_> = tests.collect().await;
    rows.sort_by_key(|(name, _)| *name);

    report::print_table(if soak { report::SOAK_COLUMNS } else { report::TORTURE_COLUMNS }, &rows);
    let passed = rows.iter().all(|(_, row)| row.failures.is_empty());
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

impl Test {
    async fn run_isolated(&self) -> Row {
        let mut command = Network::isolated(&THIS_PROGRAM);
        command.arg("--test").arg(serde_json::to_string(self).unwrap());
        let process = Talker::spawn(command);
        let row = process.all_lines().await.pop().and_then(|row| serde_json::from_str(&row).ok());
        row.unwrap_or_else(|| Row { cells: Vec::new(), failures: vec![process.log()] })
    }

    async fn run(self) -> Row {
        let setup = setup_named(&self.store);
        // The mild rounds excuse no loss, so the others must not starve their servers.
        if !setup.is_mild {
            rustix::process::nice(10).unwrap();
        }
        let network = Network::start();
        let target = (setup.launch)(network).await;
        let started = Instant::now();
        if self.soak {
            let names = if self.long { 1_000_000 } else { 5000 };
            return report::soak(names, &soak::measure(&*target, names).await, started.elapsed());
        }
        let goal =
            (!setup.is_mild).then_some(if self.long { long_goal(self.grants) } else { SHORT });
        let history = match goal {
            Some(goal) => round::play(&*target, network, self.fence, goal, self.seed).await,
            None => round::play_mild(&*target, network).await,
        };
        report::torture(&history, &target.peers(), goal, self.fence, started.elapsed())
    }

    fn command(&self) -> String {
        let flags = [
            (self.long, " --long"),
            (self.grants != LONG_GRANTS, &format!(" --grants {}", self.grants)),
            (self.soak, " --soak"),
            (!self.fence, " --without-fence"),
        ];
        let flags: String = flags.iter().filter(|(is_set, _)| *is_set).map(|it| it.1).collect();
        format!("scripts/torture{flags} --seed {} {}", self.seed, self.store)
    }
}
