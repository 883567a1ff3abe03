//! Keeping a forked child away from its parent's clients and locks.
//!
//! The child has their memory but none of their threads, and a mutex in there may be locked for
//! good. So it neither uses nor drops any of it.

use std::process;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// A value that only the process that made it can reach or drop.
pub(crate) struct Owned<T> {
    pid: u32,
    value: Mutex<Option<T>>,
}

impl<T> Owned<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { pid: process::id(), value: Mutex::new(Some(value)) }
    }

    fn is_inherited(&self) -> bool {
        self.pid != process::id()
    }

    /// `None` in a child, and once the value has been taken. `use_it` must not run Python code,
    /// which could hand the GIL to a thread that then waits here.
    pub(crate) fn with<R>(&self, use_it: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.slot()?.as_mut().map(use_it)
    }

    /// Looks at the value also in a child. `look` must take no lock.
    pub(crate) fn peek<R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        self.value.try_lock().ok()?.as_ref().map(look)
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.slot()?.take()
    }

    fn slot(&self) -> Option<MutexGuard<'_, Option<T>>> {
        (!self.is_inherited()).then(|| self.value.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}

/// A static of which each process has its own. It is a chain, since a lock could not be shared.
pub(crate) struct PerProcess<T>(OnceLock<Box<(u32, T, Self)>>);

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get(&self) -> &T {
        let here = process::id();
        let (pid, value, next) =
            &**self.0.get_or_init(|| Box::new((here, T::default(), Self::new())));
        if *pid == here { value } else { next.get() }
    }
}
