//! Python's end of the [relay](crate::relay): the fence, the row lock and run-once, step by step.

use std::task::{Context, Poll, Waker};

use fencepost::transaction::SqlError;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::convert::{Json, OrRaise, Seconds, exception, raise};
use crate::fork::Owned;
use crate::guard::Held;
use crate::once::Once;
use crate::relay::{self, Link, Operation, Reply, Step};

/// Something to do in a transaction.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Request(Operation);

#[pymethods]
impl Request {
    #[staticmethod]
    fn fence(py: Python<'_>, held: &Held, idle_timeout: Option<Seconds>) -> PyResult<Self> {
        Ok(Self(Operation::Fence(held.view(py)?, idle_timeout.map(|it| it.0))))
    }

    #[staticmethod]
    fn fence_stamp(py: Python<'_>, stamp: &str, idle_timeout: Option<Seconds>) -> PyResult<Self> {
        Ok(Self(Operation::FenceStamp(stamp.parse().or_raise(py)?, idle_timeout.map(|it| it.0))))
    }

    #[staticmethod]
    fn lock(name: String, timeout: Option<Seconds>) -> Self {
        Self(Operation::Lock(name, timeout.map(|it| it.0)))
    }

    #[staticmethod]
    fn run(once: &Once) -> Self {
        Self(Operation::Run(once.clone()))
    }

    #[staticmethod]
    fn record(once: &Once) -> Self {
        Self(Operation::Record(once.clone()))
    }

    #[staticmethod]
    fn forget(once: &Once) -> Self {
        Self(Operation::Forget(once.clone()))
    }

    #[staticmethod]
    fn create_tables() -> Self {
        Self(Operation::CreateTables)
    }
}

/// The kind of step, and its statement, value or exception. The flag: the transaction must not commit.
type Next = (&'static str, Py<PyAny>, bool);

/// One request, with those that its work makes. Each method gives the next step.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Exchange {
    link: Link,
    future: Owned<BoxFuture<'static, Step>>,
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(py: Python<'_>, dialect: &str, request: &Request) -> PyResult<Self> {
        let link = Link::default();
        let future = relay::start(dialect.parse().or_raise(py)?, link.clone(), request.0.clone());
        Ok(Self { link, future: Owned::new(future) })
    }

    fn start(&self, py: Python<'_>) -> PyResult<Next> {
        self.advance(py, None)
    }

    fn nest(&self, py: Python<'_>, request: &Request) -> PyResult<Next> {
        self.advance(py, Some(Reply::Nested(request.0.clone())))
    }

    fn rows(&self, py: Python<'_>, values: Vec<String>) -> PyResult<Next> {
        self.advance(py, Some(Reply::Rows(Ok(values))))
    }

    /// `code` is the database's. Without one, the connection has failed.
    fn failed(&self, code: Option<&str>, message: &str, cause: Bound<'_, PyAny>) -> PyResult<Next> {
        let error = match code {
            Some(code) => SqlError::database(code, message),
            None => SqlError::connection(message),
        };
        let py = cause.py();
        self.advance(py, Some(Reply::Rows(Err(error.caused_by(PyErr::from_value(cause))))))
    }

    /// `None` if the work raised.
    fn worked(&self, py: Python<'_>, result: Option<Json>) -> PyResult<Next> {
        self.advance(py, Some(Reply::Worked(result)))
    }
}

impl Exchange {
    fn advance(&self, py: Python<'_>, reply: Option<Reply>) -> PyResult<Next> {
        self.link.turn().reply = reply;
        let context = &mut Context::from_waker(Waker::noop());
        let step = match self.future.with(|future| future.poll_unpin(context)) {
            Some(Poll::Ready(last)) => self.future.take().map(|_| last),
            Some(Poll::Pending) => self.link.turn().step.take(),
            None => None,
        };
        let ended = || raise(py, "Invalid", "this call has ended, or is the parent process's");
        Ok(match step.ok_or_else(ended)? {
            Step::Statement(sql) => ("statement", sql.into_py_any(py)?, false),
            Step::Work => ("work", py.None(), false),
            Step::Done { outcome: Ok(value), must_roll_back } => {
                ("done", value.into_py_any(py)?, must_roll_back)
            }
            Step::Done { outcome: Err(error), must_roll_back } => {
                ("failed", exception(py, &error).into_py_any(py)?, must_roll_back)
            }
        })
    }
}

#[pyfunction]
pub(crate) fn schema(py: Python<'_>, dialect: &str) -> PyResult<String> {
    Ok(fencepost::schema(dialect.parse().or_raise(py)?))
}
