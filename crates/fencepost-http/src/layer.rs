//! The layer, its settings, and the checks that come before the store is asked.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use fencepost::Client;
use fencepost::once::{IfInterrupted, Once};
use http::request::Parts;
use http::{Method, Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use crate::body::{Body, BoxError, Shortfall};
use crate::exchange;
use crate::handler::Handler;
use crate::key::{self, IdempotencyKey};
use crate::problem::Problem;

/// As much as axum's extractors take by default.
const DEFAULT_MAX_REQUEST_BYTES: usize = 2 * 1024 * 1024;

type ScopeOf = dyn Fn(&Parts) -> Option<String> + Send + Sync;

/// Gives a service the `Idempotency-Key` header. See [the crate's page](crate) for its answers.
///
/// It passes on GET, HEAD, OPTIONS, TRACE and CONNECT untouched, and requests with no key.
#[derive(Clone)]
#[must_use = "a layer does nothing until it is put around a service"]
pub struct IdempotencyLayer {
    client: Client,
    scope_of: Arc<ScopeOf>,
    required: bool,
    keep: Option<Duration>,
    wait: Duration,
    if_interrupted: IfInterrupted,
    max_request_bytes: usize,
}

/// The service that an [`IdempotencyLayer`] makes.
///
/// # Cancel safety
///
/// Once a request has been given its key, dropping its future does not stop its handler.
#[derive(Clone, Debug)]
pub struct Idempotency<S> {
    inner: S,
    layer: IdempotencyLayer,
}

impl IdempotencyLayer {
    /// A layer that keeps its records in `client`'s store.
    ///
    /// `caller_of` says who sent a request, such as a user's id. Keys are kept apart by caller,
    /// method and path, so nobody can fetch another's response by guessing a key. Requests must
    /// therefore be **authenticated before they reach this layer**. If `caller_of` gives `None`,
    /// a request with a key gets 403.
    pub fn new<F, C>(client: Client, caller_of: F) -> Self
    where
        F: Fn(&Parts) -> Option<C> + Send + Sync + 'static,
        C: AsRef<[u8]>,
    {
        let scope_of = move |request: &Parts| {
            Some(key::scope(caller_of(request)?, &request.method, key::full_path(request)))
        };
        Self {
            client,
            scope_of: Arc::new(scope_of),
            required: false,
            keep: None,
            wait: Duration::ZERO,
            if_interrupted: IfInterrupted::Refuse,
            max_request_bytes: DEFAULT_MAX_REQUEST_BYTES,
        }
    }

    /// Whether a POST or PATCH with no key gets 400. By default it is handled, every time.
    pub fn required(self, required: bool) -> Self {
        Self { required, ..self }
    }

    /// How long a response is kept: a week by default. See [`Once::keep`] for the limits,
    /// outside which every request with a key gets 500.
    pub fn keep(self, keep: Duration) -> Self {
        Self { keep: Some(keep), ..self }
    }

    /// How long a repeat waits for the first request's response before it gets 409. By default
    /// it does not wait.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// What a repeat does if the first request's handler stopped midway. By default it gets 500,
    /// until the key is [settled](crate::settle). With [`IfInterrupted::Retry`] it runs the handler
    /// again, which must then be able to tell what the first run did.
    pub fn if_interrupted(self, if_interrupted: IfInterrupted) -> Self {
        Self { if_interrupted, ..self }
    }

    /// The largest body of a request with a key: 2 MiB by default. Such a body is read into
    /// memory for its fingerprint. A larger one gets 413, and its key stays unused.
    pub fn max_request_bytes(self, max_request_bytes: usize) -> Self {
        Self { max_request_bytes, ..self }
    }

    /// The run-once call for this request, or `None` if it is to be passed on.
    async fn admit(&self, request: &mut Parts, body: &mut Body) -> Result<Option<Once>, Problem> {
        let is_exempt = request.method.is_safe() || request.method == Method::CONNECT;
        // Under a second layer, a request would find its own key busy.
        if is_exempt || request.extensions.get::<IdempotencyKey>().is_some() {
            return Ok(None);
        }
        let Some(key) = IdempotencyKey::read(&request.headers)? else {
            let is_missing =
                self.required && matches!(request.method, Method::POST | Method::PATCH);
            return if is_missing { Err(Problem::MissingKey) } else { Ok(None) };
        };
        let scope = (self.scope_of)(request).ok_or(Problem::UnknownCaller)?;
        let limit = self.max_request_bytes;
        body.read_ahead(&request.headers, limit).await.map_err(|shortfall| match shortfall {
            Shortfall::TooLarge => Problem::RequestTooLarge { limit },
            Shortfall::Broken => Problem::BrokenRequest,
        })?;
        let once = self
            .client
            .once(scope, key.as_str())
            .fingerprint(&key::fingerprint(request, body.data()))
            .timeout(self.wait)
            .if_interrupted(self.if_interrupted);
        request.extensions.insert(key);
        Ok(Some(self.keep.into_iter().fold(once, Once::keep)))
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Idempotency<S> {
        Idempotency { inner, layer: self.clone() }
    }
}

impl<S, In, Out> Service<Request<In>> for Idempotency<S>
where
    S: Service<Request<Body>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, S::Error>> + Send>>;

    /// The inner service's readiness is taken just before its call. Taken here, it would be held
    /// through an upload and a wait for the key.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        let (mut parts, mut body) = request.map(Body::wrap).into_parts();
        Box::pin(async move {
            let admitted = layer.admit(&mut parts, &mut body).await;
            let request = Request::from_parts(parts, body);
            match admitted {
                Ok(Some(once)) => exchange::answer(once, request, inner).await,
                Ok(None) => {
                    inner.ready().await?;
                    inner.handle(request).await
                }
                Err(problem) => Ok(problem.into_response()),
            }
        })
    }
}

impl fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer")
            .field("client", &self.client)
            .field("required", &self.required)
            .finish_non_exhaustive()
    }
}
