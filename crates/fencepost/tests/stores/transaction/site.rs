//! An empty database of any kind, and the documented snippets.

use std::sync::{Arc, Weak};

use tempfile::TempDir;
use testkit::sql::{Database, MySql, Postgres, Server, Settings};
use tokio::sync::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sqlite,
    Postgres,
    MySql,
}

/// It lasts as long as this does. Tests that overlap share a server.
pub(crate) enum Site {
    File(TempDir),
    Served { database: Database, _server: Arc<dyn Server> },
}

impl Site {
    pub(crate) async fn new(kind: Kind) -> Self {
        type Shared = Mutex<Option<Weak<dyn Server>>>;
        static POSTGRES: Shared = Mutex::const_new(None);
        static MYSQL: Shared = Mutex::const_new(None);
        let mut shared = match kind {
            Kind::Sqlite => return Self::File(TempDir::new().unwrap()),
            Kind::Postgres => POSTGRES.lock().await,
            Kind::MySql => MYSQL.lock().await,
        };
        let server: Arc<dyn Server> = match shared.as_ref().and_then(Weak::upgrade) {
            Some(server) => server,
            None if kind == Kind::MySql => Arc::new(MySql::launch(Settings::quick()).await),
            None => {
                // A waiter looks for a deadlock only after this long.
                let settings = Settings::quick().set("deadlock_timeout", "100ms");
                Arc::new(Postgres::launch(settings).await)
            }
        };
        *shared = Some(Arc::downgrade(&server));
        Self::Served { database: server.fresh_database().await, _server: server }
    }

    pub(crate) fn url(&self) -> String {
        match self {
            Self::File(directory) => format!("sqlite:{}/db?mode=rwc", directory.path().display()),
            Self::Served { database, .. } => database.url(),
        }
    }

    pub(crate) fn database(&self) -> &Database {
        let Self::Served { database, .. } = self else { panic!("SQLite has no server") };
        database
    }
}

impl Kind {
    /// The heading of its [`documented`] fence.
    pub(super) fn statement(self) -> &'static str {
        match self {
            Self::Postgres => "-- PostgreSQL",
            Self::MySql => "-- MySQL",
            Self::Sqlite => "-- SQLite",
        }
    }

    /// The ways to begin a transaction. The first is READ COMMITTED, or SQLite's default.
    pub(super) fn levels(self) -> Vec<String> {
        let levels = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];
        match self {
            Self::Sqlite => vec!["BEGIN".into(), "BEGIN IMMEDIATE".into()],
            Self::Postgres => levels.map(|it| format!("BEGIN ISOLATION LEVEL {it}")).into(),
            Self::MySql => {
                levels.map(|it| format!("SET TRANSACTION ISOLATION LEVEL {it}; BEGIN")).into()
            }
        }
    }
}

/// The code block in the docs on transactions whose first line starts with `heading`, without it.
pub(super) fn documented(heading: &str) -> &'static str {
    let pages = concat!(
        include_str!("../../../../../docs/manual/transactions.md"),
        include_str!("../../../../../docs/manual/other-drivers.md"),
        include_str!("../../../../../docs/formats/transactions.md"),
    );
    let (_, rest) = pages.split_once(&format!("\n{heading}")).expect(heading);
    rest.split_once('\n').unwrap().1.split_once("```").unwrap().0
}
