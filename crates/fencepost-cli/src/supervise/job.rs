//! The command as a job of ours: its process group, its signals and its share of the terminal.
//!
//! The command needs a group of its own so that it can be killed whole, but the shell above knows
//! only ours. So we pass signals down and stops up. In a pipeline the terminal stays with our
//! group, where a pager may need it, until the command is stopped for the want of it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus, getpid,
    kill_current_process_group, kill_process, kill_process_group, waitid, waitpid,
};

use super::deadline::Deadline;
use super::process::Process;
use super::terminal::{self, Terminal, under_a_shell};
use super::watchdog::Channel;
use crate::signals::{self, Target};
use crate::stderr;
use crate::stderr::say;

/// What [`Job::relay`] needs besides the signals that end a process.
pub(super) const RELAYED: [Signal; 9] = [
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
    Signal::CONT,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
    Signal::CHILD,
];

/// How long after a stop of ours the CONT that ended it must have been heard.
const CONT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long we put off a stop of ours, so that the warning is seen first.
const WARNING_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a STOP must last to count as the command's answer to Ctrl-Z. cpulimit's is shorter.
const SHORTEST_SUSPENSION: Duration = Duration::from_millis(500);

pub(super) struct Job {
    /// The command's process id, which is its group's too.
    pub group: Pid,
    /// The last of HUP, INT, QUIT and TERM that we passed on.
    pub passed_on: Option<Signal>,
    /// Whether it ended as setsid(1) does after forking, which it must as the leader of a group.
    pub has_forked_away: bool,
    /// Whether it still had the terminal when it ended.
    had_terminal: bool,
    terminal: Option<Terminal>,
    /// Whether the command gets the terminal whenever we do.
    wants_terminal: bool,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Running,
    /// We got this stop signal, and act on it once the command has stopped.
    Stopping(Signal),
    Stopped,
    /// Stopped by STOP, either for Ctrl-Z or by a tool that is about to continue it.
    Paused {
        since: Instant,
    },
    /// Stopped for the terminal while we are in the background, until the shell continues us.
    AwaitingTerminal {
        since: Instant,
    },
    Ended(WaitStatus),
}

impl Job {
    pub(super) fn start(
        mut command: Command,
        channel: Channel,
        deadline: Deadline,
    ) -> io::Result<Self> {
        let mut terminal = Terminal::open();
        let wants_terminal = terminal::is_interactive();
        let to_lend = terminal.as_mut().filter(|terminal| wants_terminal && terminal.is_ours());
        let to_lend = to_lend.map(|terminal| {
            terminal.remember_modes();
            terminal.clone()
        });
        // The child reports itself, so that there is no moment at which it runs unguarded.
        let before_exec = move || {
            channel.send(getpid(), deadline)?;
            if deadline.left().is_zero() {
                return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
            }
            if let Some(terminal) = &to_lend {
                terminal.give_to(getpid());
            }
            signals::restore_pipe();
            Ok(())
        };
        // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
        #[allow(unsafe_code)]
        let spawned = unsafe { command.process_group(0).pre_exec(before_exec) }.spawn();
        let group = Pid::from_child(&spawned.inspect_err(|_| {
            if let Some(terminal) = &terminal {
                terminal.take_from(None);
            }
        })?);
        Ok(Self {
            group,
            passed_on: None,
            has_forked_away: false,
            had_terminal: false,
            terminal,
            wants_terminal,
            state: State::Running,
        })
    }

