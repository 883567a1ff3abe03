//! The runtime on which a client's driver and store run.
//!
//! It has a thread to itself. On the application's runtime, one task that blocks can keep the
//! driver from being polled, however many workers there are, and every lock would lapse.

use std::sync::{Arc, mpsc};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::base::error::{Error, ErrorKind, Result};

/// Its thread, if it has one, ends when the last clone is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Runtime {
    handle: Handle,
    _thread: Option<Arc<oneshot::Sender<()>>>,
}

impl Runtime {
    /// Starts a thread. The runtime is built and dropped there, since Tokio panics if that
    /// happens inside another runtime.
    pub(crate) fn start() -> Result<Self> {
        let (report, started) = mpsc::channel();
        let (alive, abandoned) = oneshot::channel::<()>();
        let serve = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = report.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(abandoned);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("fencepost".to_owned());
        let handle = thread
            .spawn(serve)
            .and_then(|_| started.recv().map_err(std::io::Error::other)?)
            .map_err(|error| {
                Error::new(ErrorKind::Store, format!("cannot start the client's thread: {error}"))
            })?;
        Ok(Self { handle, _thread: Some(Arc::new(alive)) })
    }

    /// The application's runtime.
    pub(crate) fn shared(handle: Handle) -> Self {
        Self { handle, _thread: None }
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Blocks the calling thread for `call`. A plain channel works inside another runtime too.
    pub(crate) fn wait<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::sync_channel(1);
        self.handle.spawn(async move { drop(sender.send(call.await)) });
        outcome.recv().map_err(|_| Error::closed())?
    }
}
