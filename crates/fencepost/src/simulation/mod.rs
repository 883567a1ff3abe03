//! The real driver on `memory:` under paused time, behind a network that delays, loses and
//! repeats. A seed fixes the whole schedule: `FENCEPOST_SEED=N cargo test simulation` replays one.

mod arrivals;
mod network;
mod oracle;
mod referee;
mod work;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use self::network::{Network, Weather};
use self::referee::Referee;
use crate::base::sync::lock;
use crate::driver::PATIENCE;
use crate::{Client, MemoryStore};

const SCHEDULES: u64 = 2000;
const THREADS: usize = 2;
const LEASE: Duration = Duration::from_secs(2);
const CLIENTS: usize = 3;
const TASKS_PER_CLIENT: usize = 2;
/// How long the faults go on.
const STORM: Duration = Duration::from_secs(4);

/// What happened over all schedules, to show that they reach the cases that they are for.
#[derive(Debug, Default)]
struct Tally {
    grants: u64,
    losses: u64,
    timeouts: u64,
    cancellations: u64,
    runs: u64,
    replays: u64,
    refusals: u64,
    breaks: u64,
    /// Grants that were checked against a waiter that was known to be ahead.
    grants_behind_others: u64,
}

#[test]
fn every_schedule_keeps_the_promises() {
    let tally = Arc::default();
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
    let Tally { grants, losses, timeouts, cancellations, runs, replays, refusals, breaks, .. } =
        *tally;
    let counts = [grants, losses, timeouts, cancellations, runs, replays, refusals, breaks];
    let rarest = counts.into_iter().chain([tally.grants_behind_others]).min();
    assert!(rarest > Some(SCHEDULES / 10), "the schedules are too tame: {tally:?}");
}

fn play(seed: u64, tally: &Arc<Mutex<Tally>>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let mut rng = Rng::with_seed(seed);
        let store = MemoryStore::new();
        let referee = Referee::new(seed, Client::connect(store.url()).await.unwrap(), tally);
        let weather = Weather::draw(&mut rng);
        let mut clients = Vec::new();
        for _ in 0..CLIENTS {
            clients
                .push(Network::connect(store.url(), weather, &referee.arrivals, rng.fork()).await);
        }

        let tasks = clients.iter().cycle().take(CLIENTS * TASKS_PER_CLIENT);
        let tasks = join_all(tasks.map(|client| work::task(client, &referee, rng.fork())));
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
        sleep(network::LONGEST_DELAY + LEASE + PATIENCE).await;
        referee.require_nothing_left().await;
        referee.require_no_false_interruption().await;
        for client in clients {
            referee.require(client.close().await.is_ok(), "a client did not close cleanly");
        }
    });
}