    /// How the command ended, once it has.
    pub(super) fn status(&mut self) -> Option<WaitStatus> {
        if let State::Ended(status) = self.state {
            return Some(status);
        }
        // Its name can be read only until it is reaped.
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.group), peek).ok()??;
        let is_setsid = Process::find(self.group).is_some_and(|ended| ended.name == "setsid");
        let (_, status) = waitpid(Some(self.group), WaitOptions::NOHANG).ok()??;
        self.has_forked_away = is_setsid && status.exit_status() == Some(0);
        // Ctrl-C must reach us from now on, since a shell's background jobs ignore it.
        self.had_terminal = self.take_terminal();
        self.state = State::Ended(status);
        Some(status)
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    /// Goes on with a child of ours, in a session of its own, as the command.
    pub(super) fn pass_to(&mut self, successor: Pid) {
        (self.group, self.state) = (successor, State::Running);
        (self.wants_terminal, self.had_terminal) = (false, false);
    }

    /// Like [`status`](Self::status), but stops when the command does, as the shell expects.
    pub(super) fn follow(&mut self, deadline: Deadline) -> Option<WaitStatus> {
        if let Some(status) = self.status() {
            return Some(status);
        }
        // Our group is orphaned, so no shell will ever give it the terminal. The system hangs up
        // on such a job when it is stopped.
        if matches!(self.state, State::AwaitingTerminal { since } if since.elapsed() > CONT_TIMEOUT)
        {
            self.relay(Signal::HUP);
        }
        let changes = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::NOHANG;
        let change = waitid(WaitId::Pid(self.group), changes).ok()?;
        let stop = change.map(|change| change.stopping_signal());
        match (stop, self.state) {
            // A tool that stops the command would not continue us. Only a program that handles
            // Ctrl-Z answers it with STOP, and that one stays stopped.
            (Some(Some(libc::SIGSTOP)), state) if !matches!(state, State::Stopping(_)) => {
                let is_plain = |command: Process| !command.handles(Signal::TSTP);
                self.state = match Process::find(self.group).is_some_and(is_plain) {
                    true => State::Stopped,
                    false => State::Paused { since: Instant::now() },
                };
            }
            (Some(Some(signal)), _) => {
                self.stopped(Signal::from_named_raw(signal).unwrap_or(Signal::STOP), deadline);
            }
            (Some(None), State::Paused { .. }) => self.state = State::Running,
            (None, State::Paused { since }) if since.elapsed() >= SHORTEST_SUSPENSION => {
                self.stopped(Signal::STOP, deadline);
            }
            _ => {}
        }
        None
    }

    /// Whether [`follow`](Self::follow) has a decision to make soon, with no signal to prompt it.
    pub(super) fn is_undecided(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    /// Sends a signal to the command's own process, and not to its children.
    pub(super) fn signal_leader(&self, signal: Signal) {
        if !self.has_ended() {
            let _ = kill_process(self.group, signal);
        }
    }

    /// Acts on a signal that we got.
    pub(super) fn relay(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => {}
            Signal::CONT => self.resume(),
            // Another part of our pipeline wants the terminal.
            Signal::TTIN | Signal::TTOU if self.take_terminal() || self.in_foreground() => {
                self.wants_terminal = false;
                let _ = kill_current_process_group(Signal::CONT);
            }
            // Its id may be a stranger's by now.
            _ if self.has_ended() => {}
            Signal::WINCH => self.signal(signal),
            _ if signals::ENDING.contains(&signal) => {
                self.passed_on = Some(signal);
                self.signal(signal);
                self.resume();
            }
            Signal::TSTP | Signal::TTIN | Signal::TTOU => {
                self.state = State::Stopping(signal);
                self.signal(Signal::TSTP);
            }
            // These mean something only to the program itself, and would kill its children.
            _ => self.signal_leader(signal),
        }
    }

    /// Takes the terminal back. If Ctrl-C ended the command, says whom it has yet to reach: a shell
    /// abandons a loop or a script only if we die of it too.
    pub(super) fn finish(&mut self, cut_short: bool) -> Option<Target> {
        let killer = self.status().and_then(WaitStatus::terminating_signal);
        let was_lent = self.take_terminal() || self.had_terminal;
        let terminal = self.terminal.as_ref().filter(|terminal| terminal.is_ours())?;
        if cut_short || killer.is_some() {
            terminal.restore_modes();
        }
        if killer != Some(Signal::INT.as_raw()) || !under_a_shell() {
            return None;
        }
        Some(if was_lent && self.passed_on.is_none() { Target::OurGroup } else { Target::OnlyUs })
    }

    fn stopped(&mut self, signal: Signal, deadline: Deadline) {
        let before = std::mem::replace(&mut self.state, State::Stopped);
        let for_terminal = [Signal::TTIN, Signal::TTOU].contains(&signal);
        let was_lent = self.take_terminal();
        if let State::Stopping(ours) = before {
            suspend(ours, Target::OnlyUs, deadline);
        } else if for_terminal && self.terminal.is_some() {
            self.wants_terminal = true;
            if !self.in_foreground() {
                suspend(signal, Target::OurGroup, deadline);
            }
            if !self.in_foreground() {
                self.state = State::AwaitingTerminal { since: Instant::now() };
                return;
            }
        } else if was_lent || self.in_foreground() {
            // Some programs, such as top(1), turn a stop for the terminal into a plain one.
            self.wants_terminal = true;
            suspend(Signal::TSTP, Target::OurGroup, deadline);
        } else {
            // Whoever stopped it from elsewhere will continue it, and it keeps the lock meanwhile.
            return;
        }
        self.resume();
    }

    fn resume(&mut self) {
        if self.has_ended() {
            return;
        }
        if let Some(terminal) = &mut self.terminal
            && self.wants_terminal
            && terminal.is_ours()
        {
            terminal.remember_modes();
            terminal.give_to(self.group);
        }
        if !matches!(std::mem::replace(&mut self.state, State::Running), State::Running) {
            self.signal(Signal::CONT);
        }
    }

    fn signal(&self, signal: Signal) {
        // It fails if the group has ended, which `follow` finds out.
        let _ = kill_process_group(self.group, signal);
    }

    fn in_foreground(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::is_ours)
    }

    fn take_terminal(&self) -> bool {
        self.terminal.as_ref().is_some_and(|terminal| terminal.take_from(Some(self.group)))
    }
}

fn suspend(signal: Signal, target: Target, deadline: Deadline) {
    if under_a_shell() {
        let left = deadline.left().as_secs_f64();
        say!("a stopped job cannot renew its lock: resume it within {left:.1}s, or it is killed");
        stderr::drain_within(WARNING_TIMEOUT);
    }
    signals::raise_default(signal, target);
}
