//! The directory of a user whose home cannot be written to, as in many containers and services.
//!
//! Only the environment can name one then. A process that lacks that environment is refused, and
//! so is one that would use another directory at the same time.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::presence::Presence;
use super::{directory, former};
use crate::base::error::{Error, ErrorKind, Result};

/// `None` if the default directory is to be used.
pub(super) fn of(default: &Path) -> Result<Option<(PathBuf, Presence)>> {
    // One that exists, or is hidden from this process, may be in use by others.
    let is_missing =
        default.symlink_metadata().is_err_and(|it| matches!(it.kind(), NotFound | NotADirectory));
    let place = directory::nearest(default);
    let is_writable =
        || place.is_dir() && accessat(CWD, place, Access::WRITE_OK, AtFlags::EACCESS).is_ok();
    let Some(substitute) =
        former::directory().filter(|it| it != default && is_missing && !is_writable())
    else {
        return Ok(None);
    };
    let real = directory::create(&substitute).and_then(|()| substitute.canonicalize());
    let real = real.map_err(|error| directory::unusable(&substitute, &error))?;
    let user = format!("{}:{}", rustix::process::geteuid().as_raw(), default.display());
    let presence = Presence::of_substitute(place, user.as_bytes(), real.as_os_str().as_bytes());
    let presence = presence.ok_or_else(|| {
        let problem = format!(
            "local: cannot make {default:?}, and another process of this user has a HOME or \
             XDG_STATE_HOME that leads elsewhere than {substitute:?}, so their locks would not \
             exclude each other: give each a store, as local:/DIRECTORY"
        );
        Error::new(ErrorKind::Refused, problem)
    })?;
    Ok(Some((substitute, presence)))
}
