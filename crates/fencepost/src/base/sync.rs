//! Locking that cannot panic, for code that runs in `Drop`.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: no critical section in this crate leaves its data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
