//! Very many names that are each used once must leave the client and the store as they were.

use std::fs;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;

use fencepost::{Acquire, Client, ErrorKind};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use testkit::process::Talker;
use testkit::wait::PATIENCE;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{Instant, sleep, timeout};

use crate::THIS_PROGRAM;
use testkit::stores::Target;

const STAGES: u64 = 10;
/// Names are a mutex, a write lock and a semaphore in turn.
const KINDS: u64 = 3;
/// By the end of this stage, pools and buffers have reached their size.
const WARM: usize = 2;
const NAMES_AT_ONCE: usize = 256;
const LONGEST_STAGE: Duration = Duration::from_secs(900);

/// Room for the allocator's noise, and for a pool that opens another connection late.
const SLACK: Sample = Sample { memory_kib: 4096, tasks: 4, files: 4, stored: 0 };

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub memory_kib: usize,
    pub tasks: usize,
    /// Open files, connections among them.
    pub files: usize,
    /// Keys, nodes, rows, watches and subscriptions that belong to a name.
    pub stored: usize,
}

/// The client's and the store's size once warm, and their greatest afterwards.
pub(crate) struct Growth {
    pub warm: Sample,
    pub peak: Sample,
    /// Keys that the store is documented to keep for good, one for each mutex name.
    pub counters: usize,
}

impl Growth {
    pub(crate) fn is_within_limits(&self, names: u64) -> bool {
        let Self { warm, peak, counters } = self;
        *counters as u64 <= names.div_ceil(KINDS)
            && peak.memory_kib <= warm.memory_kib + SLACK.memory_kib
            && peak.tasks <= warm.tasks + SLACK.tasks
            && peak.files <= warm.files + SLACK.files
            && peak.stored.max(warm.stored) == SLACK.stored
    }
}

pub(crate) async fn measure(target: &dyn Target, names: u64) -> Growth {
    let mut command = Command::new(&*THIS_PROGRAM);
    command.arg("--soaker").arg(target.url());
    let soaker = Talker::spawn(command);
    let (mut samples, mut counters) = (Vec::new(), 0);
    for stage in 0..STAGES {
        let range = stage * names / STAGES..(stage + 1) * names / STAGES;
        soaker.send(&serde_json::to_string(&range).unwrap());
        let line = soaker.line_within(LONGEST_STAGE).await.expect("the soak has stalled");
        let sample = serde_json::from_str(&line).unwrap();
        let stored;
        (stored, counters) = leftovers(target).await;
        samples.push(Sample { stored, ..sample });
    }
    let greatest = |samples: &[Sample]| {
        let most = |field: fn(&Sample) -> usize| samples.iter().map(field).max().unwrap();
        Sample {
            memory_kib: most(|it| it.memory_kib),
            tasks: most(|it| it.tasks),
            files: most(|it| it.files),
            stored: most(|it| it.stored),
        }
    };
    Growth { warm: greatest(&samples[..=WARM]), peak: greatest(&samples[WARM + 1..]), counters }
}

/// What the store still has of the names, after it has been given time to tidy up: what should
/// have gone, and the token counters.
async fn leftovers(target: &dyn Target) -> (usize, usize) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let contents = target.contents().await;
        let ours = contents.iter().filter(|line| line.contains("soak"));
        let (counters, left): (Vec<_>, Vec<_>) = ours.partition(|it| target.is_token_counter(it));
        if left.is_empty() || Instant::now() > deadline {
            return (left.len(), counters.len());
        }
        sleep(Duration::from_millis(200)).await;
    }
}

/// The client's process: it reads a range of names from each line, and answers with its size.
pub(crate) async fn serve(url: &str) {
    // On this runtime, so that its tasks can be counted.
    let client = Client::builder(url).without_renewal_thread().connect().await.unwrap();
    // A Redis that has just started may grant nothing for a lease.
    client.mutex("ready").lock().await.unwrap().release().await.unwrap();
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = orders.next_line().await.unwrap() {
        let range: Range<u64> = serde_json::from_str(&line).unwrap();
        stream::iter(range).for_each_concurrent(NAMES_AT_ONCE, |n| use_name(&client, n)).await;
        while !client.list("soak").await.is_ok_and(|in_use| in_use.is_empty()) {
            sleep(Duration::from_millis(50)).await;
        }
        println!("{}", serde_json::to_string(&own_size()).unwrap());
    }
}

async fn use_name(client: &Client, number: u64) {
    let name = format!("soak/{number}");
    let acquire = || -> Acquire {
        match number % KINDS {
            0 => client.mutex(&name).lock(),
            1 => client.rwlock(&name).write(),
            _ => client.semaphore(&name, 1).acquire(),
        }
    };
    let moment = Duration::from_millis(1);
    if number.is_multiple_of(10) {
        return drop(timeout(moment, acquire()).await);
    }
    let guard = acquire().await.unwrap();
    match number % 10 {
        1 => assert!(timeout(moment, acquire()).await.is_err()),
        2 => {
            let kind = acquire().timeout(moment).await.unwrap_err().kind();
            assert!(matches!(kind, ErrorKind::Busy | ErrorKind::Unreachable), "{kind:?}");
        }
        3..6 => drop(guard.release().await),
        _ => {}
    }
}

fn own_size() -> Sample {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    Sample {
        memory_kib: memory.trim_end_matches("kB").trim().parse().unwrap(),
        tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
        files: fs::read_dir("/proc/self/fd").unwrap().count(),
        stored: 0,
    }
}
