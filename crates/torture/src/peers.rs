//! Other kinds of client on the workers' names: the released command, and Java and Python.
//!
//! A library runs in a program of `interop/peers`, whose arguments are the library, the servers,
//! the lease and the longest wait, both in milliseconds. It prints `ready`, and then reads a name
//! from each line. If it gets that lock it prints `held`, and releases it at the next line. It
//! ends the turn with `released` if the lock was still its own by then, and else with `failed`.
//!
//! All times are read here, on the side that makes the recorded span part of the true one.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use testkit::process::{Talker, program};
use testkit::{java, released};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::sleep;

use crate::crew::Crew;
use crate::history::{
    Event, Grant, Id, LEASE, MUTEXES, Mode, PERMITS, Peer, RWLOCK, SEMAPHORE, Time, Work, now,
};

const WAIT: Duration = LEASE.saturating_mul(2);
/// A JVM is slow to start on busy cores, and Curator answers nothing while its servers are down.
const LONGEST_SILENCE: Duration = Duration::from_secs(180);

/// A time for which a peer held a lock.
struct Hold {
    name: &'static str,
    mode: Mode,
    token: Option<u64>,
    at: Time,
    until: Time,
}

/// Takes locks until it is dropped, which kills the peer.
pub(crate) async fn contend(peer: Peer, crew: &Crew<'_>, mut rng: Rng) {
    let (worker, work) = (crew.next_id(), Work::Peer(peer));
    let library = Library::start(peer, crew).await;
    for serial in 0.. {
        sleep(Duration::from_millis(rng.u64(..200))).await;
        let (asked, linger) = (now(), Duration::from_millis(rng.u64(..30)));
        let hold = match &library {
            Some(library) => library.take_turn(linger).await,
            None => run_released(&crew.target.url(), linger, &mut rng).await,
        };
        if let Some(Hold { name, mode, token, at, until }) = hold {
            let (id, name) = (Id(worker, serial), name.to_owned());
            let grant = Grant { id, task: 0, work, name, mode, token, asked, at, until };
            crew.record(Event::Granted(grant));
        }
    }
}

struct Library {
    process: Talker,
    name: &'static str,
}

impl Library {
    /// Java and Python get a name each, since they do not exclude each other.
    async fn start(peer: Peer, crew: &Crew<'_>) -> Option<Self> {
        let java = || java::command("peers", "default", "peers.Contender");
        let (mut command, library, name) = match peer {
            Peer::Released => return None,
            Peer::Redisson => (java(), "redisson", MUTEXES[0]),
            Peer::Curator => (java(), "curator", MUTEXES[0]),
            Peer::RedisPy => (python(), "redis-py", MUTEXES[1]),
            Peer::Kazoo => (python(), "kazoo", MUTEXES[1]),
        };
        let servers: Vec<_> = crew.target.addresses().iter().map(ToString::to_string).collect();
        command.args([library, &servers.join(",")]);
        command.args([LEASE, WAIT].map(|time| time.as_millis().to_string()));
        let library = Self { process: Talker::spawn(command), name };
        assert!(library.says("ready").await);
        Some(library)
    }

    async fn says(&self, word: &str) -> bool {
        let line = self.process.line_within(LONGEST_SILENCE).await;
        line.unwrap_or_else(|| panic!("a peer hangs:\n{}", self.process.log())) == word
    }

    async fn take_turn(&self, linger: Duration) -> Option<Hold> {
        let Self { process, name } = self;
        process.send(name);
        if !self.says("held").await {
            return None;
        }
        let at = now();
        sleep(linger).await;
        let hold = Hold { name, mode: Mode::Exclusive, token: None, at, until: now() };
        process.send("release");
        self.says("released").await.then_some(hold)
    }
}

/// Debian's, which has Debian's packages.
fn python() -> Command {
    let mut python = Command::new(program("/usr/bin/python3", "python3-redis and python3-kazoo"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../interop/peers/contender.py"));
    python
}

/// The command promises that its child runs only while the lock is held, so the child's echo
/// proves that it still was.
async fn run_released(url: &str, linger: Duration, rng: &mut Rng) -> Option<Hold> {
    let (name, mode) = rng.choice([
        (MUTEXES[2], Mode::Exclusive),
        (MUTEXES[3], Mode::Exclusive),
        (RWLOCK, Mode::Exclusive),
        (RWLOCK, Mode::Shared),
        (SEMAPHORE, Mode::Permit(PERMITS)),
    ])?;
    let mode_flag = match mode {
        Mode::Exclusive => "--exclusive".to_owned(),
        Mode::Shared => "--shared".to_owned(),
        Mode::Permit(limit) => format!("--limit={limit}"),
    };
    let mut command = tokio::process::Command::from(released::command());
    command.args(["run", name, &mode_flag, "--store", url]);
    command.args([format!("--lease={LEASE:?}"), format!("--wait={WAIT:?}")]);
    command.args(["--", "sh", "-c", "echo $FENCEPOST_TOKEN; exec cat"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take()?, BufReader::new(child.stdout.take()?).lines());

    let token = output.next_line().await.ok()??.parse().ok();
    let at = now();
    sleep(linger).await;
    let until = now();
    input.write_all(b"still there?\n").await.ok()?;
    output.next_line().await.ok()??;
    drop(input);
    child.wait().await.unwrap();
    Some(Hold { name, mode, token, at, until })
}
