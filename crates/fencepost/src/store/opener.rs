//! Renewing while the connection that is kept for renewals is not open.
//!
//! A server that is out of connections, or slow to give one, still serves those that it has. So
//! that must not cost a client its locks.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::Either::{Left, Right};
use futures_util::future::select;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::timeout::{PATIENCE, within};

/// How long the opening may take before the spare connection is tried.
const HEAD_START: Duration = Duration::from_millis(100);

/// Opens one connection in a task, which goes on after the renewal that started it has ended.
#[derive(Default)]
pub(super) struct Opener(Mutex<JoinSet<Result<()>>>);

impl Opener {
    /// Sends a renewal by `own` once `open` has succeeded, and by `spare` if that fails or is
    /// slow. The spare connection may have gone silent, so it is not waited for alone.
    pub(super) async fn renew<T>(
        &self,
        open: impl Future<Output = Result<()>> + Send + 'static,
        own: impl Future<Output = Result<T>>,
        spare: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (mut opened, own, spare) = (pin!(self.opened(open)), pin!(own), pin!(spare));
        match timeout(HEAD_START, &mut opened).await {
            Ok(Ok(())) => return own.await,
            Ok(Err(error)) if error.kind() == ErrorKind::Incompatible => return Err(error),
            Ok(Err(_)) => return spare.await,
            Err(_) => {}
        }
        match select(spare, opened).await {
            Left((Ok(renewed), _)) => Ok(renewed),
            Left((Err(_), opened)) => {
                opened.await?;
                own.await
            }
            Right((Err(_), spare)) => spare.await,
            // Dropping `own` would close the new connection, so it is seen through.
            Right((Ok(()), spare)) => match select(own, spare).await {
                Left((outcome, _)) => outcome,
                Right((spared, own)) => own.await.or(spared),
            },
        }
    }

    /// Gives up the opening, if one is under way.
    pub(super) async fn stop(&self) {
        self.0.lock().await.shutdown().await;
    }

    async fn opened(&self, open: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        let mut task = self.0.lock().await;
        // An outcome that nobody waited for is out of date.
        task.try_join_next();
        if task.is_empty() {
            task.spawn(within(PATIENCE, open));
        }
        task.join_next().await.and_then(|ended| ended.ok()).unwrap_or_else(|| Err(Error::closed()))
    }
}
