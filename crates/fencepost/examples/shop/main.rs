//! A shop on axum and PostgreSQL, of which any number of copies can run. `./run` starts one with a
//! database of its own, and README.md says what to try.

mod app;

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use fencepost::Client;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let database = env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let lease = env::var("LEASE_SECONDS").map_or(Ok(10), |text| text.parse());
    let lease = Duration::from_secs(lease.context("LEASE_SECONDS is no number")?);
    let pool = app::pool(&database, lease)?;
    if env::args().nth(1).as_deref() == Some("migrate") {
        return app::migrate(&pool).await;
    }
    // Neither the pool nor the client connects yet, so the shop starts while its servers are down.
    let store = env::var("FENCEPOST_STORE").unwrap_or(database);
    let locks = Client::builder(store).namespace("shop").lease(lease).connect_lazy()?;

    allow_many_connections();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let listener = TcpListener::bind(env::var("LISTEN").unwrap_or("127.0.0.1:3000".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app::router(locks.clone(), pool.clone()))
        .with_graceful_shutdown(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        })
        .await?;

    // Every request has its answer. Closing spares the other copies the wait for a lease to end.
    locks.close().await?;
    pool.close().await;
    println!("stopped");
    Ok(())
}

/// Each buyer's connection is an open file, and a process often starts with a limit of 1,024.
fn allow_many_connections() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "the limit on open files stays as it is");
    }
}
