//! PostgreSQL alone, with a standby and behind PgBouncer, and MariaDB or MySQL.

use std::net::SocketAddr;

use crate::deployment::Deployment;
use crate::network::Network;
use crate::sql::{MySql, PgBouncer, Postgres, Server, Settings};
use crate::wait;
use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::Mutex;

use super::faults::Slow;
use super::scene::Endpoint;
use super::{Benchmark, Measured, Peer, Recipe, Scene, Setup, Store, StoreFault, Target, boxed};

pub(super) const POSTGRES: Store = Store {
    feature: "postgres",
    title: "PostgreSQL",
    has_server: true,
    has_sessions: false,
    recipes: &[
        Recipe::new("postgres", boxed!(|| Postgres::launch(Settings::quick()))),
        Recipe::new("pgbouncer", boxed!(|| PgBouncer::launch(Settings::quick()))),
    ],
    setups: &[
        Setup::new("postgres-standby", boxed!(|network| with_standby(network))),
        Setup::new("pgbouncer", boxed!(|_| PgBouncer::launch(Settings::durable()))),
        Setup::new("postgres", boxed!(|_| Postgres::launch(Settings::durable()).map(Single))),
        Setup::mild("postgres-slow", boxed!(|_| Slow::launch(Postgres::launch(Settings::quick())))),
    ],
    benchmark: Benchmark {
        start: boxed!(|| Postgres::launch(Settings::durable())),
        held_locks: 100_000,
        waiters: 10_000,
        warms_up_slowly: false,
    },
};

pub(super) const MYSQL: Store = Store {
    feature: "mysql",
    title: "MySQL",
    has_server: true,
    has_sessions: false,
    recipes: &[Recipe::new("mysql", boxed!(|| MySql::launch(Settings::quick())))],
    setups: &[
        Setup::new("mysql", boxed!(|_| MySql::launch(Settings::durable()).map(Single))),
        Setup::mild("mysql-slow", boxed!(|_| Slow::launch(MySql::launch(Settings::quick())))),
    ],
    benchmark: Benchmark {
        start: boxed!(|| MySql::launch(Settings::durable())),
        ..POSTGRES.benchmark
    },
};

impl Measured for Postgres {}
impl Measured for MySql {}

async fn with_standby(network: &'static Network) -> impl Target {
    let primary = Postgres::launch(Settings::durable()).await;
    // Standbys copy this, so one that is promoted commits nothing until it has a standby too.
    primary.database().execute("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    primary.database().execute("SELECT pg_reload_conf()").await;
    let standby = primary.standby().await;
    wait_for_standby(&primary).await;
    let endpoint = Endpoint::new(network, primary.database().address());
    let url = primary.url_through(&[endpoint.address]);
    Replicated { servers: Mutex::new([primary, standby]), endpoint, url }
}

struct Single<D>(D);

#[async_trait(?Send)]
impl<D: Deployment> Target for Single<D> {
    fn url(&self) -> String {
        self.0.url()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.0.addresses()
    }

    async fn contents(&self) -> Vec<String> {
        self.0.contents().await
    }

    fn peers(&self) -> Vec<Peer> {
        vec![Peer::Released]
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![StoreFault::Crash]
    }

    async fn suffer(&self, _: StoreFault, scene: Scene) {
        scene.crash(&self.0).await;
    }
}

#[async_trait(?Send)]
impl Target for PgBouncer {
    fn url(&self) -> String {
        Deployment::url(self)
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        Deployment::addresses(self)
    }

    async fn contents(&self) -> Vec<String> {
        Deployment::contents(self).await
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![StoreFault::Crash, StoreFault::PoolerRestart]
    }

    async fn suffer(&self, fault: StoreFault, scene: Scene) {
        if fault == StoreFault::Crash {
            return scene.crash(self).await;
        }
        self.stop_pooler();
        scene.last().await;
        self.start_pooler().await;
    }
}

/// A primary and its synchronous standby, behind one address.
struct Replicated {
    /// The primary comes first.
    servers: Mutex<[Postgres; 2]>,
    endpoint: Endpoint,
    url: String,
}

#[async_trait(?Send)]
impl Target for Replicated {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        vec![self.endpoint.address]
    }

    async fn contents(&self) -> Vec<String> {
        self.servers.lock().await[0].contents().await
    }

    fn faults(&self) -> Vec<StoreFault> {
        vec![
            StoreFault::PrimaryCrash,
            StoreFault::PrimaryCutOff { one_way: false },
            StoreFault::PrimaryCutOff { one_way: true },
            StoreFault::ReplicaCrash,
        ]
    }

    async fn suffer(&self, fault: StoreFault, mut scene: Scene) {
        let mut servers = self.servers.lock().await;
        let [primary, standby] = &*servers;
        let [old, new] = [primary, standby].map(|server| server.database().address());
        let mut partition = match fault {
            StoreFault::ReplicaCrash => {
                scene.crash(standby).await;
                return wait_for_standby(primary).await;
            }
            StoreFault::PrimaryCutOff { one_way } => {
                Some(scene.cut_off(&[old], &[old, new], one_way))
            }
            _ => {
                primary.stop().await;
                None
            }
        };
        standby.promote().await;
        self.endpoint.point_at(new);
        if let Some(partition) = &mut partition {
            self.endpoint.keep_stale(partition, old);
        }
        let next = standby.standby().await;
        wait_for_standby(standby).await;
        scene.last().await;
        servers.swap(0, 1);
        servers[1] = next;
    }
}

async fn wait_for_standby(primary: &Postgres) {
    let query = "SELECT count(*) FROM pg_stat_replication
                 WHERE sync_state = 'sync' AND state = 'streaming'";
    let database = primary.database();
    wait::until("the standby is in sync", || async { database.number(query).await == 1 }).await;
}
