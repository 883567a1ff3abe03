//! The inside of a builder that is also a future.

use std::fmt;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

/// Settings that can be changed until the first poll, which turns them into the real future.
///
/// Builders implement `Future` itself, as `tokio::spawn` does not take an `IntoFuture`.
pub(crate) struct Lazy<S, T> {
    settings: Option<S>,
    running: Option<BoxFuture<'static, T>>,
}

impl<S, T> Lazy<S, T> {
    pub(crate) fn new(settings: S) -> Self {
        Self { settings: Some(settings), running: None }
    }

    /// Does nothing once the future has been polled.
    pub(crate) fn set(&mut self, change: impl FnOnce(&mut S)) {
        self.settings.as_mut().map(change);
    }

    /// `None` once the future has been polled.
    pub(crate) fn settings(&self) -> Option<&S> {
        self.settings.as_ref()
    }

    /// Pending for ever once it has been ready.
    pub(crate) fn poll<F>(
        &mut self,
        context: &mut Context<'_>,
        start: impl FnOnce(S) -> F,
    ) -> Poll<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        if let Some(settings) = self.settings.take() {
            self.running = Some(Box::pin(start(settings)));
        }
        let Some(running) = &mut self.running else { return Poll::Pending };
        let poll = running.as_mut().poll(context);
        if poll.is_ready() {
            self.running = None;
        }
        poll
    }
}

impl<S: fmt::Debug, T> fmt::Debug for Lazy<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.settings {
            Some(settings) => settings.fmt(f),
            None => f.write_str("started"),
        }
    }
}
