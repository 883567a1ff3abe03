//! A running store, as the behaviour suite and the torture test see it.

use std::net::SocketAddr;

use async_trait::async_trait;

/// One or more servers that make up a store. Dropping it stops them.
///
/// It may outlive the runtime that started it, so it keeps no task or connection of that runtime.
#[async_trait]
pub trait Deployment: Send + Sync {
    /// The addresses that a client is given.
    fn addresses(&self) -> Vec<SocketAddr>;

    /// The store's URL, with these in place of [`addresses`](Self::addresses), so that a client
    /// can be sent through proxies.
    fn url_through(&self, addresses: &[SocketAddr]) -> String;

    /// The store's URL.
    fn url(&self) -> String {
        self.url_through(&self.addresses())
    }

    /// Kills every server, as a crash would. Their data stays.
    async fn stop(&self);

    /// Starts them again on the same ports, and waits until they serve.
    async fn start(&self);

    /// Everything that the store holds for clients: keys, nodes, rows, watches, subscriptions.
    /// Each line contains the lock's name where there is one. Fixed bookkeeping is left out.
    async fn contents(&self) -> Vec<String>;
}
