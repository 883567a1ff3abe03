//! The behaviour suite: every case, on every store that this build has a feature for.
//!
//! A test is named `DEPLOYMENT::MODULE::CASE`. Those that need a server are ignored unless
//! `--include-ignored` is given, as `scripts/test` does. `FENCEPOST_TEST_STORE=postgres` keeps to
//! one store's deployments, and `FENCEPOST_LOG=debug` shows the library's log.

mod batches;
mod cancellation;
mod closing;
mod detaching;
mod exclusion;
mod faces;
mod harness;
mod input;
mod leases;
mod links;
mod model;
mod names;
mod once;
mod operating;
mod options;
mod outages;
mod permits;
mod processes;
mod production;
mod sharing;
mod threads;

use std::process::ExitCode;

fn main() -> ExitCode {
    if let Ok(url) = std::env::var(processes::CHILD_URL) {
        return processes::child(&url);
    }
    // The slow ones come first, so that the others fill the time.
    let cases = [
        leases::cases(),
        links::cases(),
        production::cases(),
        detaching::cases(),
        once::cases(),
        threads::cases(),
        faces::cases(),
        processes::cases(),
        model::cases(),
        cancellation::cases(),
        exclusion::cases(),
        sharing::cases(),
        permits::cases(),
        batches::cases(),
        options::cases(),
        closing::cases(),
        operating::cases(),
        names::cases(),
        input::cases(),
        outages::cases(),
    ];
    harness::run(&cases.concat())
}
