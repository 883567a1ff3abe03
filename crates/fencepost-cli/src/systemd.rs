//! What differs when systemd is our parent.

use std::env;
use std::os::unix::process::parent_id;

/// Whether we are the main process of a unit. Its children inherit both variables.
pub(crate) fn is_main_process() -> bool {
    match env::var("SYSTEMD_EXEC_PID") {
        Ok(id) => id == std::process::id().to_string(),
        // Versions before 248.
        Err(_) => env::var_os("INVOCATION_ID").is_some() && parent_id() == 1,
    }
}

/// Whether death by this signal is a clean stop to systemd. An exit with 128 + signal is not.
pub(crate) fn is_clean(signal: i32) -> bool {
    [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGPIPE].contains(&signal)
}
