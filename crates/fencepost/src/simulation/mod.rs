//! The real driver on `memory:` under paused time, behind a network that delays, loses and
//! repeats. A seed fixes the whole schedule: `FENCEPOST_SEED=N cargo test simulation` replays one.

mod arrivals;
mod batches;
mod link;
mod network;
mod oracle;
mod referee;
mod work;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use self::link::{Conditions, LONGEST_DELAY, Link};
use self::network::Network;
use self::referee::Referee;
use crate::MemoryStore;
use crate::base::sync::lock;
use crate::base::timeout::PATIENCE;

const SCHEDULES: u64 = 2000;
const THREADS: usize = 2;
const LEASE: Duration = Duration::from_secs(2);
const CLIENTS: usize = 3;
const TASKS_PER_CLIENT: usize = 2;
/// How long the faults go on.
const STORM: Duration = Duration::from_secs(4);

/// How often each of the [`CASES`] came up.
type Tally = Arc<Mutex<BTreeMap<&'static str, u64>>>;

/// What the schedules must reach, or they prove nothing about it.
const CASES: [&str; 22] = [
    "grants",
    "grants behind others",
    "grants of several permits",
    "grants with a changing limit",
    "holds on a slow store",
    "losses",
    "breaks",
    "timeouts",
    "cancellations",
    "runs",
    "replays",
    "refusals",
    "detaches",
    "extensions",
    "resumptions",
    "waiters turned away",
    "re-elections",
    "starts with the store down",
    "pings",
    "results of a shared batch",
    "requests left out",
    "requests in doubt",
];

#[test]
fn every_schedule_keeps_the_promises() {
    let tally = Tally::default();
    if let Ok(seed) = std::env::var("FENCEPOST_SEED") {
        return play(seed.trim().parse().expect("FENCEPOST_SEED is a number"), &tally);
    }
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            let (seeds, tally) = ((0..SCHEDULES).skip(first).step_by(THREADS), &tally);
            scope.spawn(move || seeds.for_each(|seed| play(seed, tally)));
        }
    });
    let tally = lock(&tally);
    println!("{SCHEDULES} schedules: {tally:?}");
    let rarest = CASES.iter().map(|case| tally.get(case).copied()).min().flatten();
    assert!(rarest > Some(SCHEDULES / 10), "the schedules are too tame: {tally:?}");
}

fn play(seed: u64, tally: &Tally) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let mut rng = Rng::with_seed(seed);
        let (store, conditions) = (MemoryStore::new(), Conditions::draw(&mut rng));
        if conditions.tokens_at_join {
            store.draw_tokens_at_join();
        }
        let links = [(); CLIENTS].map(|()| Arc::new(Link::new(conditions, rng.fork())));
        let referee = Referee::new(seed, store.clone(), links.clone(), tally).await;
        let clients = links
            .map(|link| Network::open(store.url(), rng.u64(..), link, referee.arrivals.clone()));

        let tasks = (0..CLIENTS).cycle().take(CLIENTS * TASKS_PER_CLIENT);
        let tasks = join_all(tasks.map(|index| work::task(&clients, index, &referee, rng.fork())));
        // Only some schedules have batches, which take long to play.
        let batches =
            seed.is_multiple_of(5).then(|| batches::tasks(&clients, &referee, rng.fork()));
        let tasks = join(tasks, join_all(batches));
        // Every task finishes its last turn, and each of those may wait for all the others.
        let finished = timeout(STORM + work::LONGEST_TURN * 12, async {
            tokio::select! {
                biased;
                _ = tasks => {}
                () = referee.watch() => {}
            }
        });
        referee.require(finished.await.is_ok(), "some task starved after the faults");

        // A join that was still on its way may leave a ticket, for one lease, and a write of a
        // record may have to time out before it is sent again.
        sleep(LONGEST_DELAY + LEASE + PATIENCE).await;
        referee.require_nothing_left().await;
        referee.require_no_false_interruption().await;
        for client in clients {
            referee.require(client.close().await.is_ok(), "a client did not close cleanly");
        }
    });
}
