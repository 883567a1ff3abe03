//! A worker process: one client that does every kind of work at once, and reports on stdout.
//!
//! It takes an order from each line of stdin, and the end of stdin ends it.

mod batch;
mod breaking;
mod mild;
mod once;
mod turns;
mod witness;
mod work;

use std::time::Duration;

use fastrand::Rng;
use fencepost::{Client, ErrorKind};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{Instant, sleep};

use self::batch::Credits;
use self::once::Probes;
use self::witness::{Witness, report};
use self::work::Hand;
use crate::history::{Event, LEASE, Work, WorkerId, now};
use crate::ledger::Ledger;

/// The orders to call run-once on many keys of its own, since a fault is coming, and to leave off.
pub(crate) const PROBE: &str = "probe";
pub(crate) const END_PROBE: &str = "end probe";
/// The order to stop working, and the second time to say which tickets are left.
pub(crate) const STOP: &str = "stop";

const TASKS: [Work; 17] = [
    Work::Mutex,
    Work::Mutex,
    Work::QuietMutex,
    Work::QuietMutex,
    Work::QuietMutex,
    Work::LongHold,
    Work::Attempt,
    Work::ReadWrite,
    Work::ReadWrite,
    Work::Semaphore,
    Work::Semaphore,
    Work::LockAll,
    Work::Election,
    Work::FencedWrite,
    Work::RunOnce,
    Work::Broken,
    Work::Batch,
];
const PROBES_AT_ONCE: usize = 12;

/// How long tickets may take to go once nobody wants them: a dead client's lease, and to spare.
const TIDY_BOUND: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Brief {
    pub id: WorkerId,
    pub seed: u64,
    pub store: String,
    pub load: Load,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Load {
    /// Every kind of work, on a short lease. A task rests for up to `rest` between turns.
    Full { ledger: String, fence: bool, rest: Duration },
    /// Two mutexes, with default settings.
    Mild,
}

impl Load {
    pub(crate) fn tasks(&self) -> Vec<Work> {
        match self {
            Self::Full { .. } => TASKS.into(),
            Self::Mild => mild::TASKS.into(),
        }
    }
}

pub(crate) async fn run(brief: Brief) {
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let (witness, probes) = (Witness::new(brief.id), Probes::default());
    let mut until_stopped = async || {
        while let Some(order) = orders.next_line().await.unwrap().filter(|order| order != STOP) {
            probes.switch(order == PROBE);
        }
    };
    let client = tokio::select! {
        client = connect(&brief) => client,
        () = until_stopped() => return,
    };
    if let Load::Full { ref ledger, fence, rest } = brief.load {
        let ledger = Ledger::at(ledger);
        let batching = TASKS.iter().position(|work| *work == Work::Batch).unwrap();
        let credits = Credits::open(&client, (ledger.clone(), fence), (witness.clone(), batching));
        let mut rng = Rng::with_seed(brief.seed);
        let mut hand = |task| Hand {
            client: &client,
            ledger: &ledger,
            credits: &credits,
            witness: &witness,
            fence,
            rest,
            task,
            rng: rng.fork(),
        };
        // The others take no locks that are watched.
        let other = TASKS.len();
        tokio::select! {
            _ = join_all(TASKS.iter().enumerate().map(|(task, work)| hand(task).keep_doing(*work))) => {}
            _ = join_all((0..PROBES_AT_ONCE).map(|_| hand(other).keep_probing(&probes))) => {}
            () = hand(other).keep_affecting_once() => {}
            () = hand(other).keep_breaking() => {}
            () = until_stopped() => {}
        }
        hand(other).revisit(&probes).await;
    } else {
        tokio::select! {
            () = mild::keep_working(&client, &witness) => {}
            () = until_stopped() => {}
        }
    }
    report(&Event::Idle);
    until_stopped().await;
    // The client lives on, so that a ticket which it has forgotten to give up is still renewed.
    report(&Event::Left { worker: brief.id, names: names_left(&client).await });
    until_stopped().await;
}

async fn connect(brief: &Brief) -> Client {
    loop {
        let builder = Client::builder(&brief.store);
        let builder = if let Load::Mild = brief.load { builder } else { builder.lease(LEASE) };
        match builder.connect().await {
            Ok(client) => return client,
            Err(error) if error.kind() == ErrorKind::Unreachable => {}
            Err(error) => {
                report(&Event::Failed { worker: brief.id, at: now(), error: format!("{error:?}") });
            }
        }
        sleep(LEASE / 10).await;
    }
}

async fn names_left(client: &Client) -> Vec<String> {
    let deadline = Instant::now() + TIDY_BOUND;
    loop {
        let left = match client.list("").await {
            Ok(statuses) => statuses
                .iter()
                .map(|status| format!("{status:?}").chars().take(500).collect())
                .take(5)
                .collect(),
            Err(error) => vec![format!("the store cannot be listed: {error}")],
        };
        if left.is_empty() || Instant::now() > deadline {
            return left;
        }
        sleep(LEASE / 10).await;
    }
}
