//! The servers, started once for us and the peers alike, and their counts of requests.

use std::fmt;
use std::net::SocketAddr;

use anyhow::Result;
use fencepost::Client;
use tempfile::TempDir;
use testkit::deployment::Deployment;
use testkit::proxy::Proxy;
use testkit::redis::{self, Monitor};
use testkit::sql::{MySql, Postgres, Server as _, Settings};
use testkit::zookeeper;

use crate::distance;
use crate::report::Report;
use crate::subject::CREATE_THE_ROW;
use crate::worker::Tally;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Redis,
    ZooKeeper,
    Postgres,
    Mysql,
    Local,
}

impl StoreKind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Redis, Self::ZooKeeper, Self::Postgres, Self::Mysql, Self::Local];
}

impl fmt::Display for StoreKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Redis => "Redis",
            Self::ZooKeeper => "ZooKeeper",
            Self::Postgres => "PostgreSQL",
            Self::Mysql => "MySQL",
            Self::Local => "local:",
        })
    }
}

pub(crate) struct Server {
    pub kind: StoreKind,
    pub url: String,
    running: Running,
}

enum Running {
    Redis(redis::Server),
    ZooKeeper(zookeeper::Server),
    Sql(Box<dyn Deployment>),
    Local(TempDir),
}

impl Server {
    /// Every store but Redis syncs each write to disk, as each does by default.
    pub(crate) async fn start(kind: StoreKind, report: &mut Report) -> Result<Self> {
        let running = match kind {
            StoreKind::Redis => {
                let stock = redis::Options::new().volatile();
                Running::Redis(redis::Server::launch(stock).await)
            }
            StoreKind::ZooKeeper => Running::ZooKeeper(
                zookeeper::Server::launch(zookeeper::Options::new().production()).await,
            ),
            StoreKind::Postgres => {
                let server = Postgres::launch(Settings::durable()).await;
                server.database().execute(CREATE_THE_ROW).await;
                Running::Sql(Box::new(server))
            }
            StoreKind::Mysql => {
                let server = MySql::launch(Settings::durable()).await;
                server.database().execute(CREATE_THE_ROW).await;
                Running::Sql(Box::new(server))
            }
            StoreKind::Local => Running::Local(TempDir::new()?),
        };
        let url = match &running {
            Running::Redis(server) => server.url(),
            Running::ZooKeeper(server) => server.url(),
            Running::Sql(server) => server.url(),
            Running::Local(directory) => format!("local:{}/store", directory.path().display()),
        };
        let client = Client::connect(&url).await?;
        // A Redis that has just started grants nothing for a lease.
        client.mutex("ready").lock().await?.release().await?;
        // Without the directory of `local:`.
        let server = client.diagnose().await?.server;
        report.setting.extend(server.split(" in ").next().map(str::to_owned));
        client.close().await?;
        Ok(Self { kind, url, running })
    }

    /// A proxy that counts connections and round trips, where there are any, and the URL to use.
    pub(crate) fn behind_proxy(&self) -> (Option<Proxy>, String) {
        let proxy = self.address().map(Proxy::start);
        let url = self.url_through(proxy.as_ref().map(Proxy::address));
        (proxy, url)
    }

    pub(crate) fn at_a_distance(&self) -> Result<String> {
        Ok(self.url_through(self.address().map(distance::relay).transpose()?))
    }

    /// What clients sent during `work`, as the server counts it. Counting may slow it down.
    pub(crate) async fn requests_per_grant(
        &self,
        work: impl Future<Output = Result<Tally>>,
    ) -> Result<Option<f64>> {
        let (tally, requests) = match &self.running {
            Running::Redis(server) => {
                let mut monitor = Monitor::start(server).await;
                (work.await?, monitor.commands().await.len() as u64)
            }
            Running::ZooKeeper(server) => {
                let before = server.counter("zk_packets_received").await;
                (work.await?, server.counter("zk_packets_received").await - before)
            }
            Running::Sql(_) | Running::Local(_) => return Ok(None),
        };
        Ok(Some(requests as f64 / tally.all as f64))
    }

    fn deployment(&self) -> Option<&dyn Deployment> {
        match &self.running {
            Running::Redis(server) => Some(server),
            Running::ZooKeeper(server) => Some(server),
            Running::Sql(server) => Some(&**server),
            Running::Local(_) => None,
        }
    }

    fn address(&self) -> Option<SocketAddr> {
        self.deployment()?.addresses().first().copied()
    }

    fn url_through(&self, address: Option<SocketAddr>) -> String {
        match self.deployment().zip(address) {
            Some((deployment, address)) => deployment.url_through(&[address]),
            None => self.url.clone(),
        }
    }
}
