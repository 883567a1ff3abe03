//! Keeps the suite from starving its own servers.
//!
//! A few cases at once keep the processors busy, while hundreds may wait for a lease to end. So a
//! case starts in one of a fixed number of slots, and gives that up once it shows that it will
//! mostly wait: by taking a short lease or a faulty link, or by sleeping for a second.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, mpsc};
use std::time::Duration;

const SLOTS: usize = 6;
/// A case that will wait keeps its slot for this much longer, while it sets its scene.
const SETTING_UP: Duration = Duration::from_millis(250);

static TAKEN: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

thread_local! {
    static OCCUPANT: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) };
}

/// The case's end of a slot.
pub(super) struct Slot(mpsc::Sender<()>);

impl Slot {
    /// Gives it to the case on this thread, until the thread ends.
    pub(super) fn occupy(self) {
        OCCUPANT.set(Some(self.0));
    }
}

/// Waits for a slot, lets `start` start a case in it, and returns when the case has given it up.
pub(super) fn start_in_slot<T>(start: impl FnOnce(Slot) -> T) -> T {
    *FREED.wait_while(TAKEN.lock().unwrap(), |taken| *taken == SLOTS).unwrap() += 1;
    let (occupant, will_wait) = mpsc::channel();
    let started = start(Slot(occupant));
    if will_wait.recv().is_ok() {
        std::thread::sleep(SETTING_UP);
    }
    *TAKEN.lock().unwrap() -= 1;
    FREED.notify_one();
    started
}

/// Says that the case on this thread mostly waits from here on, so that another may start.
pub(crate) fn mostly_waits() {
    if let Some(occupant) = OCCUPANT.take() {
        let _ = occupant.send(());
    }
}

pub(crate) fn sleep(time: Duration) -> tokio::time::Sleep {
    if time >= Duration::from_secs(1) {
        mostly_waits();
    }
    tokio::time::sleep(time)
}
