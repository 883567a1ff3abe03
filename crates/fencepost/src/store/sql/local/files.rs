//! Which files bear the database's three names at present.

use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};

pub(super) const DATABASE: &str = "fencepost.db";
pub(super) const LOG: &str = "fencepost.db-wal";
pub(super) const INDEX: &str = "fencepost.db-shm";

/// Their inodes. No other file can get the number of one that a connection has open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Files {
    pub log: Option<u64>,
    pub index: Option<u64>,
    pub database: Option<u64>,
}

impl Files {
    /// The database is made first and read last, so a new log is never seen without it.
    pub(super) fn of(directory: &Path) -> io::Result<Self> {
        let [log, index, database] =
            [LOG, INDEX, DATABASE].map(|name| match directory.join(name).metadata() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                found => found.map(|metadata| Some(inode(&metadata))),
            });
        Ok(Self { log: log?, index: index?, database: database? })
    }

    pub(super) fn are_complete(self) -> bool {
        self.log.is_some() && self.index.is_some() && self.database.is_some()
    }

    pub(super) fn are_absent(self) -> bool {
        self.log.is_none() && self.database.is_none()
    }

    /// The same in every process and version.
    pub(super) fn digest(self) -> u32 {
        let inodes = [self.database, self.log, self.index];
        digest(&inodes.map(|inode| inode.unwrap_or(0).to_be_bytes()).concat())
    }
}

pub(super) fn digest(bytes: &[u8]) -> u32 {
    let hash = Sha256::digest(bytes);
    u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]])
}

#[cfg(unix)]
fn inode(metadata: &std::fs::Metadata) -> u64 {
    std::os::unix::fs::MetadataExt::ino(metadata)
}

/// An open file cannot be deleted here.
#[cfg(not(unix))]
fn inode(_: &std::fs::Metadata) -> u64 {
    0
}
