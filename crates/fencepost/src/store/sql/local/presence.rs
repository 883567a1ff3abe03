//! Who is using a directory, in a form that deleting files cannot erase.
//!
//! Each user holds a read lock on one byte of the directory itself, whose offset is the message.
//! Such locks end with their process, and only this kernel sees them. The offsets are part of the
//! format. Where the system has no such locks, nobody seems to be present.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use super::files::{Files, digest};

/// The bytes from here on stand for clients.
const CLIENTS: i64 = 1 << 62;
/// Those before are in regions, in which a byte stands for a set of files. The first region is
/// about the directory itself, and the others are about those in it.
const REGION: i64 = 1 << 33;

/// It lasts until it is dropped.
pub(super) struct Presence(Vec<(File, i64)>);

impl Presence {
    pub(super) fn of_client(directory: &Path, client: u64) -> Self {
        Self::at(File::open(directory).ok().map(|file| (file, client_byte(client))))
    }

    /// Says that a connection has these files open.
    pub(super) fn of_connection(directory: &Path, files: Files) -> Self {
        Self::at(regions(directory).map(|(file, region)| (file, files_byte(region, files))))
    }

    /// Says, on a directory that all of them can see, what a client uses in place of `default`.
    /// `None` if another is using something else.
    #[cfg(unix)]
    pub(super) fn of_substitute(place: &Path, default: &[u8], substitute: &[u8]) -> Option<Self> {
        let region = region_of(default);
        let byte = region + 1 + i64::from(digest(substitute));
        let presence = Self::at(File::open(place).ok().map(|file| (file, byte)));
        let is_alone = !presence.0.iter().any(|(file, _)| has_others(file, region, byte));
        is_alone.then_some(presence)
    }

    fn at(bytes: impl IntoIterator<Item = (File, i64)>) -> Self {
        Self(bytes.into_iter().inspect(|(file, byte)| system::lock(file, *byte, true)).collect())
    }
}

impl Drop for Presence {
    /// Closing is not enough, since a child that was forked shares the lock.
    fn drop(&mut self) {
        self.0.iter().for_each(|(file, byte)| system::lock(file, *byte, false));
    }
}

pub(super) fn has_client(directory: &Path, client: u64) -> bool {
    let byte = client_byte(client);
    File::open(directory).is_ok_and(|file| system::is_locked(&file, byte..byte + 1))
}

/// Whether some connection to this path has other files open than these.
pub(super) fn has_other_files(directory: &Path, files: Files) -> bool {
    regions(directory).any(|(file, region)| has_others(&file, region, files_byte(region, files)))
}

fn has_others(file: &File, region: i64, byte: i64) -> bool {
    system::is_locked(file, region..byte) || system::is_locked(file, byte + 1..region + REGION)
}

fn region_of(name: &[u8]) -> i64 {
    (1 + i64::from(digest(name) >> 4)) * REGION
}

fn client_byte(client: u64) -> i64 {
    CLIENTS + (client >> 3).cast_signed()
}

/// Never the region's first byte, since the system takes an empty range for an endless one.
fn files_byte(region: i64, files: Files) -> i64 {
    region + 1 + i64::from(files.digest())
}

/// The parent still knows of a directory that was deleted. A mount point cannot be, and may
/// stand for another directory in each container.
fn regions(directory: &Path) -> impl Iterator<Item = (File, i64)> {
    let real = directory.canonicalize().ok().filter(|real| !system::may_be_mount_point(real));
    let in_parent = real.and_then(|real| {
        Some((File::open(real.parent()?).ok()?, region_of(real.file_name()?.as_encoded_bytes())))
    });
    File::open(directory).ok().map(|file| (file, 0)).into_iter().chain(in_parent)
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod system {
    use std::ffi::c_int;
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

    use super::{File, Path, Range};

    pub(super) fn lock(file: &File, byte: i64, on: bool) {
        let kind = if on { libc::F_RDLCK } else { libc::F_UNLCK };
        control(file, libc::F_OFD_SETLK, kind, byte..byte + 1);
    }

    pub(super) fn is_locked(file: &File, bytes: Range<i64>) -> bool {
        control(file, libc::F_OFD_GETLK, libc::F_WRLCK, bytes) == Some(libc::F_RDLCK)
    }

    pub(super) fn may_be_mount_point(path: &Path) -> bool {
        let root = StatxAttributes::MOUNT_ROOT;
        !statx(CWD, path, AtFlags::empty(), StatxFlags::empty()).is_ok_and(|found| {
            found.stx_attributes_mask.contains(root) && !found.stx_attributes.contains(root)
        })
    }

    /// Returns the kind of lock that the system answers with.
    #[allow(unsafe_code, reason = "rustix has no locks that belong to an open file")]
    fn control(file: &File, command: c_int, kind: c_int, bytes: Range<i64>) -> Option<c_int> {
        let mut lock = libc::flock {
            l_type: kind.try_into().ok()?,
            l_whence: 0,
            l_start: bytes.start,
            l_len: bytes.end - bytes.start,
            l_pid: 0,
        };
        // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
        let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
        (status == 0).then_some(lock.l_type.into())
    }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
mod system {
    use super::{File, Path, Range};

    pub(super) fn lock(_: &File, _: i64, _: bool) {}

    pub(super) fn is_locked(_: &File, _: Range<i64>) -> bool {
        false
    }

    pub(super) fn may_be_mount_point(_: &Path) -> bool {
        true
    }
}
