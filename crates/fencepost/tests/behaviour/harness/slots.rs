//! Keeps the suite from starving its own servers.
//!
//! A few cases at once keep the processors busy, while dozens may wait for a lease to end. So a
//! case starts in one of a few slots, and gives that up once it shows that it will mostly wait: by
//! taking a short lease or a faulty link, or by sleeping for a second. The numbers are fixed, and
//! leave the servers prompt even if the suite gets less than one core.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, mpsc};
use std::time::Duration;

static COMPUTING: Limit = Limit::new(4);
/// Those that wait still renew and poll.
static RUNNING: Limit = Limit::new(48);
/// A case that will wait keeps its slot for this much longer, while it sets its scene.
const SETTING_UP: Duration = Duration::from_millis(150);

thread_local! {
    static OCCUPANT: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) };
}

struct Limit {
    free: Mutex<usize>,
    freed: Condvar,
}

struct Permit(&'static Limit);

impl Limit {
    const fn new(permits: usize) -> Self {
        Self { free: Mutex::new(permits), freed: Condvar::new() }
    }

    fn acquire(&'static self) -> Permit {
        *self.freed.wait_while(self.free.lock().unwrap(), |free| *free == 0).unwrap() -= 1;
        Permit(self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *self.0.free.lock().unwrap() += 1;
        self.0.freed.notify_one();
    }
}

/// The case's end of a slot.
pub(super) struct Slot {
    will_wait: mpsc::Sender<()>,
    _running: Permit,
}

impl Slot {
    /// Runs the case on this thread, which must end with it.
    pub(super) fn run<T>(self, case: impl FnOnce() -> T) -> T {
        OCCUPANT.set(Some(self.will_wait));
        case()
    }
}

/// Waits for a slot, lets `start` start a case in it, and returns when the case has given it up.
pub(super) fn start_in_slot<T>(start: impl FnOnce(Slot) -> T) -> T {
    let (_running, _computing) = (RUNNING.acquire(), COMPUTING.acquire());
    let (will_wait, waits) = mpsc::channel();
    let started = start(Slot { will_wait, _running });
    if waits.recv().is_ok() {
        std::thread::sleep(SETTING_UP);
    }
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
