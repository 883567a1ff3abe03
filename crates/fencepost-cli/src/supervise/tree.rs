//! The processes that must be gone before a rival is granted.

use std::collections::HashSet;

use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, getpid};

use super::orphans::Subreaper;
use super::process::{Process, children_of};
use super::terminal::our_session;

/// How often a scan starts again because a process was orphaned during it.
const MOST_SCANS: usize = 8;

/// The command's process group and, on Linux, every descendant that has left it, as timeout(1),
/// the jobs of an interactive shell and daemons do.
pub(super) struct ProcessTree {
    command: Pid,
    /// The command's first group, until it is seen empty and its id may become a stranger's.
    group: Option<Pid>,
    subreaper: Subreaper,
    /// The one child of the subreaper's own that is not the command.
    pub watchdog: Pid,
    /// As of the last scan.
    members: Vec<Process>,
    /// The subreaper's children as of the last scan.
    children: Option<Vec<Pid>>,
}

impl ProcessTree {
    pub(super) fn of(command: Pid, subreaper: Subreaper, watchdog: Pid) -> Self {
        let group = Some(command);
        Self { command, group, subreaper, watchdog, members: Vec::new(), children: None }
    }

    /// Another member has become the command.
    pub(super) fn follow(&mut self, command: Pid) {
        self.command = command;
    }

    /// Takes note of new orphans, who look like strangers once the subreaper dies. It is cheap
    /// while there are none.
    pub(super) fn track(&mut self) {
        self.forget_empty_group();
        let is_known = |child: &Pid| {
            [self.command, self.watchdog].contains(child)
                || self.children.as_ref().is_some_and(|known| known.contains(child))
        };
        if !children_of(self.subreaper.id).is_some_and(|children| children.iter().all(is_known)) {
            self.scan();
        }
    }

    /// Finds those that were orphaned just before the subreaper died.
    pub(super) fn add_marked(&mut self) {
        let Some(since) = Process::find(self.watchdog).map(|us| us.started) else { return };
        let recent = Process::all().into_iter().flatten().filter(|one| one.started >= since);
        self.members.extend(recent.filter(|one| self.subreaper.has_marked(one)));
    }

    /// Answers whether the system lists its processes.
    pub(super) fn scan(&mut self) -> bool {
        self.forget_empty_group();
        // A scan misses a member that forks and exits meanwhile, but its child is then adopted.
        for _ in 0..MOST_SCANS {
            self.children = children_of(self.subreaper.id);
            if self.members.is_empty() && self.is_childless() {
                break;
            }
            let Some(all) = Process::all() else { return false };
            self.pick_members(all);
            if self.children == children_of(self.subreaper.id) {
                break;
            }
        }
        true
    }

    pub(super) fn is_alive(&mut self) -> bool {
        if self.scan() { !self.members.is_empty() } else { self.group.is_some() }
    }

    /// Describes a member that is not a daemon, if there is one.
    pub(super) fn worker(&mut self) -> Option<String> {
        let describe = |one: &Process| format!("process {} ({})", one.id, one.name);
        // A wait may take hours, so the whole system is read only when its subject changes.
        let last = self.members.iter().find(|one| self.works(one));
        let still =
            last.and_then(|last| Process::find(last.id).filter(|now| now.started == last.started));
        if let Some(still) = still.filter(|one| self.works(one)) {
            return Some(describe(&still));
        }
        if !self.scan() {
            return self.group.map(|group| format!("process group {group}"));
        }
        self.members.iter().find(|one| self.works(one)).map(describe)
    }

    /// Sends HUP to the members that are not daemons. Answers whether any of them heeds it.
    pub(super) fn hang_up(&mut self) -> bool {
        self.scan();
        let heeding =
            self.members.iter().filter(|one| self.works(one) && !one.ignores(Signal::HUP));
        heeding.filter(|one| process::kill_process(one.id, Signal::HUP).is_ok()).count() > 0
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        self.signal_all_but(None, signal);
    }

    pub(super) fn signal_all_but(&mut self, spared: Option<Pid>, signal: Signal) {
        self.scan();
        // A whole group is signalled where it is ours, which also reaches a child that is new.
        let leaders = self.members.iter().filter(|member| Some(member.id) == member.group);
        let groups: HashSet<_> = leaders.map(|leader| leader.id).chain(self.group).collect();
        // These fail for those that have ended, and `is_alive` tells of any other.
        for group in groups.iter().filter(|group| Some(**group) != spared) {
            let _ = process::kill_process_group(*group, signal);
        }
        let is_stray = |one: &&Process| !one.group.is_some_and(|group| groups.contains(&group));
        for stray in self.members.iter().filter(is_stray) {
            let _ = process::kill_process(stray.id, signal);
        }
    }

    /// A daemon has a session of its own. So has a command that setsid(1) has forked.
    fn works(&self, member: &Process) -> bool {
        !member.is_zombie && [our_session(), Some(self.command)].contains(&member.session)
    }

    /// Whether we are the subreaper, and have nobody below us but the watchdog.
    fn is_childless(&self) -> bool {
        self.subreaper.id == getpid()
            && self.group.is_none()
            && self.children.as_deref() == Some(&[self.watchdog])
    }

    fn pick_members(&mut self, mut others: Vec<Process>) {
        others.retain(|other| !other.is_zombie && other.id != self.watchdog);
        let known: HashSet<_> = self.members.drain(..).map(|one| (one.id, one.started)).collect();
        // The ids of members, which are also those of the groups that they lead.
        let mut ours = HashSet::<Pid>::from_iter(self.group);
        loop {
            let before = self.members.len();
            self.members.extend(others.extract_if(.., |other| {
                [other.group, other.parent].iter().flatten().any(|id| ours.contains(id))
                    || known.contains(&(other.id, other.started))
                    || self.subreaper.has_adopted(other)
            }));
            if self.members.len() == before {
                return;
            }
            ours.extend(self.members.iter().map(|member| member.id));
        }
    }

    fn forget_empty_group(&mut self) {
        self.group.take_if(|group| process::test_kill_process_group(*group) == Err(Errno::SRCH));
    }
}
