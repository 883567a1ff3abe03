//! Keeps the suite from starving its own servers.
//!
//! A few cases at once keep the processors busy, while hundreds may wait for a lease to end. So a
//! case starts in one of a fixed number of slots, and gives that up once it shows that it will
//! mostly wait: by taking a short lease or a faulty link, or by sleeping for a second.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, mpsc};
use std::time::Duration;

const SLOTS: usize = 8;

static TAKEN: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

thread_local! {
    static HELD: Cell<Option<Slot>> = const { Cell::new(None) };
}

pub(super) struct Slot {
    _hangs_up: mpsc::Sender<()>,
}

impl Slot {
    /// Waits for one. The receiver is disconnected when it is given up.
    pub(super) fn take() -> (Self, mpsc::Receiver<()>) {
        *FREED.wait_while(TAKEN.lock().unwrap(), |taken| *taken == SLOTS).unwrap() += 1;
        let (sender, given_up) = mpsc::channel();
        (Self { _hangs_up: sender }, given_up)
    }

    /// Gives it to the case on this thread.
    pub(super) fn occupy(self) {
        HELD.set(Some(self));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap() -= 1;
        FREED.notify_one();
    }
}

/// Says that the case on this thread mostly waits from here on, so that another may start.
pub(crate) fn mostly_waits() {
    HELD.take();
}

pub(crate) fn sleep(time: Duration) -> tokio::time::Sleep {
    if time >= Duration::from_secs(1) {
        mostly_waits();
    }
    tokio::time::sleep(time)
}
