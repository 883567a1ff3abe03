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
mod limits;
mod presence;
#[cfg(unix)]
mod socket;
mod sqlite;
#[cfg(unix)]
mod substitute;
mod unused;
mod version;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use self::clients::Clients;
use self::database::Database;
use self::files::Files;
use self::presence::Presence;
use self::unused::Unused;
use super::backend::Backend;
use super::connection::Connection;
use super::connector::Connector;
use super::dialect::{Dialect, Durability, renewal_lock_wait};
use super::failure::to_error;
use super::lazy::LazyConnection;
use super::store::SqlStore;
use super::wakeup::{Inbox, Wakeups};
use crate::base::diagnosis::Finding;
use crate::base::error::{Error, Result};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::sql::store_tables;
use crate::store::{Context, Store, StoreUrl};

#[cfg_attr(not(unix), allow(dead_code))]
struct Local {
    /// What the URL names.
    named: PathBuf,
    is_default: bool,
    client: u64,
    lease: Duration,
    location: OnceCell<Location>,
    /// The liveness file and the presence, from the first write on.
    registration: OnceCell<(File, Presence)>,
    writes: Arc<AtomicBool>,
    inbox: Arc<Inbox>,
    /// Made at the first wait, which most short-lived clients never reach.
    #[cfg(unix)]
    listener: std::sync::OnceLock<Option<socket::Listener>>,
}

/// The directory that is used.
struct Location {
    directory: PathBuf,
    clients: Clients,
    _substitution: Option<Presence>,
}

pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let (named, client) = (directory::of(&url)?, context.identity.client);
    version::check_linked()?;
    let inbox = Arc::new(Inbox::new(client, context.events));
    let local = Local {
        named,
        is_default: url.path.is_empty(),
        client,
        lease: context.lease,
        location: OnceCell::new(),
        registration: OnceCell::new(),
        writes: Arc::default(),
        inbox: inbox.clone(),
        #[cfg(unix)]
        listener: std::sync::OnceLock::new(),
    };
    Ok(SqlStore::open(Arc::new(local), context.identity, inbox))
}

impl Local {
    async fn location(&self) -> Result<&Location> {
        let locate = || async {
            #[cfg_attr(not(unix), allow(unused_mut))]
            let (mut directory, mut _substitution) = (self.named.clone(), None);
            #[cfg(unix)]
            if self.is_default {
                match substitute::of(&directory)? {
                    Some((other, presence)) => (directory, _substitution) = (other, Some(presence)),
                    // Boxed, or its size would count in the future of every write.
                    None => Box::pin(former::unite(&directory, self.client)).await?,
                }
            }
            Ok(Location { clients: Clients::new(&directory), directory, _substitution })
        };
        self.location.get_or_try_init(locate).await
    }

    fn clients(&self) -> Option<&Clients> {
        self.location.get().map(|location| &location.clients)
    }
}

impl Dialect for Local {
    fn sql(&self) -> SqlDialect {
        SqlDialect::Sqlite
    }

    fn now(&self) -> String {
        clock::now()
    }

    /// Not waiting for the disk also shortens the time in which a frozen writer blocks the rest.
    fn write(&self, durability: Durability, statements: &str) -> String {
        let synchronous = match durability {
            Durability::Always => database::DURABLY,
            Durability::WhileClientsRun => "PRAGMA synchronous = NORMAL;",
        };
        format!("{synchronous}BEGIN IMMEDIATE;{statements}COMMIT;")
    }

    fn brief_lock_wait(&self) -> String {
        database::BRIEFLY.to_owned()
    }

    fn greatest(&self) -> &'static str {
        "MAX"
    }
}

#[async_trait]
impl Connector for Local {
    /// A write that waits for the file's lock would otherwise land after the leave that undoes it.
    fn late_answers(&self) -> usize {
        0
    }

    async fn open(&self) -> Result<Box<dyn Connection>> {
        let directory = self.location().await?.directory.clone();
        if !self.writes.load(SeqCst) {
            let files = Files::of(&directory);
            if files.map_err(|error| directory::unusable(&directory, &error))?.are_absent() {
                let unused = Unused::open(directory, self.writes.clone()).await;
                return Ok(Box::new(unused.map_err(to_error)?));
            }
            host::claim(&directory, self.client)?;
        }
        let database = Database::open(directory, self.client).await;
        let mut database = database.map_err(|error| self.explain(error))?;
        database.brief_lock_wait = renewal_lock_wait(self.lease);
        Ok(Box::new(database))
    }

