//! Crosses the cases with the deployments, so that no store can skip one.

mod case;
mod env;
mod host;
mod memory;
mod patience;
mod primitive;
mod site;
mod slots;
mod trial;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use libtest_mimic::{Arguments, Trial};

use self::case::Case;
use self::site::Site;

/// What a file of cases imports.
pub(crate) mod prelude {
    pub(crate) use std::time::Duration;

    pub(crate) use fencepost::{Client, ErrorKind, Guard};
    pub(crate) use testkit::proxy::Direction;
    pub(crate) use testkit::wait;

    pub(crate) use super::case::{Case, Need, case};
    pub(crate) use super::env::{Env, LONG, NAME, SHORT, Waiter, kind_of, ms, promptly, secs};
    pub(crate) use super::patience::patiently;
    pub(crate) use super::primitive::Primitive;
    pub(crate) use super::slots::{mostly_waits, sleep};
}

/// Cases mostly wait, so many more run at once than there are cores, as far as [`slots`] allows.
const TRIALS_AT_ONCE: usize = 48;
/// But fewer on one deployment, whose server gets no more of a core than any one client does.
const TRIALS_ON_EACH: usize = 20;

pub(crate) fn run(cases: &[Case]) -> ExitCode {
    if let Ok(level) = std::env::var("FENCEPOST_LOG") {
        let level: tracing::Level = level.parse().expect("FENCEPOST_LOG is a level, such as debug");
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    trial::remember_panics();
    let mut arguments = Arguments::from_args();
    // From both ends of the list, so that the quick ones fill the time in which the slow ones wait.
    let from_both_ends = cases.iter().zip(cases.iter().rev()).flat_map(|(a, b)| [*a, *b]);
    let mut cases: Vec<_> = from_both_ends.take(cases.len()).collect();
    cases.sort_by_key(|case| case.need.turn());
    let sites: Vec<_> = Site::all().map(Arc::new).collect();

    // Each case on every deployment before the next, so that the load is spread over the servers.
    let (mut trials, mut left_out) = (Vec::new(), BTreeMap::<_, usize>::new());
    for (case, site) in cases.iter().flat_map(|&case| sites.iter().map(move |site| (case, site))) {
        let runner = site.clone();
        let trial = Trial::test(site.name_of(case), move || Ok(runner.run(case)?));
        let trial = trial.with_ignored_flag(site.is_server());
        let chosen = !arguments.is_filtered_out(&trial) && !arguments.is_ignored(&trial);
        match site.cannot_meet(case) {
            Some(reason) if chosen => *left_out.entry((site.name(), reason)).or_default() += 1,
            Some(_) => {}
            None => {
                if chosen {
                    site.expect(case.need);
                }
                trials.push(trial);
            }
        }
    }
    for ((site, reason), count) in left_out {
        eprintln!("{site}: {count} left out, since {reason}");
    }
    let in_use: Vec<_> = sites.iter().filter(|site| site.is_expecting()).collect();
    if !arguments.list {
        // A server computes hard as it starts, which must not cost an early case its lease.
        thread::scope(|scope| {
            for site in in_use.iter().filter(|site| site.is_server()) {
                scope.spawn(|| site.shared().is_ok());
            }
        });
    }
    arguments.test_threads.get_or_insert(TRIALS_AT_ONCE.min(in_use.len().max(1) * TRIALS_ON_EACH));
    libtest_mimic::run(&arguments, trials).exit_code()
}
