//! The one error type, sorted by what the caller can do next.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::base::status::Participant;

/// A result whose error is fencepost's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as a source of ours.
pub(crate) type Source = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, in terms of what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Someone else had the lock for as long as the caller would wait. See [`Error::holders`].
    /// From [`close`](crate::Client::close): the client's own work was still running.
    Busy,
    /// The lock is no longer held. Work done under it may or may not have applied.
    Lost,
    /// The store did not answer, or cannot serve for now. Trying later may work.
    Unreachable,
    /// The store refused the credentials or a permission.
    Refused,
    /// A name, URL, option or call that can never work as given.
    Invalid,
    /// The client is closing, or closed.
    Closed,
    /// Stored data cannot be read: it has a newer format, or is not of the expected type.
    Incompatible,
    /// The database aborted the caller's transaction. Roll it back and run it again.
    RetryTransaction,
    /// A run-once key was used before with another fingerprint.
    FingerprintMismatch,
    /// An earlier run of this key, or this request's batch, stopped midway. Its work may or may not
    /// have applied.
    OutcomeUnknown,
    /// The work of this request's [batch](crate::Mutex::batch) failed. Its error is the source.
    BatchFailed,
    /// The work ran, but its result could not be kept. It will not run again.
    ResultNotKept,
    /// The store failed in a way that no other kind describes. The message has its words.
    Store,
}

/// Any failure of this crate. Match on [`kind`](Self::kind), and show the message to people.
///
/// The message is complete in itself and never shows a password.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    name: Option<Box<str>>,
    holders: Vec<Participant>,
    fenced: bool,
    answered: bool,
    timed_out: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may work if it is made again: for [`Busy`](ErrorKind::Busy),
    /// [`Unreachable`](ErrorKind::Unreachable) and
    /// [`RetryTransaction`](ErrorKind::RetryTransaction).
    ///
    /// [`Lost`](ErrorKind::Lost) is not transient, since the work may have applied.
    pub fn is_transient(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Busy | ErrorKind::Unreachable | ErrorKind::RetryTransaction
        )
    }

    /// Whether this is the [loss](ErrorKind::Lost) that a database reports when it refuses a stale
    /// token. Nothing of the fenced transaction commits.
    pub fn is_fenced(&self) -> bool {
        self.0.fenced
    }

    /// For [`Unreachable`](ErrorKind::Unreachable), whether the server itself said that it cannot
    /// serve for now, as at its connection limit. Otherwise it was not reached, or said nothing.
    pub fn was_answered(&self) -> bool {
        self.0.answered
    }

    /// The lock that the error is about, as the caller named it.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// For [`ErrorKind::Busy`], who held the lock, if the store could say. Otherwise empty.
    pub fn holders(&self) -> &[Participant] {
        &self.0.holders
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        let (message, (name, holders, fenced, answered, timed_out, source)) =
            (message.into(), Default::default());
        Self(Arc::new(Details {
            kind,
            message,
            name,
            holders,
            fenced,
            answered,
            timed_out,
            source,
        }))
    }

    /// Keeps the driver's own error as the source. It must not show a password.
    pub(crate) fn caused_by(self, source: impl Into<Source>) -> Self {
        self.with(|details| details.source = Some(source.into().into()))
    }

    pub(crate) fn about(self, name: &str) -> Self {
        self.with(|details| details.name = Some(name.into()))
    }

    pub(crate) fn answered(self) -> Self {
        self.with(|details| details.answered = true)
    }

    pub(crate) fn fenced(self) -> Self {
        self.with(|details| details.fenced = true)
    }

    pub(crate) fn timed_out(self) -> Self {
        self.with(|details| details.timed_out = true)
    }

    fn with(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn unreachable(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unreachable, format!("the store is unreachable: {cause}"))
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the client is closed, or its runtime has shut down")
    }

    pub(crate) fn lost(name: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Lost, format!("lock {name} is lost: {cause}"))
    }

    /// The refusal of stored data whose format version is above ours.
    pub(crate) fn newer_format(what: impl fmt::Display, found: u32, known: u32) -> Self {
        let message = format!(
            "{what} has format version {found}, and this fencepost reads up to {known}: upgrade it"
        );
        Self::new(ErrorKind::Incompatible, message)
    }

    pub(crate) fn busy(what: impl fmt::Display, holders: Vec<Participant>) -> Self {
        let message = match holders.as_slice() {
            [] => format!("{what} is busy"),
            [only] => format!("{what} is busy: held by {only}"),
            [first, rest @ ..] => {
                format!("{what} is busy: held by {first} and {} more", rest.len())
            }
        };
        Self::new(ErrorKind::Busy, message).with(|details| details.holders = holders)
    }

    /// The same error, with a note in brackets after its message.
    pub(crate) fn noting(&self, note: impl fmt::Display) -> Self {
        self.clone().with(|details| details.message = format!("{self} ({note})").into())
    }

    /// Whether sending the same request again may work.
    pub(crate) fn is_outage(&self) -> bool {
        self.kind() == ErrorKind::Unreachable
    }

    /// What to report of an attempt. A bare timeout gives way to `cause`, which is kept as the last
    /// outage of the request that said more.
    pub(crate) fn or_cause(self, cause: &mut Option<Self>) -> Self {
        if !self.is_outage() {
            return self;
        }
        if self.0.timed_out { cause.clone().unwrap_or(self) } else { cause.insert(self).clone() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.source {
            Some(source) => Some(source.as_ref()),
            None => (self.kind() == ErrorKind::RetryTransaction).then_some(&Retryable),
        }
    }
}

/// The source of every `RetryTransaction`. A wrapper that is transparent forwards only that.
#[derive(Debug)]
pub(crate) struct Retryable;

impl fmt::Display for Retryable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the transaction can be run again")
    }
}

impl std::error::Error for Retryable {}
