//! As a subreaper we adopt whatever the command's processes leave behind, and so keep it in sight.

use rustix::process::{Pid, WaitOptions, getpid, waitpid};

use super::deadline::now;
use super::process::{Process, children_of, parse_pid};
use super::terminal::our_group;

/// Every process of the command inherits it. It names them once we are dead and adopt no more.
pub(super) const MARK: &str = "FENCEPOST_RUN";

/// How to tell the command's orphans from other processes.
#[derive(Clone, Debug)]
pub(super) struct Subreaper {
    pub id: Pid,
    /// The value of [`MARK`].
    pub mark: String,
    /// Our own group, and those of the children that came with our process, as the tee(1) in
    /// `fencepost ... > >(tee log)` does.
    other_groups: Vec<Pid>,
}

impl Subreaper {
    /// For this process, which must not have started a child yet. Unless it `adopts`, orphans that
    /// have left the command's group go their own way.
    pub(super) fn new(adopts: bool) -> Self {
        let id = getpid();
        #[cfg(target_os = "linux")]
        if let Err(error) = rustix::process::set_child_subreaper(adopts.then_some(id)) {
            tracing::debug!(%error, "orphans that leave the command's group will not be seen");
        }
        #[cfg(not(target_os = "linux"))]
        let _ = adopts;
        let other_groups = children(id).into_iter().filter_map(|child| child.group);
        let other_groups = other_groups.chain(our_group()).collect();
        Self { id, mark: format!("{id}-{}", now().as_nanos()), other_groups }
    }

    pub(super) fn has_adopted(&self, process: &Process) -> bool {
        process.parent == Some(self.id)
            && process.group.is_some_and(|group| !self.other_groups.contains(&group))
    }

    pub(super) fn has_marked(&self, process: &Process) -> bool {
        process.has_variable(&format!("{MARK}={}", self.mark))
    }

    /// The child, alive or not, that the setsid(1) with this id has forked to run its program.
    ///
    /// It is older than what that program has started since, and younger than what a script had
    /// started before it became setsid(1).
    pub(super) fn forked_by_setsid(
        &self,
        setsid: Pid,
        watchdog: Pid,
        was_script: bool,
    ) -> Option<Pid> {
        let is_it = |child: &Process| {
            let has_session = child.session == Some(child.id);
            self.has_adopted(child)
                && child.id != watchdog
                && (has_session || child.group == Some(setsid))
        };
        let candidates = children(self.id).into_iter().filter(is_it);
        let birth = |child: &Process| (child.started, child.id.as_raw_pid());
        let found =
            if was_script { candidates.max_by_key(birth) } else { candidates.min_by_key(birth) };
        found.map(|child| child.id)
    }

    /// For the watchdog's command line.
    pub(super) fn to_words(&self) -> impl Iterator<Item = String> {
        let groups = self.other_groups.iter().map(Pid::to_string);
        [self.id.to_string(), self.mark.clone()].into_iter().chain(groups)
    }

    pub(super) fn from_words(mut words: impl Iterator<Item = String>) -> Option<Self> {
        let (id, mark) = (parse_pid(&words.next()?)?, words.next()?);
        Some(Self { id, mark, other_groups: words.filter_map(|word| parse_pid(&word)).collect() })
    }
}

fn children(parent: Pid) -> Vec<Process> {
    match children_of(parent) {
        Some(ids) => ids.into_iter().filter_map(Process::find).collect(),
        None => {
            Process::all().into_iter().flatten().filter(|one| one.parent == Some(parent)).collect()
        }
    }
}

/// Reaps children that have ended, up to the first whose status someone else is to collect.
pub(super) fn reap_all_but(spared: &[Pid]) {
    while let Some(child) = first_zombie().filter(|child| !spared.contains(child)) {
        if !matches!(waitpid(Some(child), WaitOptions::NOHANG), Ok(Some(_))) {
            return;
        }
    }
}

/// rustix's `waitid` does not say which child it found.
#[allow(unsafe_code)]
fn first_zombie() -> Option<Pid> {
    // SAFETY: all zeroes is a valid `siginfo_t`, whose process id stays 0 if no child has ended.
    Pid::from_raw(unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        info.si_pid()
    })
}
