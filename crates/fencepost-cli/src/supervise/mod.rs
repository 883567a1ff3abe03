//! Runs a command while a lock is held, and makes sure that it runs no longer.

mod deadline;
mod job;
mod leftovers;
mod orphans;
mod process;
mod terminal;
mod tree;
pub(crate) mod watchdog;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use fencepost::{Client, Held};
use rustix::process::{Pid, Signal, WaitStatus};
use tokio::time::sleep;

use self::deadline::{Deadline, Notice, now};
use self::job::Job;
use self::leftovers::{Leftovers, Told, UNKILLABLE};
use self::orphans::Subreaper;
use self::process::Process;
use self::terminal::{Terminal, under_a_shell};
use self::tree::ProcessTree;
use self::watchdog::{KILL_TIMEOUT, POLL_INTERVAL, Report, Watchdog};
use crate::escape::quoted;
use crate::exit::{self, Exit, Failure};
use crate::signals::{self, Signals, Target};
use crate::stderr::say;
use crate::work::Work;
use crate::{nesting, outage, shortage, systemd};

/// Between TERM and KILL when the lock was taken away, so that a rival may be running already.
const GRACE_WHEN_TAKEN: Duration = Duration::from_secs(1);
/// How long after its TERM to us systemd must have sent the watchdog one, if it sends any.
const BROADCAST_TIMEOUT: Duration = Duration::from_millis(250);
/// Bounds on how often the watchdog hears of renewals.
const SHORTEST_TICK: Duration = Duration::from_millis(5);
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// How a command ended that did not have to be stopped for a lost lock.
pub(crate) struct Ended {
    pub exit: Exit,
    /// The signal that killed it, or else the one with which we asked it to end.
    pub cut_short_by: Option<i32>,
}

struct Supervisor<'a> {
    client: &'a Client,
    held: &'a Held,
    name: &'a str,
    work: &'a Work,
    signals: &'a mut Signals,
    job: Job,
    subreaper: Subreaper,
    tree: ProcessTree,
    watchdog: Watchdog,
    notice: Notice,
    /// The one that the watchdog has.
    deadline: Deadline,
    has_fired: bool,
    /// Whether the watchdog has signalled work that was still going on.
    was_stopped: bool,
    /// The last of INT, QUIT and TERM that we got.
    told_to_end: Option<Signal>,
    /// When to pass on a TERM, unless it turns out that every process has got one.
    term_due: Option<Duration>,
    has_everyone_had_term: bool,
    /// Whether work that does not ignore HUP has got one from us. It often means only "reload".
    was_hung_up: bool,
    /// Whether either came when the command itself had already exited.
    was_told_late: bool,
    leftovers: Leftovers,
}

/// Runs the work to its end. After a loss, this returns only once it has been stopped.
///
/// `name` is what the user calls the lock, and `variable` is the command's `FENCEPOST_NAME`.
pub(crate) async fn supervise(
    client: &Client,
    held: &Held,
    name: &str,
    variable: &str,
    work: &Work,
    signals: &mut Signals,
) -> Result<Ended, Failure> {
    let subreaper = Subreaper::new(!work.close);
    let mut command = Command::new(&work.program);
    command.args(&work.arguments).envs([
        ("FENCEPOST_NAME", variable),
        ("FENCEPOST_LOCK", held.fence_name()),
        ("FENCEPOST_ISSUER", held.issuer()),
        ("FENCEPOST_TOKEN", &held.token().to_string()),
        (nesting::VARIABLE, &nesting::with(held.token())),
    ]);
    match held.stamp() {
        Ok(stamp) => command.env("FENCEPOST_STAMP", stamp.as_str()),
        // That of a lock above us would pass for ours.
        Err(_) => command.env_remove("FENCEPOST_STAMP"),
    };
    if !work.close {
        command.env(orphans::MARK, &subreaper.mark);
    }

    signals.catch(&job::RELAYED).map_err(Failure::system("catch signals"))?;
    let watchdog = start_watchdog(client, &subreaper)?;
    let mut notice = Notice::default();
    let deadline = notice.deadline(held);
    let job = match watchdog.channel().and_then(|channel| Job::start(command, channel, deadline)) {
        Ok(job) => job,
        Err(error) => {
            watchdog.stop();
            let overdue = deadline.left().is_zero();
            return Err(if overdue {
                not_renewed(client, name)
            } else {
                cannot_run(&work.program, &error)
            });
        }
    };
    // From here on a task that panics is no reason to kill the command. The deadline decides that.
    drop(std::panic::take_hook());
    tracing::debug!(pid = job.group.as_raw_pid(), token = %held.token(), "started the command");

    let supervisor = Supervisor {
        tree: ProcessTree::of(job.group, subreaper.clone(), watchdog.id()),
        client,
        held,
        name,
        work,
        signals,
        job,
        subreaper,
        watchdog,
        notice,
        deadline,
        has_fired: false,
        was_stopped: false,
        was_hung_up: false,
        was_told_late: false,
        told_to_end: None,
        term_due: None,
        has_everyone_had_term: false,
        leftovers: Leftovers::NoneYet,
    };
    supervisor.run().await
}

