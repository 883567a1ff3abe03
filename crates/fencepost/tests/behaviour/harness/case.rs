//! One case, and what it needs of a deployment.

use futures_util::future::LocalBoxFuture;

use super::env::Env;
use super::primitive::Primitive;

/// Makes a [`Case`] of an `async fn(Env)`.
macro_rules! case {
    ($function:ident) => {
        Case::new(concat!(module_path!(), "::", stringify!($function)), |env| {
            Box::pin($function(env))
        })
    };
}
pub(crate) use case;

#[derive(Clone, Copy)]
pub(crate) struct Case {
    path: &'static str,
    pub(super) body: fn(Env) -> LocalBoxFuture<'static, ()>,
    pub(super) need: Need,
    pub(super) detaches: bool,
    pub(super) primitives: &'static [Primitive],
}

/// `Site::cannot_meet` has the only rules by which a case is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    /// A proxy between one client and the store.
    Link,
    /// A store that other processes can reach.
    Processes,
    /// The same, and nobody has used it yet.
    Untouched,
    /// A store with a clock of its own.
    Server,
    /// Stopping and starting the store.
    Outage,
}

/// When a case has its turn on a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    First,
    Together,
    AloneAtTheEnd,
}

impl Need {
    pub(super) fn turn(self) -> Turn {
        match self {
            Self::Untouched => Turn::First,
            Self::Outage => Turn::AloneAtTheEnd,
            _ => Turn::Together,
        }
    }
}

impl Case {
    pub(crate) fn new(path: &'static str, body: fn(Env) -> LocalBoxFuture<'static, ()>) -> Self {
        Self { path, body, need: Need::Nothing, detaches: false, primitives: &[Primitive::Mutex] }
    }

    pub(crate) fn needs(self, need: Need) -> Self {
        Self { need, ..self }
    }

    pub(crate) fn without_sessions(self) -> Self {
        Self { detaches: true, ..self }
    }

    /// Runs it, in one trial, for each [`Primitive`], which `Env::lock` and `Env::rival` then stand for.
    pub(crate) fn on_each_primitive(self) -> Self {
        Self { primitives: &Primitive::ALL, ..self }
    }

    pub(super) fn name(&self) -> &'static str {
        self.path.trim_start_matches("behaviour::")
    }
}
