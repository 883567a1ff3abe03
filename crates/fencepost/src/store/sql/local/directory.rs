//! Where `local:` keeps its files.

use std::fs::DirBuilder;
use std::io;
use std::path::{Path, PathBuf};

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

/// Opens a new file to the group if its directory is a group's: writable by it, and setgid.
/// Whatever the umask, SQLite would let only the owner write.
#[cfg(unix)]
pub(super) fn share(file: &Path) {
    use std::os::unix::fs::PermissionsExt;
    let directory = file.parent().and_then(|directory| directory.metadata().ok());
    if directory.is_some_and(|directory| directory.permissions().mode() & 0o2020 == 0o2020) {
        // It fails on a file that another user has made, and shared.
        let _ = std::fs::set_permissions(file, PermissionsExt::from_mode(0o660));
    }
}

/// Files inherit the directory's rights here.
#[cfg(not(unix))]
pub(super) fn share(_: &Path) {}

pub(super) fn unusable(directory: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::*;
    let (kind, cause) = match error.kind() {
        PermissionDenied | ReadOnlyFilesystem => {
            (ErrorKind::Refused, format!("{error}; local:/DIRECTORY names another"))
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
