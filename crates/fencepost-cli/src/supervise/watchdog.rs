//! A second process that stops the command in time, even if we are killed or stopped.
//!
//! It is this program again, in a process group of its own, with a socket as its stdin. It is told
//! the command's group and each new [`Deadline`]. When one passes, it sends a byte back, then TERM,
//! then KILL. When the socket closes, we have died, and it sends KILL at once.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, getpid, getppid};

use super::deadline::{Deadline, now};
use super::orphans::Subreaper;
use super::process::{Process, parse_pid};
use super::terminal::{Terminal, our_group};
use super::tree::ProcessTree;
use crate::signals;

/// The first argument of a watchdog. Then come our process group, and the [`Subreaper`].
pub(crate) const ARGUMENT: &str = "__watchdog";
/// Unlike ours, so that `pkill -9 fencepost` spares it.
const NAME: &str = "lock-watchdog";

/// Timers stand still while the machine is suspended, and the deadline does not.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// How often a tree that was told to stop is looked at.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long to wait for a process that KILL does not end, such as another user's.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Our hold on a watchdog. Dropping it kills the command, as our death would.
pub(super) struct Watchdog {
    process: Child,
    channel: Channel,
    /// Whether our parent has sent it TERM, as systemd does to every process of a unit.
    pub has_had_term: bool,
}

/// A way to talk to the watchdog that neither blocks nor allocates, and so works after a fork.
pub(super) struct Channel(UnixStream);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    Nothing,
    /// The deadline has passed. This is sent before any signal, and is read only once.
    Fired {
        /// Otherwise the work had ended by itself.
        on_work: bool,
    },
    Exited,
}

impl Watchdog {
    /// While it lives it keeps `liveness` open, so that `local:` does not take us for dead.
    pub(super) fn start(liveness: Option<&File>, subreaper: &Subreaper) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // This path still works if an upgrade has replaced our file while we waited.
        #[cfg(target_os = "linux")]
        let program = "/proc/self/exe";
        #[cfg(not(target_os = "linux"))]
        let program = std::env::current_exe()?;
        let process = Command::new(program)
            .arg0(NAME)
            .arg(ARGUMENT)
            .arg(Pid::as_raw(our_group()).to_string())
            .args(subreaper.to_words())
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(liveness.map(File::try_clone).transpose()?.map_or(Stdio::null(), Stdio::from))
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { process, channel: Channel(ours), has_had_term: false })
    }

    pub(super) fn id(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    pub(super) fn channel(&self) -> io::Result<Channel> {
        self.channel.0.try_clone().map(Channel)
    }

    pub(super) fn guard(&self, group: Pid, deadline: Deadline) {
        // One that is dead shows in `report`. One that is stopped keeps an earlier deadline.
        let _ = self.channel.send(group, deadline);
    }

    pub(super) fn report(&mut self) -> Report {
        let mut byte = [0];
        match (&self.channel.0).read(&mut byte) {
            Ok(1..) if byte == [signals::TERM_REPORT] => {
                self.has_had_term = true;
                self.report()
            }
            Ok(1..) => Report::Fired { on_work: byte != [0] },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Report::Nothing,
            Ok(0) | Err(_) => Report::Exited,
        }
    }

    /// Ends the watchdog, and leaves the command's group alone.
    pub(super) fn stop(mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The group, and the deadline's two times in nanoseconds.
type Message = [[u8; 8]; 3];

impl Channel {
    pub(super) fn send(&self, group: Pid, deadline: Deadline) -> io::Result<()> {
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let group = u64::from(group.as_raw_pid().unsigned_abs());
        let message: Message =
            [group, nanos(deadline.term_at), nanos(deadline.kill_at)].map(u64::to_ne_bytes);
        (&self.0).write_all(message.as_flattened())
    }

    /// Blocks. `None` once the other side has gone.
    fn receive(&self) -> Option<(Pid, Deadline)> {
        let mut message = Message::default();
        (&self.0).read_exact(message.as_flattened_mut()).ok()?;
        let [group, term_at, kill_at] = message.map(u64::from_ne_bytes);
        // To kill(2), group 1 means every process.
        let group = Pid::from_raw(i32::try_from(group).ok().filter(|raw| *raw > 1)?)?;
        let (term_at, kill_at) = (Duration::from_nanos(term_at), Duration::from_nanos(kill_at));
        Some((group, Deadline { term_at, kill_at }))
    }

    fn is_readable_within(&self, time: Duration) -> bool {
        let time = Timespec::try_from(time).unwrap_or_default();
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&time)).is_ok_and(|ready| ready > 0)
    }
}

/// The watchdog's whole life.
pub(crate) fn serve() -> io::Result<()> {
    // A service manager sends these to all its processes, and the command may take its time.
    signals::ENDING.into_iter().for_each(signals::ignore);
    let channel = Channel(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    // Fails unless it is a socket, and so unless fencepost started us.
    channel.0.local_addr()?;
    if let Some(manager) = getppid().and_then(Process::find).and_then(|holder| holder.parent) {
        signals::report_term_from(manager);
    }
    #[cfg(target_os = "linux")]
    let _ = std::fs::write("/proc/self/comm", NAME);

    let mut words = std::env::args().skip(2);
    let parents_group = words.next().and_then(|group| parse_pid(&group));
    let subreaper = Subreaper::from_words(words).ok_or(io::ErrorKind::InvalidInput)?;
    let Some((group, mut deadline)) = channel.receive() else { return Ok(()) };
    let mut tree = ProcessTree::of(group, subreaper, getpid());
    let mut fired = false;
    loop {
        tree.track();
        let pause = if fired {
            deadline.kill_at.saturating_sub(now()).min(POLL_INTERVAL)
        } else {
            deadline.left().min(LONGEST_SLEEP)
        };
        if channel.is_readable_within(pause) {
            let Some((command, next)) = channel.receive() else {
                // A script that ran fencepost cannot take the terminal back by itself.
                let terminal = Terminal::open().filter(|terminal| terminal.serves(group));
                if let Some((terminal, owner)) = terminal.zip(parents_group) {
                    terminal.give_to(owner);
                }
                // Those that are known come first, since reading an environment can block.
                tree.signal(Signal::KILL);
                tree.add_marked();
                break;
            };
            tree.follow(command);
            // Once fired, a renewal comes too late.
            if !fired || next.kill_at < deadline.kill_at {
                deadline = next;
            }
        } else if !fired && deadline.left().is_zero() {
            fired = true;
            let _ = (&channel.0).write_all(&[tree.worker().is_some().into()]);
            if now() < deadline.kill_at {
                tree.signal(Signal::TERM);
                // A stopped process cannot act on TERM.
                tree.signal(Signal::CONT);
            }
        } else if fired && (now() >= deadline.kill_at || !tree.is_alive()) {
            break;
        }
    }

    let give_up_at = now() + KILL_TIMEOUT;
    loop {
        tree.signal(Signal::KILL);
        if !tree.is_alive() || now() >= give_up_at {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
