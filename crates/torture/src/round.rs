//! One round on one store: work and faults, then calm, then the history.

use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::join_all;
use testkit::network::Network;
use testkit::sql::{Postgres, Server, Settings};
use testkit::wait;
use tokio::time::{Instant, sleep};

use crate::check::{RECOVERY, RESUME_BOUND, has_input, has_lost_update, resumed_after};
use crate::crew::{Crew, Seat};
use crate::history::{Event, Fault, LEASE, LONG_HELD, Work, now};
use crate::ledger::Ledger;
use crate::peers;
use crate::schedule::{Aim, Blow, Schedule};
use crate::worker::Load;
use testkit::stores::{Scene, Target};

const WORKERS: usize = 4;

/// A round goes on until it has had each kind of fault, has reached both numbers, and has given
/// each check something to work on. So a slow machine takes longer, and proves as much.
#[derive(Clone, Copy)]
pub(crate) struct Goal {
    pub grants: usize,
    pub faults: usize,
    /// The longest that a task rests between two turns.
    pub rest: Duration,
    /// The longest that the next faults wait for the grants to keep up.
    pub catching_up: Duration,
    /// It ends after this long regardless.
    pub limit: Duration,
}

pub(crate) async fn play(
    target: &dyn Target,
    network: &'static Network,
    fence: bool,
    goal: Goal,
    seed: u64,
) -> Vec<Event> {
    target.prepare_for_faults();
    let server = Postgres::launch(Settings::quick()).await;
    let database = server.database();
    let (ledger, ledger_host) = (Ledger::at(&database.url()), network.host_at(database.address()));
    ledger.create().await.unwrap();
    let (history, hired) = Default::default();
    let load = Load::Full { ledger: database.url(), fence, rest: goal.rest };
    let crew = Crew { target, network, load, ledger_host: Some(ledger_host), history, hired };
    let mut rng = Rng::with_seed(seed);
    let round = Round { seats: (0..WORKERS).map(|_| crew.seat(&mut rng)).collect(), crew: &crew };

    let peers = target.peers().into_iter().map(|peer| peers::contend(peer, &crew, rng.fork()));
    let peers = join_all(peers).then(|_| std::future::pending());
    tokio::select! {
        () = peers => {}
        () = round.inflict(Schedule::new(target, WORKERS, rng), goal, (!fence).then_some(&ledger)) => {}
    }
    round.settle().await;
    drop(round);
    let mut history = crew.history.into_inner();
    history.extend(ledger.rows().await.unwrap());
    history
}

/// Each fault of a mild set-up in turn, for longer than a guard lasts without a renewal.
pub(crate) async fn play_mild(target: &dyn Target, network: &'static Network) -> Vec<Event> {
    let (history, hired) = Default::default();
    let crew = Crew { target, network, load: Load::Mild, ledger_host: None, history, hired };
    let mut rng = Rng::with_seed(0);
    let round = Round { seats: (0..WORKERS).map(|_| crew.seat(&mut rng)).collect(), crew: &crew };
    let is_kept = |event: &Event| matches!(event, Event::Granted(it) if it.work == Work::Keep);
    wait::until("each worker holds its lock", || async { round.count(is_kept) >= WORKERS }).await;

    let validity = |event: &Event| match event {
        Event::Granted(grant) => Some(grant.until - grant.at),
        _ => None,
    };
    let duration = crew.history.borrow().iter().filter_map(validity).max().unwrap() + 2 * LEASE;
    for fault in target.faults() {
        let (aim, delay, rng) = (Aim::Store(fault), LEASE, rng.fork());
        round.strike(Blow { aim, delay, duration, rng }).await;
    }
    round.settle().await;
    drop(round);
    crew.history.into_inner()
}

struct Round<'a> {
    crew: &'a Crew<'a>,
    seats: Vec<Seat<'a>>,
}

