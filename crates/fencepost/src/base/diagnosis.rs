//! What a check of the live store has found.

use std::time::Duration;

/// The result of [`Client::diagnose`](crate::Client::diagnose).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The server and its version, such as `Redis 7.0.15`, as far as it would say.
    pub server: String,
    /// How long it took to take a free lock, or `None` if that failed.
    pub round_trip: Option<Duration>,
    /// The settings that weaken a promise. Empty if all is well.
    pub findings: Vec<Finding>,
}

/// One setting of the store that weakens a promise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// A short, stable word for scripts to match, such as `eviction` or `persistence`.
    pub code: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What is wrong, and which promise suffers.
    pub problem: String,
    /// What to change.
    pub remedy: String,
}

/// How much a [`Finding`] matters, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// Every promise holds as far as could be checked, but something is slower or unchecked.
    Note,
    /// Locks work, but a fault that this setting allows would break a promise.
    Warning,
    /// Locks do not work.
    Error,
}

impl Finding {
    pub(crate) fn new(
        code: &'static str,
        severity: Severity,
        problem: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { code, severity, problem: problem.into(), remedy: remedy.into() }
    }
}
