//! The `fencepost` command: flock(1) across hosts, run-once for cron, and an operator's tools.

#[cfg(not(unix))]
compile_error!("the fencepost command needs Unix process groups and signals");

mod commands;
mod connect;
mod duration;
mod escape;
mod exit;
mod name;
mod nesting;
mod options;
mod outage;
mod password;
mod settings;
mod shortage;
mod signals;
mod stderr;
mod stdout;
mod store;
mod supervise;
mod systemd;
mod usage;
mod waiting;
mod work;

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
    // Tokio panics when it cannot start a thread, and a task that dies of it would leave us waiting.
    std::panic::set_hook(Box::new(|panic| {
        let cause = panic.payload_as_str().unwrap_or("unknown cause");
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let cause = shortage::find().unwrap_or_else(|| format!("a bug at {place}: {cause}"));
        Failure::new(exit::OTHER, format!("cannot go on: {cause}")).report().end()
    }));
    signals::survive_file_size_limit();
    start_logging(cli.verbose);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::system("start a runtime"))?;
    let outcome = runtime.block_on(cli.execute());
    // Dropping it would wait for a name lookup that hangs.
    runtime.shutdown_background();
    outcome
}

fn start_logging(verbose: u8) {
    let lines = (verbose > 0).then(|| {
        let lines = tracing_subscriber::fmt::layer().with_target(false);
        lines.with_writer(|| stderr::Stderr)
    });
    let level = match verbose {
        0 => Level::WARN,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    // Only our own events are known to leave passwords out.
    let ours = Targets::new().with_target("fencepost", level);
    tracing_subscriber::registry().with(outage::Listener).with(lines).with(ours).init();
}