impl Round<'_> {
    /// With a ledger that is written without `fence`, it is the first lost update that ends it,
    /// and not the last kind of fault.
    async fn inflict(&self, mut schedule: Schedule, goal: Goal, unfenced: Option<&Ledger>) {
        let deadline = Instant::now() + goal.limit;
        while !self.has_begun() {
            assert!(Instant::now() < deadline, "the workers or a peer never got a lock");
            sleep(LEASE / 8).await;
        }
        let deadline = Instant::now() + goal.limit;
        let (mut faults, wanted) =
            (0, goal.faults.max(if unfenced.is_some() { 1 } else { schedule.kinds() }));
        loop {
            let step = schedule.next_step();
            faults += step.blows.len();
            join_all(step.blows.into_iter().map(|blow| self.strike(blow))).await;
            let mut is_done = faults >= wanted && self.grants() >= goal.grants;
            is_done &= has_input(&self.crew.history.borrow());
            if let Some(ledger) = unfenced {
                is_done &= has_lost_update(&ledger.rows().await.unwrap());
            }
            if is_done || Instant::now() > deadline {
                return;
            }
            sleep(step.quiet).await;
            // Faults stall the queues.
            let latest = Instant::now() + goal.catching_up;
            while self.grants() * wanted < goal.grants * faults.min(wanted)
                && Instant::now() < latest
            {
                sleep(LEASE / 8).await;
            }
        }
    }

    async fn strike(&self, Blow { aim, delay, duration, rng }: Blow) {
        sleep(delay).await;
        let from = now();
        let (what, worker, excuses) = match aim {
            Aim::Worker(seat, fault) => {
                let worker = self.seats[seat].worker_id();
                self.seats[seat].suffer(fault, duration, rng).await;
                (format!("{fault:?} of worker {worker}"), Some(worker), Vec::new())
            }
            Aim::Store(fault) => {
                let Crew { target, network, .. } = *self.crew;
                // It is shown if the store does not recover.
                eprintln!("fault: {fault:?}");
                let clients = self.seats.iter().map(Seat::host).collect();
                target
                    .suffer(
                        fault,
                        Scene {
                            network,
                            clients,
                            duration,
                            lease: LEASE,
                            busy_names: &LONG_HELD,
                            rng,
                        },
                    )
                    .await;
                (format!("{fault:?}"), None, target.excuses(fault))
            }
        };
        self.crew.record(Event::Fault(Fault { what, from, to: now(), worker, excuses }));
    }

    async fn settle(&self) {
        let calm = now();
        self.crew.record(Event::Calm { at: calm });
        let has_resumed = || resumed_after(&self.crew.history.borrow()).is_some();
        while now() < calm + RECOVERY || (now() < calm + RESUME_BOUND && !has_resumed()) {
            sleep(Duration::from_millis(250)).await;
            self.seats.iter().for_each(Seat::collect);
        }
        self.seats.iter().for_each(Seat::stop_working);
        let is_idle = |event: &Event| matches!(event, Event::Idle);
        wait::until("the workers stop", || async { self.count(is_idle) == WORKERS }).await;
        // Only now, or the tickets of a worker that is slow to stop would count as left over.
        self.seats.iter().for_each(Seat::stop_working);
        let has_looked = |event: &Event| matches!(event, Event::Left { .. });
        wait::until("the workers list", || async { self.count(has_looked) == WORKERS }).await;
    }

    fn has_begun(&self) -> bool {
        let has_held = |peer| {
            self.count(|event| matches!(event, Event::Granted(it) if it.work == Work::Peer(peer)))
                > 0
        };
        self.grants() > 100 && self.crew.target.peers().into_iter().all(has_held)
    }

    fn grants(&self) -> usize {
        self.count(|event| matches!(event, Event::Granted(_)))
    }

    fn count(&self, matches: impl Fn(&Event) -> bool) -> usize {
        self.seats.iter().for_each(Seat::collect);
        self.crew.history.borrow().iter().filter(|event| matches(event)).count()
    }
}
