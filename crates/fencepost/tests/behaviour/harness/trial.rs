//! One case on one deployment, with each of its primitives.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use super::case::Case;
use super::env::Env;
use super::primitive::Primitive;
use super::slots::{Slot, start_in_slot};

const LONGEST_CASE: Duration = Duration::from_secs(240);

thread_local! {
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Keeps the place of each panic, so that the list of failures at the end can give it.
pub(super) fn remember_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(Some(panic.to_string()));
        print(panic);
    }));
}

/// Runs `work`, and gives what it panicked with as an error.
pub(super) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        // A panic that was passed on from another thread has only its message.
        let passed_on = payload.downcast::<String>().ok().map(|message| *message);
        LAST_PANIC.take().or(passed_on).unwrap_or_else(|| "it panicked".to_owned())
    })
}

pub(super) fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// Each primitive gets a thread, since a case may block, and an `Env` with a namespace of its own.
pub(super) fn play(
    name: &str,
    case: Case,
    env: impl Fn(Primitive) -> Env + Sync,
) -> Result<(), String> {
    let play_one = |primitive| {
        let env = env(primitive);
        let body = async { tokio::time::timeout(LONGEST_CASE, (case.body)(env)).await };
        runtime().block_on(body).expect("the case hangs");
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let start = |primitive, slot: Slot| {
            let thread = thread::Builder::new().name(format!("{name} ({primitive:?})"));
            thread.spawn_scoped(scope, move || {
                slot.run(|| catch(|| play_one(primitive)))
                    .err()
                    .map(|panic| format!("{primitive:?}: {panic}"))
            })
        };
        // So the primitives of a case that computes take turns, and the others wait together.
        let in_slot = |&primitive| start_in_slot(|slot| start(primitive, slot)).unwrap();
        let threads: Vec<_> = case.primitives.iter().map(in_slot).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}
