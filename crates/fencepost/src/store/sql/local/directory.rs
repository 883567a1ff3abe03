//! Where `local:` keeps its files.

use std::fs::DirBuilder;
use std::io;
use std::path::{Path, PathBuf};

#[cfg(unix)]
use super::files::{DATABASE, INDEX, LOG};
use crate::base::error::{Error, ErrorKind, Result};
use crate::store::StoreUrl;

/// The directory that the URL names. It is absolute, so the process may change its own.
pub(super) fn of(url: &StoreUrl) -> Result<PathBuf> {
    url.refuse_other_options(&[])?;
    if !url.hosts.is_empty() || url.user.is_some() || url.password.is_some() {
        return Err(Error::invalid("local: takes no host; write local: or local:/DIRECTORY"));
    }
    let given = Path::new(&url.path);
    // A shell leaves the ~ in local:~/locks alone.
    let path = match given.strip_prefix("~") {
        Ok(rest) => dirs::home_dir().map(|home| home.join(rest)),
        Err(_) if url.path.is_empty() => super::home::default_directory().map_err(|error| {
            Error::unreachable(format!("this user's home cannot be looked up: {error}"))
        })?,
        Err(_) if url.path.starts_with('~') => {
            return Err(Error::invalid("local: expands ~/ but not ~USER; write the whole path"));
        }
        Err(_) => Some(given.to_owned()),
    };
    let path = path.ok_or_else(|| {
        Error::invalid("this user has no home directory for local:; write local:/DIRECTORY")
    })?;
    std::path::absolute(&path).map_err(|error| unusable(&path, &error))
}

/// The path, or else the closest one above it that exists.
#[cfg(unix)]
pub(super) fn nearest(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

/// Creates it for this user alone. One that exists keeps its mode, so that users can share it.
pub(super) fn create(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)
}

/// Opens a new file to those whose directory it is in.
///
/// Root gives it to the directory's owner, whom `sudo` would otherwise lock out. A group gets it if
/// the directory is writable by it and setgid: whatever the umask, SQLite lets only the owner write.
#[cfg(unix)]
pub(super) fn share(file: &Path) {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
    let Some(directory) = file.parent().and_then(|it| it.metadata().ok()) else { return };
    // Either fails on a file that another user has made, and shared.
    if directory.mode() & 0o2020 == 0o2020 {
        let _ = std::fs::set_permissions(file, PermissionsExt::from_mode(0o660));
    }
    if rustix::process::geteuid().is_root() && directory.uid() != 0 {
        let _ = lchown(file, Some(directory.uid()), Some(directory.gid()));
    }
}

/// Names the first of the store's files that this process may not write, and its owner.
#[cfg(unix)]
pub(super) fn closed_file(directory: &Path) -> Option<String> {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    let files = [DATABASE, LOG, INDEX].map(|name| directory.join(name));
    [nearest(directory).to_owned()].into_iter().chain(files).find_map(|path| {
        let owner = std::os::unix::fs::MetadataExt::uid(&path.metadata().ok()?);
        let access = Access::READ_OK | Access::WRITE_OK;
        let error = io::Error::from(accessat(CWD, &path, access, AtFlags::EACCESS).err()?);
        Some(format!("{path:?} belongs to user {owner}, and this one cannot write to it: {error}"))
    })
}

#[cfg(not(unix))]
pub(super) fn closed_file(directory: &Path) -> Option<String> {
    Some(format!("{directory:?}"))
}

/// Files inherit the directory's rights here.
#[cfg(not(unix))]
pub(super) fn share(_: &Path) {}

pub(super) fn unusable(directory: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::*;
    let (kind, cause) = match error.kind() {
        PermissionDenied | ReadOnlyFilesystem => {
            let cause = closed_file(directory).unwrap_or_else(|| error.to_string());
            (ErrorKind::Refused, format!("{cause}; local:/DIRECTORY names another"))
        }
        AlreadyExists if directory.is_symlink() => (
            ErrorKind::Invalid,
            "it is a link to no directory; restore that, or delete the link to start afresh"
                .to_owned(),
        ),
        AlreadyExists | NotADirectory => (ErrorKind::Invalid, "it is not a directory".to_owned()),
        InvalidInput | InvalidFilename | NotFound => (ErrorKind::Invalid, error.to_string()),
        _ => (ErrorKind::Unreachable, error.to_string()),
    };
    Error::new(kind, format!("local: cannot use {directory:?}: {cause}"))
}
