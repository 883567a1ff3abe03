//! Us and our peers on the same work, in alternating rounds.

use std::time::Duration;

use anyhow::Result;

use crate::effort::Effort;
use crate::report::{Comparison, Report, Sample};
use crate::servers::Server;
use crate::subject::Subject::{self, *};
use crate::worker::{Crew, Load};

pub(crate) struct Race {
    /// The store's.
    pub feature: &'static str,
    work: &'static str,
    processes: u32,
    load: Load,
    ours: Subject,
    peers: &'static [Subject],
    /// Whether it is also run with 2 ms more to the server.
    pub also_distant: bool,
    /// Whether the longest wait is compared too.
    compares_waits: bool,
}

pub(crate) fn all() -> Vec<Race> {
    let shape = |work, processes, clients, tasks, names, work_ms| {
        let load = Load { clients, tasks, names, work_ms };
        move |feature, peers| Race {
            feature,
            work,
            processes,
            load,
            ours: Fencepost,
            peers,
            also_distant: true,
            compares_waits: false,
        }
    };
    let nearby = |race| Race { also_distant: false, ..race };
    let free = shape("free lock, 1 task", 1, 1, 1, 1, 0);
    let spread = shape("64 tasks on 64 names", 1, 1, 64, 64, 0);
    let crowd = shape("one name, 64 tasks in 4 processes", 4, 1, 16, 1, 0);
    let busy = shape("one name, 64 tasks in 4 processes, 3 ms of work", 4, 1, 16, 1, 3);
    let clients = shape("16 clients on one name", 1, 16, 16, 1, 0);
    vec![
        free("redis", &[SetNx]),
        nearby(Race { ours: Threadless, ..free("redis", &[SetNx]) }),
        spread("redis", &[Rslock]),
        Race { ours: RedissonLayout, ..spread("redis", &[RLock]) },
        crowd("redis", &[RFairLock, RLock]),
        nearby(crowd("redis", &[Released])),
        Race { compares_waits: true, ..busy("redis", &[Rslock]) },
        free("zookeeper", &[Curator]),
        clients("zookeeper", &[Curator]),
        spread("zookeeper", &[Curator]),
        spread("postgres", &[Advisory]),
        nearby(busy("postgres", &[ForUpdate])),
        nearby(busy("mysql", &[ForUpdate])),
    ]
}

struct Entrant {
    subject: Subject,
    crew: Crew,
    rates: Sample,
    waits_ms: Sample,
    /// What Redis ran for each grant.
    commands: Sample,
}

impl Race {
    /// `title` names the row, and `url` leads to `server`.
    pub(crate) async fn run(
        &self,
        title: &str,
        (server, url): (&Server, &str),
        effort: Effort,
        report: &mut Report,
    ) -> Result<()> {
        let mut entrants = Vec::new();
        for subject in [self.ours].into_iter().chain(self.peers.iter().copied()) {
            subject.prepare(url).await?;
            let crew = Crew::start(subject, url, self.processes, self.load).await?;
            // The JVM needs far longer to reach its pace.
            let is_slow = subject.is_java() || server.store.benchmark.warms_up_slowly;
            crew.work(if is_slow { effort.java_warm_up } else { effort.round / 2 }).await?;
            entrants.push(Entrant {
                subject,
                crew,
                rates: Sample::default(),
                waits_ms: Sample::default(),
                commands: Sample::default(),
            });
        }
        // Long enough for starvation to show.
        let window: Duration = effort.round * if self.compares_waits { 6 } else { 1 };
        for _ in 0..effort.rounds {
            for entrant in &mut entrants {
                let before = self.commands_so_far(server).await?;
                let tally = entrant.crew.work(window).await?;
                let commands = self.commands_so_far(server).await? - before;
                entrant.commands.push(commands as f64 / tally.all as f64);
                entrant.rates.push(tally.in_window as f64 / window.as_secs_f64());
                entrant.waits_ms.push(tally.longest_wait.as_secs_f64() * 1000.0);
            }
        }
        let mut requests = Vec::new();
        for entrant in &entrants {
            requests.push(server.requests_per_grant(entrant.crew.work(effort.round)).await?);
        }

        let ours = &entrants[0];
        for (index, peer) in entrants.iter().enumerate().skip(1) {
            report.comparisons.push(Comparison {
                work: title.to_owned(),
                peer: peer.subject.title(),
                unit: "/s",
                ours: ours.rates.clone(),
                theirs: peer.rates.clone(),
                requests: requests[0].zip(requests[index]),
            });
            report.comparisons.extend(self.compares_waits.then(|| Comparison {
                work: format!("{title}: longest wait"),
                peer: peer.subject.title(),
                unit: " ms",
                ours: ours.waits_ms.clone(),
                theirs: peer.waits_ms.clone(),
                requests: None,
            }));
            report.comparisons.extend((peer.subject == Released).then(|| Comparison {
                work: format!("{title}: the server's commands for each grant"),
                peer: peer.subject.title(),
                unit: "",
                ours: ours.commands.clone(),
                theirs: peer.commands.clone(),
                requests: None,
            }));
        }
        Ok(())
    }

    /// All that Redis has run, inside scripts too, if this race compares that.
    async fn commands_so_far(&self, server: &Server) -> Result<u64> {
        if !self.peers.contains(&Released) {
            return Ok(0);
        }
        let redis = redis::Client::open(&*server.url)?;
        let mut connection = redis.get_multiplexed_async_connection().await?;
        let stats: String =
            redis::cmd("INFO").arg("commandstats").query_async(&mut connection).await?;
        let calls = stats.lines().filter_map(|line| line.split_once(":calls=")?.1.split_once(','));
        calls.map(|(count, _)| Ok(count.parse::<u64>()?)).sum()
    }

    pub(crate) fn work(&self) -> String {
        let layout = match self.ours {
            RedissonLayout => "Redisson's layout, ",
            Threadless => "no renewal thread, ",
            _ => "",
        };
        let released = if self.peers.contains(&Released) { ", since the release" } else { "" };
        format!("{layout}{}{released}", self.work)
    }
}
