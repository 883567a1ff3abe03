//! Keeps a second host out of a directory, since SQLite's log works only within one kernel.

use std::fs;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::clients::Clients;
use super::filesystem::Filesystem;
use super::{clock, directory, files, presence};
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::sql::dialect::micros;

const FILE_NAME: &str = "host.json";

/// The host that uses the directory. Readers ignore fields that they do not know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Host {
    /// New at each boot, and the same in most containers of one kernel.
    boot: String,
    /// A digest of the machine id, which is confidential. Most containers have none.
    machine: Option<u32>,
    name: String,
    /// Whether it reaches the directory through a network filesystem.
    remote: bool,
}

/// What the directory shows of its other users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    /// A client lives on this kernel.
    Here,
    /// A client lives, and not on this kernel as far as can be told.
    Elsewhere,
    /// None is seen to live, but it was written to after this kernel booted.
    SinceBoot,
    BeforeBoot,
}

/// Records this host as the directory's, or refuses. It must come before the database is opened.
pub(super) fn claim(directory: &Path, client: u64) -> Result<()> {
    let Some(ours) = Host::ours(directory) else { return Ok(()) };
    let file = directory.join(FILE_NAME);
    let read = || serde_json::from_slice::<Host>(&fs::read(&file).ok()?).ok();
    let mut recorded = read();
    if recorded.as_ref().is_none_or(|theirs| {
        theirs.boot != ours.boot && ours.may_follow(theirs, activity(directory, client))
    }) {
        let written = ours.write(&file, client, file.exists());
        // Without the record, a directory on a full disk of our own can still be read.
        if ours.remote {
            written.map_err(|error| directory::unusable(directory, &error))?;
        }
        recorded = read();
    }
    match recorded {
        Some(theirs) if theirs.boot != ours.boot && (ours.remote || theirs.remote) => {
            Err(Error::new(
                ErrorKind::Refused,
                format!(
                    "local: works on one host, and {directory:?} is used by another, {:?}. Give \
                     each host a directory of its own with local:/DIRECTORY, or share locks \
                     through a server. If that host has stopped using it for good, delete {file:?}",
                    theirs.name
                ),
            ))
        }
        _ => Ok(()),
    }
}

impl Host {
    /// `None` where the system does not tell boots apart.
    fn ours(directory: &Path) -> Option<Self> {
        let read = |path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
        let machine = read("/etc/machine-id").filter(|id| id.len() == 32);
        Some(Self {
            boot: clock::boot_id()?,
            machine: machine.map(|id| files::digest(format!("fencepost {id}").as_bytes())),
            name: gethostname::gethostname().to_string_lossy().into_owned(),
            remote: matches!(Filesystem::of(directory), Filesystem::Network(_)),
        })
    }

    /// Whether `earlier`, which names another boot, can be this host or one that is gone.
    fn may_follow(&self, earlier: &Self, activity: Activity) -> bool {
        // Only one kernel at a time can have a disk mounted.
        if !self.remote && !earlier.remote {
            return true;
        }
        let is_same_machine =
            self.machine.zip(earlier.machine).map(|(ours, theirs)| ours == theirs);
        match activity {
            Activity::Here => true,
            Activity::Elsewhere => false,
            // Clones share a machine id. A host's own writes seem this late if clocks disagree.
            Activity::SinceBoot => is_same_machine == Some(true) && self.name == earlier.name,
            Activity::BeforeBoot => is_same_machine != Some(false),
        }
    }

    /// Of two hosts that find no file, the link lets only one make it.
    fn write(&self, file: &Path, client: u64, replaces: bool) -> io::Result<()> {
        super::limits::check_room()?;
        let draft = file.with_extension(format!("{client:016x}"));
        let written = fs::write(&draft, serde_json::to_vec(self)?).and_then(|()| {
            directory::share(&draft);
            if replaces || (fs::hard_link(&draft, file).is_err() && !file.exists()) {
                fs::rename(&draft, file)?;
            }
            Ok(())
        });
        let _ = fs::remove_file(&draft);
        written
    }
}

fn activity(directory: &Path, asker: u64) -> Activity {
    let living = Clients::new(directory).living(asker);
    let written = [FILE_NAME, files::DATABASE, files::LOG].into_iter().filter_map(|name| {
        let modified = directory.join(name).metadata().ok()?.modified().ok()?;
        modified.duration_since(SystemTime::UNIX_EPOCH).ok()
    });
    if living.iter().any(|client| !presence::has_client(directory, *client)) {
        Activity::Elsewhere
    } else if !living.is_empty() {
        Activity::Here
    } else if written.max().is_some_and(|last| micros(last) > clock::boot()) {
        Activity::SinceBoot
    } else {
        Activity::BeforeBoot
    }
}

#[test]
fn a_network_directory_passes_only_to_what_can_be_the_same_host() {
    use Activity::*;
    let host = |machine, name: &str| Host {
        boot: String::new(),
        machine,
        name: name.into(),
        remote: true,
    };
    let earlier = host(Some(1), "web-1");
    for (case, ours, activity, expected) in [
        ("a reboot", host(Some(1), "web-1"), BeforeBoot, true),
        ("a reboot with a clock behind", host(Some(1), "web-1"), SinceBoot, true),
        ("a reboot under a new name", host(Some(1), "shop"), BeforeBoot, true),
        ("a container after a reboot", host(None, "3f2a"), BeforeBoot, true),
        ("a container with its own boot id", host(Some(2), "3f2a"), Here, true),
        ("another host", host(Some(2), "web-2"), BeforeBoot, false),
        ("another host's container", host(None, "3f2a"), SinceBoot, false),
        ("a clone", host(Some(1), "web-2"), SinceBoot, false),
        ("a clone of the same name", host(Some(1), "web-1"), Elsewhere, false),
    ] {
        assert_eq!(ours.may_follow(&earlier, activity), expected, "{case}");
    }
}
