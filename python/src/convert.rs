//! Values on their way between Python and the library.

use std::error::Error as _;
use std::time::Duration;

use fencepost::once::{Record, State};
use fencepost::{Error, ErrorKind, Leader, Participant, Status};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDelta, PyTuple};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// The exception of the class for the error's kind.
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Busy => "Busy",
        ErrorKind::Lost => "Lost",
        ErrorKind::Unreachable => "Unreachable",
        ErrorKind::Refused => "Refused",
        ErrorKind::Invalid => "Invalid",
        ErrorKind::Closed => "Closed",
        ErrorKind::Incompatible => "Incompatible",
        ErrorKind::RetryTransaction => "RetryTransaction",
        ErrorKind::FingerprintMismatch => "FingerprintMismatch",
        ErrorKind::OutcomeUnknown => "OutcomeUnknown",
        ErrorKind::ResultNotKept => "ResultNotKept",
        _ => "StoreError",
    };
    let exception = raise(py, class, &error.to_string());
    let describe = |value: &Bound<'_, PyAny>| {
        value.setattr("name", error.name())?;
        value.setattr("transient", error.is_transient())?;
        value.setattr("fenced", error.is_fenced())?;
        value.setattr("holders", participants(py, error.holders())?)
    };
    let mut sources = std::iter::successors(error.source(), |&source| source.source());
    if let Some(cause) = sources.find_map(|source| source.downcast_ref::<PyErr>()) {
        exception.set_cause(py, Some(cause.clone_ref(py)));
    }
    describe(exception.value(py)).err().unwrap_or(exception)
}

/// An exception of a class in `fencepost.errors`.
pub(crate) fn raise(py: Python<'_>, class: &str, message: &str) -> PyErr {
    let made = py.import("fencepost.errors").and_then(|it| it.call_method1(class, (message,)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for fencepost::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error))
    }
}

/// A number of seconds, or a `timedelta`.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub Duration);

impl<'py> FromPyObject<'_, 'py> for Seconds {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let seconds: f64 = match given.extract() {
            Ok(seconds) if !given.is_instance_of::<PyBool>() => seconds,
            _ if given.is_instance_of::<PyDelta>() => {
                given.call_method0("total_seconds")?.extract()?
            }
            _ => {
                let message = format!("a duration is seconds or a timedelta, not {:?}", &*given);
                return Err(PyTypeError::new_err(message));
            }
        };
        if seconds.is_nan() || seconds < 0.0 {
            let message =
                format!("a duration cannot be {seconds} seconds: for no limit, give None");
            return Err(raise(given.py(), "Invalid", &message));
        }
        Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
    }
}

/// A result or a fingerprint as JSON text, or why Python could not write it so.
#[derive(Clone, FromPyObject)]
pub(crate) enum Json {
    Text(String),
    Unwritable { reason: String },
}

impl Json {
    pub(crate) fn into_text(self) -> Option<String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::Error;
        match self {
            Self::Text(text) => {
                let json: &RawValue = serde_json::from_str(text).map_err(S::Error::custom)?;
                json.serialize(serializer)
            }
            Self::Unwritable { reason } => Err(S::Error::custom(reason)),
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer).map(|json| Self::Text(json.get().to_owned()))
    }
}

/// Its state, and its result's JSON if it has one.
pub(crate) fn record(record: Record) -> fencepost::Result<(&'static str, Option<String>)> {
    let state = match record.state() {
        State::Running => "running",
        State::Finished => "finished",
        _ => "interrupted",
    };
    Ok((state, record.result()?.and_then(Json::into_text)))
}

/// One of the library's values that becomes a class of `fencepost.status`.
pub(crate) struct Shown<T>(pub T);

impl<'py> IntoPyObject<'py> for Shown<Status> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let Status { name, holders, waiters, .. } = self.0;
        let fields = (name, participants(py, &holders)?, participants(py, &waiters)?);
        py.import("fencepost.status")?.call_method1("Status", fields)
    }
}

impl<'py> IntoPyObject<'py> for Shown<Participant> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let Self(it) = self;
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        let fields = (
            it.mode.to_string(),
            it.token.map(i64::from),
            it.host,
            it.pid,
            it.user,
            it.command,
            it.label,
            it.limit,
            seconds(it.held_for),
            seconds(it.age),
            it.foreign,
            it.broken,
        );
        py.import("fencepost.status")?.call_method1("Participant", fields)
    }
}

/// What Python has of a [`Leader`].
#[derive(FromPyObject, PartialEq)]
pub(crate) struct Term {
    value: String,
    token: Option<i64>,
    host: Option<String>,
    pid: Option<u32>,
}

impl Term {
    pub(crate) fn of(Leader { value, token, host, pid, .. }: Leader) -> Self {
        Self { value, token: token.map(i64::from), host, pid }
    }
}

impl<'py> IntoPyObject<'py> for Shown<Term> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let Term { value, token, host, pid } = self.0;
        py.import("fencepost.status")?.call_method1("Leader", (value, token, host, pid))
    }
}

fn participants<'py>(py: Python<'py>, all: &[Participant]) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, all.iter().cloned().map(Shown))
}
