//! Locks that are held.

use fencepost::MultiHeld;
use futures_util::TryFutureExt;
use pyo3::prelude::*;

use crate::call::Call;
use crate::convert::{OrRaise, raise};
use crate::fork::Owned;

#[derive(Clone)]
pub(crate) enum View {
    One(fencepost::Held),
    Many(MultiHeld),
}

/// A view of one lock or of those of a `lock_all`, which cannot release them.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Held(Owned<View>);

impl Held {
    pub(crate) fn one(held: fencepost::Held) -> Self {
        Self(Owned::new(View::One(held)))
    }

    pub(crate) fn view(&self, py: Python<'_>) -> PyResult<View> {
        let inherited = || raise(py, "Lost", "the lock is the parent process's: take it anew");
        self.0.with(|view| view.clone()).ok_or_else(inherited)
    }

    fn only(&self, py: Python<'_>) -> PyResult<fencepost::Held> {
        match self.view(py)? {
            View::One(held) => Ok(held),
            View::Many(_) => Err(raise(py, "Invalid", "this holds several locks: use of(name)")),
        }
    }
}

#[pymethods]
impl Held {
    fn token(&self, py: Python<'_>) -> PyResult<i64> {
        Ok(self.only(py)?.token().into())
    }

    fn stamp(&self, py: Python<'_>) -> PyResult<String> {
        Ok(self.only(py)?.stamp().or_raise(py)?.to_string())
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        match self.view(py)? {
            View::One(held) => held.check().or_raise(py),
            View::Many(all) => all.check().or_raise(py),
        }
    }

    fn remaining(&self) -> f64 {
        let left = self.0.with(|view| match view {
            View::One(held) => held.remaining(),
            View::Many(all) => all.remaining(),
        });
        left.unwrap_or_default().as_secs_f64()
    }

    /// It ends only by raising the loss.
    fn lost(&self, py: Python<'_>) -> PyResult<Call> {
        let view = self.view(py)?;
        Ok(Call::unit(async move {
            Err(match view {
                View::One(held) => held.lost().await,
                View::Many(all) => all.lost().await,
            })
        }))
    }

    fn of(&self, py: Python<'_>, name: &str) -> PyResult<Self> {
        let View::Many(all) = self.view(py)? else {
            return Err(raise(py, "Invalid", "only the guard of lock_all has of(name)"));
        };
        let missing = || raise(py, "Invalid", &format!("{name:?} is not among these locks"));
        all.get(name).cloned().map(Self::one).ok_or_else(missing)
    }
}

enum Locks {
    One(fencepost::Guard),
    Many(fencepost::MultiGuard),
}

/// Keeps the locks until it is released or dropped.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Guard {
    locks: Owned<Locks>,
    view: Held,
}

impl Guard {
    pub(crate) fn one(guard: fencepost::Guard) -> Self {
        Self { view: Held::one(guard.held()), locks: Owned::new(Locks::One(guard)) }
    }

    pub(crate) fn many(all: fencepost::MultiGuard) -> Self {
        Self { view: Held(Owned::new(View::Many(all.held()))), locks: Owned::new(Locks::Many(all)) }
    }
}

#[pymethods]
impl Guard {
    fn held(&self, py: Python<'_>) -> PyResult<Held> {
        Ok(Held(Owned::new(self.view.view(py)?)))
    }

    /// Whether this process has yet to release it.
    fn is_open(&self) -> bool {
        self.locks.with(|_| ()).is_some()
    }

    /// Does nothing a second time, or in a forked child.
    fn release(&self) -> Call {
        let locks = self.locks.take();
        Call::unit(async move {
            match locks {
                Some(Locks::One(guard)) => guard.release().await,
                Some(Locks::Many(all)) => all.release().await,
                None => Ok(()),
            }
        })
    }

    fn downgrade(&self, py: Python<'_>) -> PyResult<Call> {
        self.view.only(py)?;
        match self.locks.take() {
            Some(Locks::One(guard)) => Ok(Call::new(guard.downgrade().map_ok(Self::one))),
            _ => Err(raise(py, "Lost", "the lock has been released")),
        }
    }
}
