//! Run-once on a store.

use fencepost::ErrorKind;
use fencepost::once::{Begun, IfInterrupted};
use futures_util::TryFutureExt;
use pyo3::prelude::*;

use crate::call::Call;
use crate::convert::{self, Json, Seconds};
use crate::fork::Owned;
use crate::guard::Held;

/// A key and its settings, which belong to no client.
#[pyclass(frozen, module = "fencepost._native")]
#[derive(Clone)]
pub(crate) struct Once {
    pub scope: String,
    pub key: String,
    pub fingerprint: Option<Json>,
    pub keep: Option<Seconds>,
    pub timeout: Option<Seconds>,
    every: Option<Seconds>,
    retry_interrupted: bool,
}

#[pymethods]
impl Once {
    #[new]
    #[pyo3(signature = (
        scope, key, fingerprint, *, keep=None, timeout=None, every=None, retry_interrupted=false
    ))]
    fn new(
        scope: String,
        key: String,
        fingerprint: Option<Json>,
        keep: Option<Seconds>,
        timeout: Option<Seconds>,
        every: Option<Seconds>,
        retry_interrupted: bool,
    ) -> Self {
        Self { scope, key, fingerprint, keep, timeout, every, retry_interrupted }
    }
}

#[derive(IntoPyObject)]
enum Turn {
    Claimed(Claim),
    Replayed(Option<String>),
}

impl Once {
    pub(crate) fn begin(&self, client: &fencepost::Client) -> Call {
        Call::new(self.on(client).begin().map_ok(|begun| match begun {
            Begun::Claimed(claim) => Turn::Claimed(Claim {
                after_interruption: claim.after_interruption(),
                claim: Owned::new(claim),
            }),
            Begun::Replayed(result) => Turn::Replayed(result.into_text()),
        }))
    }

    pub(crate) fn record(&self, client: &fencepost::Client) -> Call {
        let once = self.on(client);
        Call::new(async move { once.record().await?.map(convert::record).transpose() })
    }

    pub(crate) fn forget(&self, client: &fencepost::Client) -> Call {
        let once = self.on(client);
        Call::new(async move { once.forget().await })
    }

    fn on(&self, client: &fencepost::Client) -> fencepost::once::Once {
        let mut once = client.once(&self.scope, &self.key);
        if let Some(request) = &self.fingerprint {
            once = once.fingerprint(request);
        }
        if let Some(Seconds(keep)) = self.keep {
            once = once.keep(keep);
        }
        if let Some(Seconds(timeout)) = self.timeout {
            once = once.timeout(timeout);
        }
        if let Some(Seconds(period)) = self.every {
            once = once.every(period);
        }
        if self.retry_interrupted { once.if_interrupted(IfInterrupted::Retry) } else { once }
    }
}

/// The right to do a key's work. In a forked child, each way to end it does nothing.
#[pyclass(frozen, module = "fencepost._native")]
pub(crate) struct Claim {
    claim: Owned<fencepost::once::Claim<Json>>,
    #[pyo3(get)]
    after_interruption: bool,
}

#[pymethods]
impl Claim {
    fn held(&self, py: Python<'_>) -> PyResult<Held> {
        let held = self.claim.with(|claim| Held::one(claim.held()));
        held.ok_or_else(|| convert::raise(py, "Lost", "the run has ended"))
    }

    fn finish(&self, result: Json) -> Call {
        settled(self.claim.take().map(|claim| claim.finish(&result)))
    }

    fn fail(&self) -> Call {
        settled(self.claim.take().map(fencepost::once::Claim::fail))
    }

    /// Leaves the run interrupted, unless it has ended.
    fn abandon(&self) {
        drop(self.claim.take());
    }
}

/// As after `Once::run`, the work's own outcome stands. The library has logged any other error.
fn settled(settling: Option<impl Future<Output = fencepost::Result<()>> + Send + 'static>) -> Call {
    Call::unit(async move {
        let Some(settling) = settling else { return Ok(()) };
        match settling.await {
            Err(error) if error.kind() == ErrorKind::ResultNotKept => Err(error),
            _ => Ok(()),
        }
    })
}
