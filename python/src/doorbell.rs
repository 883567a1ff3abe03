//! How an event loop hears that a call can go on, without being called from another thread.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::fork::Owned;

/// A socket that turns readable when a call has been woken, and the numbers of those calls.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Doorbell {
    bell: Owned<Arc<Bell>>,
    chime: RawFd,
}

struct Bell {
    button: UnixStream,
    chime: UnixStream,
    woken: Mutex<Vec<u64>>,
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> PyResult<Self> {
        let (button, chime) = UnixStream::pair()?;
        button.set_nonblocking(true)?;
        chime.set_nonblocking(true)?;
        let bell = Arc::new(Bell { button, chime, woken: Mutex::default() });
        Ok(Self { chime: bell.chime.as_raw_fd(), bell: Owned::new(bell) })
    }

    fn fileno(&self) -> RawFd {
        self.chime
    }

    /// A forked child shares the socket, and must leave the rings to its parent.
    fn answer(&self) -> Vec<u64> {
        let woken = self.bell.with(|bell| {
            // Before the numbers are taken, so that no ring for a later one is swallowed.
            let _ = (&bell.chime).read(&mut [0; 64]);
            std::mem::take(&mut *bell.woken())
        });
        woken.unwrap_or_default()
    }
}

impl Doorbell {
    pub(crate) fn waker(&self, number: u64) -> Waker {
        let ring = self.bell.with(|bell| Arc::new(Ring(bell.clone(), number)).into());
        ring.unwrap_or_else(|| Waker::noop().clone())
    }
}

impl Bell {
    fn woken(&self) -> MutexGuard<'_, Vec<u64>> {
        self.woken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Ring(Arc<Bell>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let mut woken = self.0.woken();
        let is_first = woken.is_empty();
        woken.push(self.1);
        drop(woken);
        if is_first {
            // A socket that is full is readable already.
            let _ = (&self.0.button).write(&[0]);
        }
    }
}
