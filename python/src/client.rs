//! A client, and the calls that start from it.

use std::os::fd::{AsRawFd, RawFd};

use fencepost::{Acquire, Token};
use futures_util::TryFutureExt;
use pyo3::prelude::*;

use crate::call::Call;
use crate::convert::{OrRaise, Seconds, Shown, Term, raise};
use crate::fork::Owned;
use crate::guard::Guard;
use crate::once::Once;

#[pyclass(frozen, from_py_object, module = "fencepost._native")]
#[derive(Clone)]
pub(crate) struct Owner(fencepost::Owner);

#[pymethods]
impl Owner {
    #[new]
    fn new() -> Self {
        Self(fencepost::Owner::new())
    }
}

/// How to wait for a lock, and how to hold it.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Options {
    timeout: Option<Seconds>,
    label: Option<String>,
    expire_after: Option<Seconds>,
    max_waiters: Option<usize>,
    owner: Option<Owner>,
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (*, timeout=None, label=None, expire_after=None, max_waiters=None, owner=None))]
    fn new(
        timeout: Option<Seconds>,
        label: Option<String>,
        expire_after: Option<Seconds>,
        max_waiters: Option<usize>,
        owner: Option<Owner>,
    ) -> Self {
        Self { timeout, label, expire_after, max_waiters, owner }
    }
}

/// `Acquire` and `LockAll` have these setters, but no trait in common.
macro_rules! with_options {
    ($acquire:expr, $options:expr) => {{
        let (mut acquire, options) = ($acquire, $options);
        if let Some(Seconds(timeout)) = options.timeout {
            acquire = acquire.timeout(timeout);
        }
        if let Some(label) = &options.label {
            acquire = acquire.label(label);
        }
        if let Some(Seconds(limit)) = options.expire_after {
            acquire = acquire.expire_after(limit);
        }
        if let Some(most) = options.max_waiters {
            acquire = acquire.max_waiters(most);
        }
        if let Some(Owner(owner)) = &options.owner {
            acquire = acquire.owner(owner);
        }
        acquire
    }};
}

fn acquiring(acquire: Acquire, options: &Options) -> Call {
    Call::new(with_options!(acquire, options).map_ok(Guard::one))
}

/// A client of the process that made it.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Client(Owned<fencepost::Client>);

impl Client {
    fn get(&self, py: Python<'_>) -> PyResult<fencepost::Client> {
        let inherited = || raise(py, "Closed", "the client is the parent process's");
        self.0.with(|client| client.clone()).ok_or_else(inherited)
    }
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        url: &str,
        lease: Option<Seconds>,
        namespace: Option<&str>,
    ) -> PyResult<Self> {
        let mut builder = fencepost::Client::builder(url);
        if let Some(Seconds(lease)) = lease {
            builder = builder.lease(lease);
        }
        if let Some(namespace) = namespace {
            builder = builder.namespace(namespace);
        }
        Ok(Self(Owned::new(builder.connect_lazy().or_raise(py)?)))
    }

    /// It answers in a forked child too, which has to close its copy.
    fn liveness_file(&self) -> Option<RawFd> {
        self.0.peek(|client| client.liveness_file().map(AsRawFd::as_raw_fd)).flatten()
    }

    fn ping(&self, py: Python<'_>) -> PyResult<Call> {
        let client = self.get(py)?;
        Ok(Call::unit(async move { client.ping().await }))
    }

    fn close(&self, py: Python<'_>) -> PyResult<Call> {
        let client = self.get(py)?;
        Ok(Call::unit(async move { client.close().await }))
    }

    fn lock(&self, py: Python<'_>, name: &str, options: &Options) -> PyResult<Call> {
        Ok(acquiring(self.get(py)?.mutex(name).lock(), options))
    }

    fn read(&self, py: Python<'_>, name: &str, options: &Options) -> PyResult<Call> {
        Ok(acquiring(self.get(py)?.rwlock(name).read(), options))
    }

    fn write(&self, py: Python<'_>, name: &str, options: &Options) -> PyResult<Call> {
        Ok(acquiring(self.get(py)?.rwlock(name).write(), options))
    }

    fn acquire(
        &self,
        py: Python<'_>,
        name: &str,
        limit: i64,
        changing_limit: bool,
        permits: i64,
        options: &Options,
    ) -> PyResult<Call> {
        let count = |what, number| {
            let message = |_| raise(py, "Invalid", &format!("{what} cannot be {number}"));
            u32::try_from(number).map_err(message)
        };
        let semaphore = self.get(py)?.semaphore(name, count("a semaphore's limit", limit)?);
        let semaphore = if changing_limit { semaphore.changing_limit() } else { semaphore };
        Ok(acquiring(semaphore.acquire_many(count("the number of permits", permits)?), options))
    }

    fn lock_all(&self, py: Python<'_>, names: Vec<String>, options: &Options) -> PyResult<Call> {
        Ok(Call::new(with_options!(self.get(py)?.lock_all(names), options).map_ok(Guard::many)))
    }

    fn leader(&self, py: Python<'_>, name: &str) -> PyResult<Call> {
        let election = self.get(py)?.election(name);
        Ok(Call::new(async move { Ok(election.leader().await?.map(Term::of).map(Shown)) }))
    }

    fn leader_changed(&self, py: Python<'_>, name: &str, known: Option<Term>) -> PyResult<Call> {
        let election = self.get(py)?.election(name);
        Ok(Call::new(async move {
            // `changed` takes only a leader that the library has given.
            let mut leader = if known.is_some() { election.leader().await? } else { None };
            if leader.clone().map(Term::of) == known {
                leader = election.changed(leader.as_ref()).await?;
            }
            Ok(leader.map(Term::of).map(Shown))
        }))
    }

    fn status(&self, py: Python<'_>, name: String) -> PyResult<Call> {
        let client = self.get(py)?;
        Ok(Call::new(async move { client.status(name).await.map(Shown) }))
    }

    fn statuses(&self, py: Python<'_>, prefix: String) -> PyResult<Call> {
        let client = self.get(py)?;
        let listing = async move { client.list(prefix).await };
        Ok(Call::new(listing.map_ok(|all| all.into_iter().map(Shown).collect::<Vec<_>>())))
    }

    fn break_lock(&self, py: Python<'_>, name: &str, token: i64, now: bool) -> PyResult<Call> {
        let token: Token = token.to_string().parse().or_raise(py)?;
        let breaking = self.get(py)?.break_lock(name, token);
        let breaking = if now { breaking.now() } else { breaking };
        Ok(Call::new(breaking.map_ok(|broken| broken.map(Shown))))
    }

    fn begin(&self, py: Python<'_>, once: &Once) -> PyResult<Call> {
        Ok(once.begin(&self.get(py)?))
    }

    fn record(&self, py: Python<'_>, once: &Once) -> PyResult<Call> {
        Ok(once.record(&self.get(py)?))
    }

    fn forget(&self, py: Python<'_>, once: &Once) -> PyResult<Call> {
        Ok(once.forget(&self.get(py)?))
    }
}
