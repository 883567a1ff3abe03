//! A limit on the size of files, as `ulimit -f` sets, counts as a full disk.
//!
//! The system ends a process that writes past it with SIGXFSZ. A library must not change what a
//! signal does to the whole process, so the writes that could are kept from raising it.

use std::io;

/// More than any of our files has, but for SQLite's.
const SMALL_FILE_BYTES: u64 = 1024;

#[cfg(unix)]
pub(super) fn file_size() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current
}

#[cfg(not(unix))]
pub(super) fn file_size() -> Option<u64> {
    None
}

/// Fails if a small file would not fit.
pub(super) fn check_room() -> io::Result<()> {
    match file_size() {
        Some(bytes) if bytes < SMALL_FILE_BYTES => Err(io::Error::other(describe(bytes))),
        _ => Ok(()),
    }
}

pub(super) fn describe(bytes: u64) -> String {
    format!("ulimit -f lets this process write no file past {bytes} bytes")
}

/// Threads that `future` starts have the signal blocked, so their writes fail instead.
#[cfg(unix)]
#[allow(unsafe_code, reason = "neither the standard library nor rustix has signal masks")]
pub(super) async fn without_size_signal<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    let polls = std::future::poll_fn(|context| {
        // SAFETY: zeroes are a valid set of signals, and each pointer is to one.
        let before = unsafe {
            let [mut blocked, mut before] = std::mem::zeroed::<[libc::sigset_t; 2]>();
            libc::sigemptyset(&raw mut blocked);
            libc::sigaddset(&raw mut blocked, libc::SIGXFSZ);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut before);
            before
        };
        let poll = future.as_mut().poll(context);
        // SAFETY: the first pointer is to a set, and the second may be null.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut())
        };
        poll
    });
    polls.await
}

#[cfg(not(unix))]
pub(super) async fn without_size_signal<T>(future: impl Future<Output = T>) -> T {
    future.await
}
