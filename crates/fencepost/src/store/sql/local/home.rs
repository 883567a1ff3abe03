//! The default directory, which depends on the user alone.

use std::io;
use std::path::PathBuf;

/// `None` for a user with no home.
#[cfg(unix)]
pub(super) fn default_directory() -> io::Result<Option<PathBuf>> {
    let state =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/state" };
    // Cron and sudo, which change HOME, refuse a user who is not listed.
    let home = listed_home()?.or_else(|| std::env::var_os("HOME").map(PathBuf::from));
    Ok(home.filter(|home| home.is_absolute()).map(|home| home.join(state).join("fencepost")))
}

#[cfg(not(unix))]
pub(super) fn default_directory() -> io::Result<Option<PathBuf>> {
    Ok(dirs::data_local_dir().map(|state| state.join("fencepost")))
}

/// The effective user's home in the user database. A lookup that fails is not a missing entry.
#[cfg(unix)]
#[allow(unsafe_code, reason = "the standard library prefers HOME, and hides failures")]
fn listed_home() -> io::Result<Option<PathBuf>> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    let user = rustix::process::geteuid().as_raw();
    let (mut entry, mut strings) = (std::mem::MaybeUninit::uninit(), vec![0; 64 * 1024]);
    let mut found = std::ptr::null_mut();
    // SAFETY: each pointer is to memory of the size that the call expects or is given.
    let status = unsafe {
        libc::getpwuid_r(user, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found)
    };
    if !matches!(status, 0 | libc::ENOENT | libc::ESRCH) {
        return Err(io::Error::from_raw_os_error(status));
    }
    // SAFETY: `found` is null or points to `entry`, whose strings are null or in `strings`.
    let home = unsafe {
        found
            .as_ref()
            .filter(|entry| !entry.pw_dir.is_null())
            .map(|entry| CStr::from_ptr(entry.pw_dir))
    };
    Ok(home.map(|home| OsStr::from_bytes(home.to_bytes()).into()))
}
