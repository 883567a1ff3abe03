//! Stderr, written by a thread of its own, so that a reader who stalls delays no renewal, record
//! or signal.

use std::fmt;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::escape::escaped;
use crate::signals::with_ttou_blocked;

/// How long a line is waited for, so that it normally comes before the command's next output.
const LINE_TIMEOUT: Duration = Duration::from_millis(20);
/// Lines that arrive while this much is unwritten are dropped.
const MOST_UNWRITTEN_BYTES: usize = 1 << 20;

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { bytes: Vec::new(), has_writer: false, is_busy: false });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    bytes: Vec<u8>,
    has_writer: bool,
    /// Whether anything is unwritten, here or in the writer's hands.
    is_busy: bool,
}

/// Writes one line to stderr.
macro_rules! say {
    ($($words:tt)*) => { $crate::stderr::say_line(format_args!($($words)*)) };
}
pub(crate) use say;

pub(crate) fn say_line(words: fmt::Arguments<'_>) {
    let line = format!("fencepost: {}\n", escaped(&words.to_string()));
    // There is nowhere left to report this failure.
    let _ = Stderr.write_all(line.as_bytes());
}

/// It can be written while the command has the terminal, and never blocks for long.
pub(crate) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        queue.has_writer = queue.has_writer || thread::Builder::new().spawn(write_for_ever).is_ok();
        if !queue.has_writer {
            // The system is out of threads, which is probably what this line is to say.
            return with_ttou_blocked(|| io::stderr().write(bytes));
        }
        if queue.bytes.len() < MOST_UNWRITTEN_BYTES {
            queue.bytes.extend(bytes);
        }
        let was_busy = std::mem::replace(&mut queue.is_busy, true);
        drop(queue);
        CHANGED.notify_all();
        if !was_busy {
            drain_within(LINE_TIMEOUT);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits until everything is written, but no longer than this.
pub(crate) fn drain_within(time: Duration) {
    drop(CHANGED.wait_timeout_while(queue(), time, |queue| queue.is_busy));
}

fn write_for_ever() {
    loop {
        let waiting = CHANGED.wait_while(queue(), |queue| queue.bytes.is_empty());
        let bytes = std::mem::take(&mut waiting.unwrap_or_else(PoisonError::into_inner).bytes);
        // There is nowhere left to report this failure.
        let _ = with_ttou_blocked(|| io::stderr().write_all(&bytes));
        let mut queue = queue();
        queue.is_busy = !queue.bytes.is_empty();
        CHANGED.notify_all();
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
