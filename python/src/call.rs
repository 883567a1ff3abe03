//! One of the library's futures, which Python polls on its own thread.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyType};

use crate::convert::{OrRaise, Seconds, raise};
use crate::doorbell::Doorbell;
use crate::fork::Owned;

/// How long Ctrl-C may go unnoticed.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

type Answer = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// Nothing happens until it is polled, and its result goes straight to the poller. So a caller
/// that is cancelled cannot strand a guard.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Call(Owned<BoxFuture<'static, fencepost::Result<Answer>>>);

impl Call {
    pub(crate) fn new<T>(
        future: impl Future<Output = fencepost::Result<T>> + Send + 'static,
    ) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let answer = |value: T| -> Answer { Box::new(|py| value.into_py_any(py)) };
        Self(Owned::new(future.map_ok(answer).boxed()))
    }

    /// For a future with no value, where PyO3 would give an empty tuple.
    pub(crate) fn unit(
        future: impl Future<Output = fencepost::Result<()>> + Send + 'static,
    ) -> Self {
        Self::new(future.map_ok(|()| None::<bool>))
    }

    fn advance(&self, py: Python<'_>, waker: &Waker) -> PyResult<Option<Py<PyAny>>> {
        match self.0.with(|future| future.poll_unpin(&mut Context::from_waker(waker))) {
            Some(Poll::Pending) => Ok(None),
            Some(Poll::Ready(outcome)) => {
                self.cancel();
                outcome.or_raise(py)?(py).map(Some)
            }
            None => Err(raise(py, "Invalid", "this call has ended, or is the parent process's")),
        }
    }

    fn block(&self, py: Python<'_>, deadline: Option<Instant>) -> PyResult<Option<Py<PyAny>>> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let (started, mut hears_signals) = (Instant::now(), None);
        loop {
            if let Some(value) = self.advance(py, &waker)? {
                return Ok(Some(value));
            }
            let now = Instant::now();
            let left = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(now));
            if left.is_zero() {
                return Ok(None);
            }
            // Asked only of a long wait, to keep the other threads from waking for nothing.
            if hears_signals.is_none() && now - started >= SIGNAL_CHECK {
                hears_signals = Some(is_main_thread(py)?);
                // Python code has run, and a call in it may have used up our wake-up.
                continue;
            }
            let pause = if hears_signals == Some(false) { left } else { left.min(SIGNAL_CHECK) };
            py.detach(|| thread::park_timeout(pause));
            py.check_signals()?;
        }
    }
}

#[pymethods]
impl Call {
    /// Blocks without the GIL, and gives the result, or `None` after `timeout`.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Option<Py<PyAny>>> {
        let outcome = self.block(py, timeout.and_then(|it| Instant::now().checked_add(it.0)));
        self.cancel();
        outcome
    }

    /// Gives `(result,)`, or else `None` and later rings the doorbell with `number`.
    fn poll(
        &self,
        py: Python<'_>,
        doorbell: &Doorbell,
        number: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        Ok(self.advance(py, &doorbell.waker(number))?.map(|value| (value,)))
    }

    /// Drops the future, which gives up its place in line and whatever it was granted.
    fn cancel(&self) {
        drop(self.0.take());
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        result: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, result)
    }
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    let main = threading.call_method0("main_thread")?.getattr("ident")?;
    main.eq(threading.call_method0("get_ident")?)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
