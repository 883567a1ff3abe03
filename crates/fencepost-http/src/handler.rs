//! The inner service, as the layer uses it.

use std::future::poll_fn;

use bytes::Bytes;
use http::{Request, Response};
use tower_service::Service;

use crate::body::{Body, BoxError};

pub(crate) trait Handler: Send + 'static {
    type Error: Send;

    fn ready(&mut self) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Only after [`ready`](Self::ready).
    fn handle(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, Self::Error>> + Send;
}

impl<S, Out> Handler for S
where
    S: Service<Request<Body>, Response = Response<Out>, Future: Send, Error: Send> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Error = S::Error;

    fn ready(&mut self) -> impl Future<Output = Result<(), S::Error>> + Send {
        poll_fn(|context| self.poll_ready(context))
    }

    fn handle(
        mut self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, S::Error>> + Send {
        let response = Service::call(&mut self, request);
        async move { Ok(response.await?.map(Body::wrap)) }
    }
}