    async fn before_write(&self) -> Result<()> {
        let register = || async {
            let Location { directory, clients, .. } = self.location().await?;
            let unusable = |error| directory::unusable(directory, &error);
            directory::create(directory).map_err(unusable)?;
            host::claim(directory, self.client)?;
            let presence = Presence::of_client(directory, self.client);
            let liveness = clients.register(self.client).map_err(unusable)?;
            self.writes.store(true, SeqCst);
            Ok((liveness, presence))
        };
        self.registration.get_or_try_init(register).await.map(drop)
    }

    async fn create_tables(&self, connection: &mut dyn Connection) -> Result<()> {
        let created = connection.run(self.write(Durability::Always, store_tables::SQLITE)).await;
        created.map(drop).map_err(|error| self.explain(error))
    }

    /// SQLite's own words name no file, and do not tell a missing right from a lack of descriptors.
    fn explain(&self, error: sqlx::Error) -> Error {
        let directory = self.location.get().map_or(&self.named, |it| &it.directory);
        let file = directory.join(files::DATABASE);
        match (Fault::of(&error), limits::file_size()) {
            (Fault::Refused, _) => match directory::closed_file(directory) {
                Some(cause) => to_error(error).noting(cause),
                None => Error::unreachable(format_args!(
                    "{file:?} cannot be opened for now, as when the process has no file \
                     descriptor left"
                ))
                .caused_by(error),
            },
            (Fault::Unavailable, Some(bytes)) if error.as_database_error().is_some() => {
                to_error(error).noting(format_args!("{file:?}; {}", limits::describe(bytes)))
            }
            _ => to_error(error).noting(format_args!("{file:?}")),
        }
    }
}

#[async_trait]
impl Backend for Local {
    fn kind(&self) -> &'static str {
        "local"
    }

    #[cfg(unix)]
    fn listen(&self, _: &Arc<LazyConnection>) -> Wakeups {
        let mut is_new = false;
        let listener = self.listener.get_or_init(|| {
            is_new = true;
            socket::Listener::bind(&self.clients()?.socket(self.client), self.inbox.clone())
        });
        // A notice that was sent just before the socket was made is lost.
        if listener.is_some() && !is_new { Wakeups::NotDeaths } else { Wakeups::None }
    }

    #[cfg(unix)]
    async fn notify(&self, _: &LazyConnection, notices: &super::notice::Notices) -> Result<()> {
        socket::send(&self.location().await?.clients, notices).map_err(Error::unreachable)
    }

    /// A detached ticket's client has never had a file, so it is never dead.
    fn is_dead(&self, client: u64) -> bool {
        client != self.client && self.clients().is_some_and(|clients| clients.is_dead(client))
    }

    fn dead_clients(&self) -> Vec<u64> {
        self.clients().map(|clients| clients.dead(self.client)).unwrap_or_default()
    }

    fn forget(&self, client: u64) {
        self.clients().inspect(|clients| clients.remove(client));
    }

    fn liveness_file(&self) -> Option<&File> {
        self.registration.get().map(|(file, _)| file)
    }

    /// It sets the directory up as a write would, since only that shows whether it can be used.
    async fn diagnose(&self, connection: &Arc<LazyConnection>) -> Result<(String, Vec<Finding>)> {
        let rows = connection.run(|| "SELECT sqlite_version()".to_owned()).await?;
        let version = rows.first().map(|row| row.text(0)).transpose()?.unwrap_or_default();
        // The first call only makes the socket.
        let wakeups = [self.listen(connection), self.listen(connection)];
        let directory = &self.location().await?.directory;
        let findings = diagnose::findings(directory, wakeups.contains(&Wakeups::NotDeaths));
        Ok((format!("SQLite {version} in {directory:?}"), findings))
    }

    /// A client that is dropped without this may have tickets, so its file stays as the proof.
    fn close(&self) {
        self.forget(self.client);
    }
}
