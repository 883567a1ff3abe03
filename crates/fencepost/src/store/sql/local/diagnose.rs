//! What can weaken `local:`.

use std::path::Path;

use super::filesystem::Filesystem;
use crate::base::diagnosis::{Finding, Severity};

pub(super) fn findings(directory: &Path, is_woken: bool) -> Vec<Finding> {
    let mut findings = Vec::from_iter(filesystem(directory));
    #[cfg(unix)]
    findings.extend(open_to_all(directory));
    if !is_woken {
        findings.push(Finding::new(
            "wake-ups",
            Severity::Note,
            format!("no Unix socket can be made in {directory:?}, so waiters poll"),
            "on Unix, use a directory whose path has at most 74 bytes",
        ));
    }
    findings
}

#[cfg(unix)]
fn open_to_all(directory: &Path) -> Option<Finding> {
    let mode = std::os::unix::fs::MetadataExt::mode(&directory.metadata().ok()?);
    (mode & 0o002 != 0).then(|| {
        Finding::new(
            "permissions",
            Severity::Warning,
            format!("every user may write to {directory:?}, and so can take or break its locks"),
            "use a directory of its own, with mode 0700, or 2770 for a group",
        )
    })
}

fn filesystem(directory: &Path) -> Option<Finding> {
    Some(match Filesystem::of(directory) {
        Filesystem::Disk | Filesystem::Overlay => return None,
        Filesystem::Memory => Finding::new(
            "persistence",
            Severity::Warning,
            format!("{directory:?} is in memory, so a reboot forgets its run-once records"),
            "use a directory on a disk",
        ),
        Filesystem::Network(kind) => Finding::new(
            "network-filesystem",
            Severity::Warning,
            format!("{directory:?} is on {kind}, and every other host that tries it is refused"),
            "use a directory on a local disk, or a server's URL across hosts",
        ),
        Filesystem::Unknown => Finding::new(
            "filesystem",
            Severity::Note,
            "the kind of filesystem is checked, and a second host is refused, only on Linux",
            "make sure that the directory is on a local disk",
        ),
    })
}
