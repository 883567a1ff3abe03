//! The servers, started once for us and the peers alike, and their counts of requests.

use std::net::SocketAddr;

use anyhow::Result;
use fencepost::Client;
use testkit::proxy::Proxy;
use testkit::stores::{Measured, Store};

use crate::distance;
use crate::report::Report;
use crate::worker::Tally;

pub(crate) struct Server {
    pub store: &'static Store,
    pub url: String,
    deployment: Box<dyn Measured>,
}

impl Server {
    pub(crate) async fn start(store: &'static Store, report: &mut Report) -> Result<Self> {
        let deployment = (store.benchmark.start)().await;
        let url = deployment.url();
        let client = Client::connect(&url).await?;
        // A Redis that has just started grants nothing for a lease.
        client.mutex("ready").lock().await?.release().await?;
        // Without the directory of `local:`.
        let server = client.diagnose().await?.server;
        let server = server.split(" in ").next().map(str::to_owned);
        report.setting.extend(server.filter(|it| !report.setting.contains(it)));
        client.close().await?;
        Ok(Self { store, url, deployment })
    }

    /// A proxy that counts connections and round trips, where there are any, and the URL to use.
    pub(crate) fn behind_proxy(&self) -> (Option<Proxy>, String) {
        let proxy = self.address().map(Proxy::start);
        let url = self.deployment.url_through(proxy.as_ref().map(Proxy::address).as_slice());
        (proxy, url)
    }

    pub(crate) fn at_a_distance(&self) -> Result<String> {
        Ok(self.deployment.url_through(self.address().map(distance::relay).transpose()?.as_slice()))
    }

    /// What clients sent during `work`, as the server counts it. Counting may slow it down.
    pub(crate) async fn requests_per_grant(
        &self,
        work: impl Future<Output = Result<Tally>>,
    ) -> Result<Option<f64>> {
        let mut tally = None;
        let counted = Box::pin(async { tally = Some(work.await) });
        let requests = self.deployment.count_requests(counted).await;
        Ok(requests.zip(tally.transpose()?).map(|(count, tally)| count as f64 / tally.all as f64))
    }

    fn address(&self) -> Option<SocketAddr> {
        self.deployment.addresses().first().copied()
    }
}