/// Whether a person is there to read our progress.
pub(crate) fn shows_progress() -> bool {
    io::IsTerminal::is_terminal(&io::stderr())
        && Terminal::open().is_none_or(|terminal| terminal.is_ours())
}

/// How to end for a signal that came while the command itself was not running.
pub(crate) fn interrupted_by(signal: Signal) -> Exit {
    if signal == Signal::INT && under_a_shell() {
        Exit::Signal(signal, Target::OnlyUs)
    } else {
        Exit::of_signal(signal.as_raw())
    }
}

impl Supervisor<'_> {
    async fn run(mut self) -> Result<Ended, Failure> {
        let outcome = self.watch().await;
        if outcome.is_err() {
            self.stop().await;
        }
        self.watchdog.stop();
        let interrupt = self.job.finish(outcome.is_err());
        let status = outcome?;
        let killer = status.terminating_signal();
        tracing::debug!(status = status.exit_status(), signal = killer, "the command ended");
        let told = self.told_to_end.or(self.was_hung_up.then_some(Signal::HUP));
        let exit = match (interrupt, killer, told) {
            (Some(target), ..) => Exit::Signal(Signal::INT, target),
            (_, Some(signal), _) => Exit::of_signal(signal),
            // The command's own status says nothing of what it left running and we then stopped.
            (.., Some(signal)) if self.was_told_late => interrupted_by(signal),
            _ => Exit::of_status(status.exit_status()),
        };
        Ok(Ended { exit, cut_short_by: killer.or(told.map(Signal::as_raw)) })
    }

    /// Waits until the work has ended, or must be stopped.
    async fn watch(&mut self) -> Result<WaitStatus, Failure> {
        loop {
            let held = self.extend();
            self.settle_term();
            let status =
                if held.is_ok() { self.job.follow(self.deadline) } else { self.job.status() };
            if let Some(successor) = self.successor() {
                held?;
                self.job.pass_to(successor);
                self.tree.follow(successor);
                continue;
            }
            let running = status.is_none().then_some(self.job.group);
            orphans::reap_all_but(&Vec::from_iter(running.into_iter().chain([self.watchdog.id()])));
            // A signal that we have not heard yet may be why it ended. After a stop of ours, the
            // timer wakes us before the signal does.
            if status.is_some()
                && let Some(signal) = self.signals.pending().await
            {
                self.relay(signal);
                continue;
            }
            if let Some(status) = status.filter(|status| self.is_over(*status)) {
                // Looked at again, since the watchdog's TERM may be why it ended.
                let held = held.and(self.extend());
                // A success that came by itself stands, even if we learn of it too late.
                let stands = status.exit_status() == Some(0) && !self.was_stopped;
                return if stands { Ok(status) } else { held.map(|()| status) };
            }
            held?;
            self.pause().await;
        }
    }

    /// Sleeps until there is something to look at.
    async fn pause(&mut self) {
        let is_undecided = self.term_due.is_some() || self.job.is_undecided();
        let longest = if is_undecided { POLL_INTERVAL } else { LONGEST_TICK };
        let longest = longest.min(self.leftovers.next_check());
        tokio::select! {
            biased;
            _ = self.held.lost() => {}
            signal = self.signals.next() => self.relay(signal),
            () = sleep((self.deadline.left() / 4).clamp(SHORTEST_TICK, longest)) => {}
        }
    }

    fn relay(&mut self, signal: Signal) {
        if signal == Signal::HUP && self.work.is_service {
            return self.job.signal_leader(signal);
        }
        if signals::ENDING.contains(&signal) {
            self.tree.scan();
            let is_nohup = |one: Process| one.ignores(Signal::HUP);
            self.was_told_late |= matches!(self.leftovers, Leftovers::Awaited { .. });
            if signal != Signal::HUP {
                // One that comes while the leftovers are being ended changes nothing.
                if !matches!(self.leftovers, Leftovers::Terminated { .. }) {
                    self.told_to_end = Some(signal);
                }
            } else if self.job.has_ended() {
                self.was_hung_up |= self.tree.hang_up();
            } else {
                self.was_hung_up |= !Process::find(self.job.group).is_some_and(is_nohup);
            }
        }
        if signal == Signal::TERM && systemd::is_main_process() {
            self.term_due.get_or_insert(now() + BROADCAST_TIMEOUT);
        } else {
            self.job.relay(signal);
        }
    }

    /// By default systemd sends TERM to every process of the unit, and the command must not get two.
    fn settle_term(&mut self) {
        let Some(due) = self.term_due else { return };
        if std::mem::take(&mut self.watchdog.has_had_term) {
            (self.term_due, self.has_everyone_had_term) = (None, true);
        } else if now() >= due {
            self.term_due = None;
            self.job.relay(Signal::TERM);
        }
    }

    /// The process that does the work of a setsid(1) which has exited. flock(1) would wait for it.
    fn successor(&mut self) -> Option<Pid> {
        if !std::mem::take(&mut self.job.has_forked_away) || self.work.close {
            return None;
        }
        let mut words = self.work.arguments.iter().chain([&self.work.program]);
        let was_script = !words.any(|word| Path::new(word).ends_with("setsid"));
        self.subreaper.forked_by_setsid(self.job.group, self.watchdog.id(), was_script)
    }

    /// Passes the latest renewal on to the watchdog, unless it is too late for that.
    fn extend(&mut self) -> Result<(), Failure> {
        if self.has_fired {
            return Err(not_renewed(self.client, self.name));
        }
        match self.watchdog.report() {
            Report::Nothing => {}
            Report::Fired { on_work } => {
                (self.has_fired, self.was_stopped) = (true, on_work);
                return Err(not_renewed(self.client, self.name));
            }
            Report::Exited => {
                let next = start_watchdog(self.client, &self.subreaper)?;
                self.tree.watchdog = next.id();
                std::mem::replace(&mut self.watchdog, next).stop();
            }
        }
        let deadline = self.notice.deadline(self.held);
        self.held.check()?;
        self.deadline = deadline;
        self.watchdog.guard(self.job.group, deadline);
        if deadline.left().is_zero() { Err(not_renewed(self.client, self.name)) } else { Ok(()) }
    }

    /// Answers, once the command has ended, whether the lock can be released.
    fn is_over(&mut self, status: WaitStatus) -> bool {
        if self.term_due.is_some() {
            return false;
        }
        // It may have caught the signal and exited.
        if status.signaled() || self.told_to_end.is_some() || self.work.is_service {
            let told = match self.job.passed_on {
                _ if self.has_everyone_had_term => Told::Everyone,
                Some(Signal::TERM) => Told::Group(self.job.group),
                _ => Told::Nobody,
            };
            self.leftovers.terminate(&mut self.tree, told)
        } else {
            self.work.close || self.leftovers.wait(&mut self.tree, self.name)
        }
    }

    /// Has the watchdog stop the command, and does so itself if the watchdog cannot.
    async fn stop(&mut self) {
        self.tree.scan();
        let deadline = match self.held.check() {
            Ok(()) => self.deadline,
            Err(_) => self.deadline.immediate(GRACE_WHEN_TAKEN),
        };
        self.watchdog.guard(self.job.group, deadline);
        loop {
            let watchdog_is_done = self.watchdog.report() == Report::Exited;
            // Reaped first, since without /proc a zombie looks alive.
            self.job.status();
            if watchdog_is_done && !self.tree.is_alive() {
                return;
            }
            if now() >= deadline.kill_at {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        let give_up_at = now() + KILL_TIMEOUT;
        while self.tree.is_alive() {
            if now() >= give_up_at {
                return say!("{UNKILLABLE}");
            }
            self.tree.signal(Signal::KILL);
            sleep(POLL_INTERVAL).await;
            self.job.status();
        }
    }
}

fn start_watchdog(client: &Client, subreaper: &Subreaper) -> Result<Watchdog, Failure> {
    Watchdog::start(client.liveness_file(), subreaper)
        .map_err(Failure::system("start a watchdog process"))
}

fn not_renewed(client: &Client, name: &str) -> Failure {
    let cause = match outage::within(client.lease()) {
        Some(cause) => format!(": {cause}"),
        None => ", because the store did not answer or fencepost was stopped".to_owned(),
    };
    let message = format!("lock {name:?} is lost: it was not renewed in time{cause}");
    Failure::new(exit::LOST, message)
}

fn cannot_run(program: &OsString, error: &io::Error) -> Failure {
    let missing = error.kind() == io::ErrorKind::NotFound;
    let program = program.to_string_lossy();
    let is_shell_line = missing && program.contains([' ', '=']);
    let hint = if is_shell_line { "; for a shell line, use sh -c" } else { "" };
    let code = match missing {
        true => exit::NOT_FOUND,
        false if shortage::is_shortage(error) => exit::OTHER,
        false => exit::NOT_EXECUTABLE,
    };
    Failure::new(code, format!("cannot run {}: {error}{hint}", quoted(&program)))
}
