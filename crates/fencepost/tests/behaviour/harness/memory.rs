//! `memory:`, as a deployment.

use std::net::SocketAddr;

use async_trait::async_trait;
use fencepost::MemoryStore;
use testkit::deployment::Deployment;
use testkit::stores::Recipe;

pub(super) const RECIPE: Recipe =
    Recipe::new("memory", || Box::pin(async { Box::new(Memory(MemoryStore::new())) as _ }))
        .unproxyable();

struct Memory(MemoryStore);

#[async_trait]
impl Deployment for Memory {
    fn addresses(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    fn url_through(&self, _: &[SocketAddr]) -> String {
        self.0.url().to_owned()
    }

    async fn stop(&self) {
        self.0.set_reachable(false);
    }

    async fn start(&self) {
        self.0.set_reachable(true);
    }

    async fn contents(&self) -> Vec<String> {
        // Not by a client, whose look would remove what has expired.
        format!("{:#?}", self.0).lines().map(str::to_owned).collect()
    }
}
