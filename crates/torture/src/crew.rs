//! The conductor's side of a worker process, and the faults that hit one worker.

use std::cell::{Cell, RefCell};
use std::process::Command;
use std::time::Duration;

use fastrand::Rng;
use testkit::network::{Host, Network};
use testkit::process::{Talker, skew_clock};
use tokio::time::sleep;

use crate::THIS_PROGRAM;
use crate::history::{Event, LEASE, WorkerId, now};
use crate::link::{Link, LinkFault};
use crate::worker::{self, Brief, Load};
use testkit::stores::Target;

/// A fault waits for so many probes of run-once, by when the next ones are at every step.
const PROBES_FIRST: usize = 18;

#[derive(Clone, Copy, Debug)]
pub(crate) enum WorkerFault {
    Pause,
    Kill,
    /// It is killed, and its successor's wall clock is wrong by up to a day.
    WrongClock,
    Link(LinkFault),
}

impl WorkerFault {
    /// Those that can be done to a client of `target`.
    pub(crate) fn all(target: &dyn Target) -> Vec<Self> {
        let mut faults = vec![Self::Pause, Self::Pause, Self::Kill];
        if !target.addresses().is_empty() {
            faults.push(Self::WrongClock);
            faults.extend(LinkFault::ALL.map(Self::Link));
        }
        faults
    }
}

/// What the workers of one round share.
pub(crate) struct Crew<'a> {
    pub target: &'a dyn Target,
    pub network: &'static Network,
    pub load: Load,
    pub ledger_host: Option<Host>,
    pub history: RefCell<Vec<Event>>,
    pub hired: Cell<WorkerId>,
}

/// A place for one worker at a time, on a host of its own.
pub(crate) struct Seat<'a> {
    crew: &'a Crew<'a>,
    link: Link,
    worker: RefCell<(WorkerId, Talker)>,
}

impl Crew<'_> {
    pub(crate) fn record(&self, event: Event) {
        self.history.borrow_mut().push(event);
    }

    pub(crate) fn next_id(&self) -> WorkerId {
        self.hired.replace(self.hired.get() + 1)
    }

    pub(crate) fn seat(&self, rng: &mut Rng) -> Seat<'_> {
        let link = Link::new(self.network);
        let worker = self.hire(link.host, rng, None).into();
        Seat { crew: self, link, worker }
    }

    fn hire(&self, host: Host, rng: &mut Rng, skew: Option<i64>) -> (WorkerId, Talker) {
        let (id, store) = (self.next_id(), self.target.url());
        let brief = Brief { id, seed: rng.u64(..), store, load: self.load.clone() };
        let mut command = Command::new(&*THIS_PROGRAM);
        command.arg("--worker").arg(serde_json::to_string(&brief).unwrap());
        host.place(&mut command);
        if let Some(seconds) = skew {
            skew_clock(&mut command, seconds);
        }
        self.record(Event::Started { worker: id, tasks: self.load.tasks() });
        (id, Talker::spawn(command))
    }
}

impl Seat<'_> {
    pub(crate) fn worker_id(&self) -> WorkerId {
        self.worker.borrow().0
    }

    pub(crate) fn host(&self) -> Host {
        self.link.host
    }

    /// Adds to the history what the worker has reported so far.
    pub(crate) fn collect(&self) {
        let talker = &self.worker.borrow().1;
        assert!(talker.is_running(), "a worker has died:\n{}", talker.log());
        self.record_all(talker.lines_so_far());
    }

    pub(crate) fn stop_working(&self) {
        self.worker.borrow().1.send(worker::STOP);
    }

    /// Does `fault` to the worker, and undoes it after `duration`.
    pub(crate) async fn suffer(&self, fault: WorkerFault, duration: Duration, rng: Rng) {
        let order = |line| self.worker.borrow().1.send(line);
        order(worker::PROBE);
        self.wait_for_probes().await;
        // A fault is in place by the time that it first waits.
        tokio::join!(biased; self.undergo(fault, duration, rng), async { order(worker::END_PROBE) });
    }

    /// Another fault may be keeping them from ending, so it waits for half a lease at most.
    async fn wait_for_probes(&self) {
        self.collect();
        let (worker, known) = (self.worker_id(), self.crew.history.borrow().len());
        let is_probe =
            |event: &&Event| matches!(event, Event::Withdrawn { id, .. } if id.0 == worker);
        let ended = || self.crew.history.borrow()[known..].iter().filter(is_probe).count();
        let deadline = now() + LEASE / 2;
        while ended() < PROBES_FIRST && now() < deadline {
            sleep(Duration::from_millis(20)).await;
            self.collect();
        }
    }

    async fn undergo(&self, fault: WorkerFault, duration: Duration, mut rng: Rng) {
        match fault {
            WorkerFault::Pause => {
                self.worker.borrow().1.pause();
                sleep(duration).await;
                self.worker.borrow().1.resume();
            }
            WorkerFault::Kill => self.replace(&mut rng, None).await,
            WorkerFault::WrongClock => {
                let skew = rng.choice([-86_400, -30, 30, 86_400]);
                self.replace(&mut rng, skew).await;
            }
            WorkerFault::Link(fault) => {
                let Crew { network, target, ledger_host, .. } = self.crew;
                let mut servers = network.servers();
                servers.retain(|host| Some(*host) != *ledger_host);
                self.link.suffer(fault, (&servers, &target.addresses()), duration, rng).await;
            }
        }
    }

    async fn replace(&self, rng: &mut Rng, skew: Option<i64>) {
        let (worker, old) = self.worker.replace(self.crew.hire(self.link.host, rng, skew));
        self.crew.record(Event::Killed { worker, at: now() });
        self.record_all(old.kill_and_read().await);
    }

    fn record_all(&self, lines: Vec<String>) {
        let events = lines.iter().map(|line| serde_json::from_str(line).expect(line));
        self.crew.history.borrow_mut().extend(events.collect::<Vec<Event>>());
    }
}
