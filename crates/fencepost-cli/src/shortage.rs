//! Tells a system that is out of processes, memory or descriptors from other failures.

use std::os::unix::net::UnixStream;
use std::{io, thread};

/// What a store may need beyond those that are in use once an attempt has failed.
const SPARE_DESCRIPTORS: usize = 8;
const SPARE_THREADS: usize = 2;

pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

/// Says what is short, if anything is. Drivers hide that: to SQLite it is a file that will not open.
pub(crate) fn find() -> Option<String> {
    let descriptors = (0..SPARE_DESCRIPTORS / 2).map(|_| UnixStream::pair());
    let descriptors = descriptors.collect::<io::Result<Vec<_>>>().map(drop);
    [("file descriptors", descriptors), ("threads", start_threads(SPARE_THREADS))]
        .into_iter()
        .find_map(|(what, outcome)| {
            let error = outcome.err().filter(is_shortage)?;
            Some(format!("too few {what} are left: {error}"))
        })
}

fn start_threads(count: usize) -> io::Result<()> {
    if count == 0 {
        return Ok(());
    }
    thread::Builder::new().spawn(move || start_threads(count - 1))?.join().unwrap_or(Ok(()))
}
