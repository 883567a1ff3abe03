//! The `fencepost` command: flock(1) across hosts, run-once for cron, and an operator's tools.

#[cfg(not(unix))]
compile_error!("the fencepost command needs Unix process groups and signals");

mod commands;
mod duration;
mod escape;
mod exit;
mod name;
mod options;
mod settings;
mod signals;
mod stderr;
mod stdout;
mod store;
mod supervise;
mod usage;
mod waiting;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::commands::Cli;
use crate::exit::{Exit, Failure};
use crate::supervise::watchdog;

fn main() {
    let outcome = if std::env::args_os().nth(1).is_some_and(|word| word == watchdog::ARGUMENT) {
        watchdog::serve().map(|()| Exit::SUCCESS).map_err(Failure::system("act as a watchdog"))
    } else {
        execute(usage::parse())
    };
    outcome.unwrap_or_else(Failure::report).end()
}

fn execute(cli: Cli) -> Result<Exit, Failure> {
    start_logging(cli.verbose);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::system("start a runtime"))?;
    let outcome = runtime.block_on(cli.execute());
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    outcome
}

fn start_logging(verbose: u8) {
    let level = match verbose {
        0 => return,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    // Only our own events are known to leave passwords out.
    let ours = Targets::new().with_target("fencepost", level);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(|| stderr::Stderr);
    tracing_subscriber::registry().with(lines.with_filter(ours)).init();
}

/// For property tests that try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
