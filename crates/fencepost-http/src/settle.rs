//! An operator's answer to a request whose outcome is unknown.

use bytes::Bytes;
use fencepost::once::Interrupted;
use http::{HeaderMap, Response};

use crate::body::Body;
use crate::stored::Stored;

/// Records `response` for a request whose handler stopped midway, once you know that it took
/// effect. Repeats get that response for the layer's `keep`. If it took no effect,
/// [`forget`](Interrupted::forget) the run instead.
///
/// Gives `false`, and changes nothing, if the key has been run or settled since it was listed.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencepost::Result<()> {
/// # let client = fencepost::Client::connect("memory:").await?;
/// let scope = fencepost_http::scope("user-7", &http::Method::POST, "/charges");
/// for run in client.interrupted_runs().await? {
///     if run.scope() == Some(&scope) && run.key() == Some("8e03978e") {
///         fencepost_http::settle(&run, http::Response::new("charged")).await?;
///     }
/// }
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// If the future is dropped, the response may or may not have been recorded.
pub async fn settle(
    run: &Interrupted,
    response: Response<impl Into<Bytes>>,
) -> fencepost::Result<bool> {
    let stored = Stored::of(&response.map(|data| Body::whole(data, HeaderMap::new())), true);
    run.finish(&stored).await
}
