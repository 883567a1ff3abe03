//! What Linux's /proc tells of processes. Elsewhere every answer is `None`.

use std::fs;

use rustix::process::{Pid, Signal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Process {
    pub id: Pid,
    pub name: String,
    /// These three are `None` if they lie outside our PID namespace.
    pub parent: Option<Pid>,
    pub group: Option<Pid>,
    pub session: Option<Pid>,
    /// In ticks since boot. It tells a process from a later one with the same id.
    pub started: u64,
    /// A zombie does no work, and in a container nobody may ever reap it.
    pub is_zombie: bool,
    /// These two have a bit for each signal.
    ignored: u64,
    caught: u64,
}

impl Process {
    pub(super) fn find(id: Pid) -> Option<Self> {
        Self::parse(id, &String::from_utf8_lossy(&read(id, "stat")?))
    }

    pub(super) fn all() -> Option<Vec<Self>> {
        let entries = fs::read_dir("/proc").ok().filter(|_| is_our_namespace())?.flatten();
        Some(
            entries
                .filter_map(|entry| Self::find(parse_pid(entry.file_name().to_str()?)?))
                .collect(),
        )
    }

    pub(super) fn ignores(&self, signal: Signal) -> bool {
        self.ignored >> (signal.as_raw() - 1) & 1 == 1
    }

    /// Whether it catches or ignores it.
    pub(super) fn handles(&self, signal: Signal) -> bool {
        (self.ignored | self.caught) >> (signal.as_raw() - 1) & 1 == 1
    }

    /// Whether its program was started with this `NAME=VALUE`.
    pub(super) fn has_variable(&self, entry: &str) -> bool {
        let block = read(self.id, "environ").unwrap_or_default();
        block.split(|byte| *byte == 0).any(|one| one == entry.as_bytes())
    }

    /// Reads `PID (NAME) STATE PARENT GROUP SESSION ...`, where the name may hold anything.
    fn parse(id: Pid, stat: &str) -> Option<Self> {
        let (name, rest) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3).copied();
        Some(Self {
            id,
            name: name.to_owned(),
            parent: parse_pid(field(4)?),
            group: parse_pid(field(5)?),
            session: parse_pid(field(6)?),
            started: field(22)?.parse().ok()?,
            // The state is that of the first thread, which others may outlive.
            is_zombie: ["Z", "X"].contains(&field(3)?) && ["0", "1"].contains(&field(20)?),
            ignored: field(33)?.parse().ok()?,
            caught: field(34)?.parse().ok()?,
        })
    }
}

/// Those that its first thread has started or adopted, zombies included. It costs one read, but
/// not every kernel has it.
pub(super) fn children_of(id: Pid) -> Option<Vec<Pid>> {
    let list = String::from_utf8(read(id, &format!("task/{id}/children"))?).ok()?;
    Some(list.split_whitespace().filter_map(parse_pid).collect())
}

pub(super) fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|raw| *raw > 0)?)
}

fn read(id: Pid, file: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{id}/{file}")).ok().filter(|_| is_our_namespace())
}

/// Whether /proc numbers processes as we do.
fn is_our_namespace() -> bool {
    static ANSWER: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *ANSWER.get_or_init(|| {
        fs::read_link("/proc/self")
            .is_ok_and(|us| us.as_os_str() == &*std::process::id().to_string())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_the_fields_after_it() {
        let pid = |raw| Pid::from_raw(raw).unwrap();
        let rest = "7 8 0 0 -1 4194304 81 0 0 0 0 0 0 0 20 0 1 0 1234 31 9 9 9 9 9 0 0 0 0 1 0";
        let process = Process::parse(pid(9), &format!("9 (x) Z 1 1) S {rest}")).unwrap();
        assert_eq!((&*process.name, process.started), ("x) Z 1 1", 1234));
        assert_eq!([process.parent, process.group, process.session], [7, 8, 0].map(Pid::from_raw));
        assert!(
            !process.is_zombie && process.ignores(Signal::HUP) && !process.ignores(Signal::INT)
        );
        assert!(Process::parse(pid(9), &format!("9 (x) Z {rest}")).unwrap().is_zombie);
    }
}
