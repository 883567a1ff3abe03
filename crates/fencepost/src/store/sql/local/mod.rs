//! `local:`, the store of one host: SQLite in a directory, and a locked file for each client.

mod clients;
mod clock;
mod database;
mod diagnose;
mod directory;
mod files;
mod filesystem;
#[cfg(unix)]
mod former;
mod home;
mod host;
mod presence;
#[cfg(unix)]
mod socket;
mod sqlite;
#[cfg(unix)]
mod substitute;
mod version;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use self::clients::Clients;
use self::database::Database;
use self::presence::Presence;
use super::backend::Backend;
use super::connection::Link;
use super::dialect::{Dialect, Lasting};
use super::lazy::Line;
use super::store::SqlStore;
use super::tables;
use super::wakeup::{Waiters, Wakeups};
use crate::base::diagnosis::Finding;
use crate::base::error::{ErrorKind, Result};
use crate::store::{Context, Store, StoreUrl};

struct Local {
    directory: PathBuf,
    clients: Clients,
    client: u64,
    liveness: File,
    _presence: Presence,
    #[cfg(unix)]
    _substitution: Option<Presence>,
    #[cfg(unix)]
    waiters: Arc<Waiters>,
    /// Made at the first wait, which most short-lived clients never reach.
    #[cfg(unix)]
    doorbell: std::sync::OnceLock<Option<socket::Doorbell>>,
}

pub(in crate::store) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let directory = directory::of(&url)?;
    let client = context.identity.client;
    version::check_linked()?;
    #[cfg(unix)]
    let (directory, _substitution) = if !url.path.is_empty() {
        (directory, None)
    } else if let Some((substitute, presence)) = substitute::of(&directory)? {
        (substitute, Some(presence))
    } else {
        // Boxed, or its size would count in the future of every `connect`.
        Box::pin(former::unite(&directory, client)).await?;
        (directory, None)
    };
    let clients = Clients::new(&directory);
    let unusable = |error| directory::unusable(&directory, &error);
    directory::create(&directory).map_err(unusable)?;
    host::claim(&directory, client)?;
    let _presence = Presence::of_client(&directory, client);
    let liveness = clients.register(client).map_err(unusable)?;
    let waiters = Arc::new(Waiters::new(client, context.events));
    let local = Arc::new(Local {
        directory,
        clients,
        client,
        liveness,
        _presence,
        #[cfg(unix)]
        _substitution,
        #[cfg(unix)]
        waiters: waiters.clone(),
        #[cfg(unix)]
        doorbell: std::sync::OnceLock::new(),
    });
    SqlStore::connect(local.clone(), context.identity, waiters).await.map_err(|error| {
        local.clients.remove(client);
        let file = local.directory.join(files::DATABASE);
        if error.kind() == ErrorKind::Unreachable {
            error
        } else {
            error.noting(format!("{file:?}"))
        }
    })
}

impl Dialect for Local {
    fn now(&self) -> String {
        clock::now()
    }

    /// Not waiting for the disk also shortens the time in which a frozen writer blocks the rest.
    fn write(&self, lasting: Lasting, statements: &str) -> String {
        let synchronous = match lasting {
            Lasting::Always => database::DURABLY,
            Lasting::WhileClientsRun => "PRAGMA synchronous = NORMAL;",
        };
        format!("{synchronous}BEGIN IMMEDIATE;{statements}COMMIT;")
    }

    fn greatest(&self) -> &'static str {
        "MAX"
    }
}

#[async_trait]
impl Backend for Local {
    fn kind(&self) -> &'static str {
        "local"
    }

    async fn open(&self) -> sqlx::Result<Box<dyn Link>> {
        Ok(Box::new(Database::open(self.directory.clone(), self.client).await?))
    }

    async fn create_tables(&self, link: &mut dyn Link) -> sqlx::Result<()> {
        link.run(self.write(Lasting::Always, tables::SQLITE)).await.map(drop)
    }

    #[cfg(unix)]
    fn listen(&self, _: &Arc<Line>) -> Wakeups {
        let mut is_new = false;
        let doorbell = self.doorbell.get_or_init(|| {
            is_new = true;
            socket::Doorbell::install(&self.clients.socket(self.client), self.waiters.clone())
        });
        // A notice that was sent just before the socket was made is lost.
        if doorbell.is_some() && !is_new { Wakeups::NotDeaths } else { Wakeups::None }
    }

    #[cfg(unix)]
    async fn tell(&self, _: &Line, notices: &super::notice::Notices) {
        if let Err(error) = socket::ring(&self.clients, notices) {
            tracing::debug!(%error, "waiters were not woken, and will poll");
        }
    }

    fn is_dead(&self, client: u64) -> bool {
        client != self.client && self.clients.is_dead(client)
    }

    fn dead_clients(&self) -> Vec<u64> {
        self.clients.dead(self.client)
    }

    fn forget(&self, client: u64) {
        self.clients.remove(client);
    }

    fn liveness_file(&self) -> Option<&File> {
        Some(&self.liveness)
    }

    async fn diagnose(&self, line: &Arc<Line>) -> Result<(String, Vec<Finding>)> {
        let rows = line.read("SELECT sqlite_version()").await?;
        let version = rows.first().map(|row| row.text(0)).transpose()?.unwrap_or_default();
        // The first call only makes the socket.
        let is_woken = [self.listen(line), self.listen(line)].contains(&Wakeups::NotDeaths);
        let findings = diagnose::findings(&self.directory, is_woken);
        Ok((format!("SQLite {version} in {:?}", self.directory), findings))
    }

    /// A client that is dropped without this may have tickets, so its file stays as the proof.
    async fn close(&self) {
        self.clients.remove(self.client);
    }
}
