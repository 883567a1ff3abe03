//! The library's log, kept until a Python thread fetches it.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use tokio::sync::Notify;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{dynamic_filter_fn, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::call::Call;
use crate::fork::PerProcess;

/// Later lines are dropped until Python has fetched these.
const MOST_LINES: usize = 10_000;

static BACKLOG: PerProcess<Backlog> = PerProcess::new();
static IS_VERBOSE: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Backlog {
    /// Each with its level, as `logging` numbers them.
    lines: Mutex<Vec<(u8, String)>>,
    added: Notify,
}

fn lines() -> MutexGuard<'static, Vec<(u8, String)>> {
    BACKLOG.get().lines.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn install() {
    let format = tracing_subscriber::fmt::layer().without_time().with_level(false);
    let subscriber = tracing_subscriber::registry()
        .with(format.with_target(false).with_ansi(false).with_writer(Lines))
        .with(dynamic_filter_fn(|it, _| *it.level() <= Level::INFO || IS_VERBOSE.load(Relaxed)))
        .with(filter_fn(|it| it.target().starts_with("fencepost")));
    // The module has its own copy of `tracing`, so only an earlier import can have set one.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Whether to write debug lines, which cost time.
#[pyfunction]
pub(crate) fn set_verbose(is_verbose: bool) {
    IS_VERBOSE.store(is_verbose, Relaxed);
}

/// Ends once a line has been added since the last such call.
#[pyfunction]
pub(crate) fn log_waiting() -> Call {
    Call::unit(async {
        BACKLOG.get().added.notified().await;
        Ok(())
    })
}

#[pyfunction]
pub(crate) fn take_log() -> Vec<(u8, String)> {
    std::mem::take(&mut lines())
}

struct Lines;

/// It is written in one piece.
struct Line(Level);

impl MakeWriter<'_> for Lines {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line(Level::INFO)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Line {
        Line(*event.level())
    }
}

impl Write for Line {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let level = match self.0 {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut lines = lines();
        if lines.len() < MOST_LINES {
            lines.push((level, String::from_utf8_lossy(text).trim().to_owned()));
        }
        drop(lines);
        BACKLOG.get().added.notify_one();
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
