//! A process that takes locks as fast as it can. `interop/peers` is its twin for Java.
//!
//! It connects and says `ready`. For each line with a number of milliseconds, it then works for
//! that long, and answers with the grants within that time, all grants, and the longest wait in
//! microseconds.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use testkit::process::{Talker, program};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};
use tokio::time::Instant;

use crate::subject::{Locker, Subject};

/// The work of one process.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Load {
    pub clients: u32,
    /// Spread over the clients and the names.
    pub tasks: u32,
    pub names: u32,
    pub work_ms: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub in_window: u64,
    pub all: u64,
    pub longest_wait: Duration,
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        Self {
            in_window: self.in_window + other.in_window,
            all: self.all + other.all,
            longest_wait: self.longest_wait.max(other.longest_wait),
        }
    }

    fn parse(line: &str) -> Result<Self> {
        let numbers = line.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let [in_window, all, micros] = numbers[..] else { bail!("a worker answered {line:?}") };
        Ok(Self { in_window, all, longest_wait: Duration::from_micros(micros) })
    }
}

/// The worker processes of one subject.
pub(crate) struct Crew(Vec<Talker>);

impl Crew {
    pub(crate) async fn start(
        subject: Subject,
        url: &str,
        processes: u32,
        load: Load,
    ) -> Result<Self> {
        let numbers = [load.clients.into(), load.tasks.into(), load.names.into(), load.work_ms];
        let command = || {
            let (mut command, subject) = match subject {
                Subject::Released => (released()?, Subject::Fencepost),
                _ if subject.is_java() => (java("Worker"), subject),
                _ => (ourselves("worker")?, subject),
            };
            command.args([&subject.word(), url]).args(numbers.map(|number| number.to_string()));
            Ok(command)
        };
        Self::of(processes, command).await
    }

    pub(crate) async fn of(processes: u32, command: impl Fn() -> Result<Command>) -> Result<Self> {
        let workers = (0..processes).map(|_| command().map(Talker::spawn));
        let workers = workers.collect::<Result<Vec<_>>>()?;
        join_all(workers.iter().map(|worker| worker.expect("ready"))).await;
        Ok(Self(workers))
    }

    pub(crate) async fn work(&self, window: Duration) -> Result<Tally> {
        let lines = self.answers(window).await;
        lines.iter().try_fold(Tally::default(), |sum, line| Ok(sum.plus(Tally::parse(line)?)))
    }

    /// Each process's line, after it has worked for this long.
    pub(crate) async fn answers(&self, window: Duration) -> Vec<String> {
        let millis = window.as_millis().to_string();
        join_all(self.0.iter().map(|worker| worker.ask(&millis))).await
    }
}

/// With the JVM's own defaults, as a service would run it.
pub(crate) fn java(class: &str) -> Command {
    let mut java = Command::new(program("java", "default-jdk-headless"));
    java.args(["-cp", &testkit::java::classpath("peers", "default"), &format!("peers.{class}")]);
    java
}

pub(crate) fn ourselves(part: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(part);
    Ok(command)
}

/// The last release's own worker, built as this one was.
fn released() -> Result<Command> {
    let folder = if cfg!(debug_assertions) { "../released" } else { "../released/optimized" };
    let program = std::env::current_exe()?.with_file_name(folder).join("bench");
    ensure!(program.exists(), "{} is missing: run scripts/bench", program.display());
    let mut command = Command::new(program);
    command.arg("worker");
    Ok(command)
}

pub(crate) async fn serve(subject: Subject, url: &str, load: Load) -> Result<()> {
    let connect = |_| Locker::connect(subject, url, load.tasks / load.clients);
    let lockers = try_join_all((0..load.clients).map(connect)).await?;
    println!("ready");
    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let end = Instant::now() + Duration::from_millis(line.parse()?);
        let tasks = (0..load.tasks).zip(lockers.iter().cycle()).map(|(task, locker)| {
            let name = format!("{}-{}", subject.word(), task % load.names);
            tokio::spawn(repeat(locker.clone(), name, Duration::from_millis(load.work_ms), end))
        });
        let mut sum = Tally::default();
        for tally in try_join_all(tasks).await? {
            sum = sum.plus(tally?);
        }
        println!("{} {} {}", sum.in_window, sum.all, sum.longest_wait.as_micros());
    }
    Ok(())
}

async fn repeat(mut locker: Locker, name: String, work: Duration, end: Instant) -> Result<Tally> {
    let mut tally = Tally::default();
    loop {
        let asked = Instant::now();
        if asked >= end {
            return Ok(tally);
        }
        let granted = locker.turn(&name, work).await?;
        let in_window = u64::from(granted < end);
        tally = tally.plus(Tally { in_window, all: 1, longest_wait: granted - asked });
    }
}
