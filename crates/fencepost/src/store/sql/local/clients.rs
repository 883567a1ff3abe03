//! The files by which the clients of one directory know of each other.
//!
//! A client's `.lock` file is locked from the moment it has that name until the client and every
//! heir of its descriptor have gone. So a free one proves death. A missing one proves nothing.
//! One that is empty belongs to version 0.1, which has no presence and goes by the wall clock.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::presence;

const LIVENESS: &str = "lock";
const SOCKET: &str = "sock";
/// A liveness file that is not locked yet.
const UNBORN: &str = "new";
/// After this long, the maker of an unborn file is taken to have died.
const LONGEST_BIRTH: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Liveness {
    Alive,
    AliveOnWallClock,
    /// Dead, or gone without a trace.
    Absent,
}

pub(super) struct Clients {
    directory: PathBuf,
}

impl Clients {
    pub(super) fn new(directory: &Path) -> Self {
        Self { directory: directory.to_owned() }
    }

    /// Creates and locks the client's liveness file.
    pub(super) fn register(&self, client: u64) -> io::Result<File> {
        let unborn = self.path(client, UNBORN);
        super::limits::check_room()?;
        let file = File::create_new(&unborn)?;
        super::directory::share(&unborn);
        let born = (file.try_lock().map_err(io::Error::from))
            // A hole, which needs no room on the disk.
            .and_then(|()| file.set_len(1))
            .and_then(|()| fs::rename(&unborn, self.path(client, LIVENESS)));
        if born.is_err() {
            let _ = fs::remove_file(&unborn);
        }
        born.map(|()| file)
    }

    #[cfg(unix)]
    pub(super) fn socket(&self, client: u64) -> PathBuf {
        self.path(client, SOCKET)
    }

    /// The lock is shared, so that two who ask at once do not take each other for the client.
    pub(super) fn is_dead(&self, client: u64) -> bool {
        File::open(self.path(client, LIVENESS)).is_ok_and(|file| file.try_lock_shared().is_ok())
    }

    pub(super) fn liveness(&self, client: u64) -> Liveness {
        match self.path(client, LIVENESS).metadata() {
            Ok(_) if self.is_dead(client) => Liveness::Absent,
            Ok(file) if file.len() == 0 => Liveness::AliveOnWallClock,
            Ok(_) => Liveness::Alive,
            Err(_) if presence::has_client(&self.directory, client) => Liveness::Alive,
            Err(_) => Liveness::Absent,
        }
    }

    /// Whether a client lives that does not say which files it has open.
    pub(super) fn has_unannounced(&self) -> bool {
        self.listed().any(|client| self.liveness(client) == Liveness::AliveOnWallClock)
    }

    pub(super) fn living(&self, asker: u64) -> Vec<u64> {
        let lives = |client: &u64| self.liveness(*client) != Liveness::Absent;
        self.listed().filter(|client| *client != asker).filter(lives).collect()
    }

    pub(super) fn dead(&self, asker: u64) -> Vec<u64> {
        self.listed().filter(|client| *client != asker && self.is_dead(*client)).collect()
    }

    /// Those that have a liveness file. Old unborn files are removed on the way.
    fn listed(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            let file_name = entry.file_name();
            let (hex, ending) = file_name.to_str()?.strip_prefix("client-")?.split_once('.')?;
            let client = u64::from_str_radix(hex, 16).ok()?;
            if ending == UNBORN
                && entry.metadata().ok()?.modified().ok()?.elapsed().ok()? > LONGEST_BIRTH
            {
                let _ = fs::remove_file(self.path(client, UNBORN));
            }
            (ending == LIVENESS).then_some(client)
        })
    }

    /// The liveness file goes last, since it is what leads a later sweep to the other.
    pub(super) fn remove(&self, client: u64) {
        for ending in [SOCKET, LIVENESS] {
            // It was never made, or another client has been quicker.
            let _ = fs::remove_file(self.path(client, ending));
        }
    }

    fn path(&self, client: u64, ending: &str) -> PathBuf {
        self.directory.join(format!("client-{client:016x}.{ending}"))
    }
}
