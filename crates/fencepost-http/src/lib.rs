//! A tower layer for the `Idempotency-Key` header, on any [`fencepost`] store.
//!
//! A request that repeats a key gets the first response again, and its handler does not run.
//!
//! ```
//! use axum::{Router, routing::post};
//! use fencepost_http::IdempotencyLayer;
//!
//! /// Put into the request by your authentication layer.
//! #[derive(Clone)]
//! struct User(String);
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fencepost::Result<()> {
//! let client = fencepost::Client::connect("memory:").await?;
//! let idempotency = IdempotencyLayer::new(client, |request| {
//!     request.extensions.get::<User>().map(|user| user.0.clone())
//! });
//! let app: Router = Router::new().route("/charges", post(async || "charged")).layer(idempotency);
//! # Ok(()) }
//! ```
//!
//! | Request | Answer |
//! |---|---|
//! | A new key | the handler's, which is kept whatever its status |
//! | A repeat | the kept response, with `Idempotent-Replayed: true` and no cookies |
//! | A repeat while the first is running | 409, with `Retry-After` |
//! | A repeat with another query or body | 422 |
//! | A repeat whose response was too large to keep | 410 |
//! | A repeat whose first handler stopped midway | 500, until an operator [`settle`]s it |
//! | A malformed key, or none where one is [required](IdempotencyLayer::required) | 400 |
//! | A key from an unknown caller | 403 |
//! | A body over the [limit](IdempotencyLayer::max_request_bytes) | 413 |
//! | Any key while the store is down | 503, with `Retry-After` |
//!
//! The layer's own answers are `application/problem+json`. A handler that runs under a key finds
//! the [`IdempotencyKey`] and the [`Attempt`](fencepost::once::Attempt) in the request's
//! extensions. It runs in a task of its own, so it finishes even if the client hangs up.
//!
//! A server's graceful shutdown does not know of that task. Call
//! [`Client::close`](fencepost::Client::close) after it, which waits for the handler and its
//! record.

mod body;
mod exchange;
mod handler;
mod key;
mod layer;
mod problem;
mod settle;
mod stored;

pub use body::Body;
pub use exchange::SafeToRetry;
pub use key::{IdempotencyKey, scope};
pub use layer::{Idempotency, IdempotencyLayer};
pub use settle::settle;
