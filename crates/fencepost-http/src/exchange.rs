//! One request with a key, from its claim to its response.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use fencepost::once::{Attempt, Begun, Claim, Once};
use fencepost::{ErrorKind, Held};
use http::{HeaderMap, Request, Response};
use tracing::Instrument;

use crate::body::Body;
use crate::handler::Handler;
use crate::problem::Problem;
use crate::stored::{MAX_BODY_BYTES, Stored};

/// How long a streamed body is held back in the hope of keeping it. An event stream never ends.
const BODY_PATIENCE: Duration = Duration::from_secs(10);

/// Put this in a response's extensions to say that the handler changed nothing. The response is
/// then not kept, and a request with the same key runs the handler again.
///
/// ```
/// use axum::{Extension, http::StatusCode, response::IntoResponse};
///
/// async fn charge() -> impl IntoResponse {
///     (StatusCode::TOO_MANY_REQUESTS, Extension(fencepost_http::SafeToRetry), "slow down")
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct SafeToRetry;

/// Answers from the record, or else from `handler`.
///
/// Dropping the future ends a wait for the key, but not a handler that has been given it.
pub(crate) async fn answer<S>(
    once: Once,
    request: Request<Body>,
    handler: S,
) -> Result<Response<Body>, S::Error>
where
    S: Handler,
{
    let claim = match once.begin::<Stored>().await {
        Ok(Begun::Claimed(claim)) => claim,
        Ok(Begun::Replayed(stored)) => {
            return Ok(stored.replay().unwrap_or_else(Problem::into_response));
        }
        Err(error) => {
            if error.kind() == ErrorKind::OutcomeUnknown {
                // The scope is a digest, so only this tells an operator which request it was.
                let (method, path) = (request.method(), request.uri().path());
                tracing::warn!(%error, %method, path, "an Idempotency-Key needs to be settled");
                return Ok(Problem::OutcomeUnknown.into_response());
            }
            return Ok(Problem::from(error).into_response());
        }
    };
    // The server drops this future if the client hangs up, and a task outlives that.
    let task = tokio::spawn(handle(claim, request, handler).in_current_span());
    match task.await.map_err(|end| end.try_into_panic()) {
        Ok(answer) => answer,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_shutdown)) => Ok(Problem::Interrupted.into_response()),
    }
}

/// Any way out that drops the claim counts as an interruption.
async fn handle<S: Handler>(
    claim: Claim<Stored>,
    mut request: Request<Body>,
    mut handler: S,
) -> Result<Response<Body>, S::Error> {
    if let Err(error) = handler.ready().await {
        withdraw(claim).await;
        return Err(error);
    }
    request.extensions_mut().insert(Attempt::clone(&claim));
    let work = async move {
        let (head, mut body) = handler.handle(request).await?.into_parts();
        let is_safe_to_retry = head.extensions.get::<SafeToRetry>().is_some();
        let is_whole = !is_safe_to_retry && read_whole(&head.headers, &mut body).await;
        // The first client gets the handler's own response, with all that is never stored.
        let response = Response::from_parts(head, body);
        Ok(((!is_safe_to_retry).then(|| Stored::of(&response, is_whole)), response))
    };
    let (stored, response) = match until_lost(&claim, work).await {
        // An error, such as a timeout's, says nothing of what the handler had done.
        Ok(outcome) => outcome?,
        Err(lost) => return Ok(Problem::from(lost).into_response()),
    };
    let Some(stored) = stored else {
        withdraw(claim).await;
        return Ok(response);
    };
    match claim.finish(&stored).await {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::Lost => {
            return Ok(Problem::from(error).into_response());
        }
        // The request was handled. Reporting this instead would invite another with a new key.
        Err(error) => tracing::warn!(%error, "the response to an Idempotency-Key is not recorded"),
    }
    Ok(response)
}

async fn withdraw(claim: Claim<Stored>) {
    if let Err(error) = claim.fail().await {
        tracing::warn!(%error, "an unused Idempotency-Key may count as interrupted");
    }
}

/// A process that resumes after a pause may be woken by the work before any timer, hence the check.
async fn until_lost<T>(held: &Held, work: impl Future<Output = T>) -> fencepost::Result<T> {
    let (mut lost, mut work) = (pin!(held.lost()), pin!(work));
    poll_fn(|context| {
        held.check()?;
        match work.as_mut().poll(context) {
            Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
            Poll::Pending => lost.as_mut().poll(context).map(Err),
        }
    })
    .await
}

async fn read_whole(headers: &HeaderMap, body: &mut Body) -> bool {
    let reading = body.read_ahead(headers, MAX_BODY_BYTES);
    let is_whole = matches!(tokio::time::timeout(BODY_PATIENCE, reading).await, Ok(Ok(())));
    if !is_whole {
        tracing::warn!("a response is too large, slow or broken to keep: repeats will get 410");
    }
    is_whole
}
