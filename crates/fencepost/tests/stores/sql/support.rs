//! An empty store of any of the three kinds, and short ways to use it.

use std::fmt::Debug;
use std::path::Path;
pub(super) use std::time::Duration;

pub(super) use fencepost::{Client, Error, ErrorKind, Guard, Outcome};
pub(super) use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use testkit::proxy::{Direction, Proxy};
use testkit::sql::Database;
pub(super) use testkit::wait;

pub(super) use crate::steps::{LONG, Waiter, connect, findings};
pub(super) use crate::transaction::site::Kind;
use crate::transaction::site::Site;

pub(super) struct Place {
    pub kind: Kind,
    site: Site,
    prepared: tokio::sync::OnceCell<()>,
}

impl Place {
    pub(super) async fn new(kind: Kind) -> Self {
        Self { kind, site: Site::new(kind).await, prepared: Default::default() }
    }

    pub(super) fn url(&self) -> String {
        match &self.site {
            Site::File(directory) => format!("local:{}", directory.path().display()),
            served => served.url(),
        }
    }

    pub(super) fn directory(&self) -> &Path {
        let Site::File(directory) = &self.site else { panic!("a server has no directory") };
        directory.path()
    }

    pub(super) fn database(&self) -> &Database {
        self.site.database()
    }

    /// Has the tables made, unless it has before.
    pub(super) async fn prepare(&self) {
        self.prepared.get_or_init(|| Box::pin(async { prepare(&self.url()).await })).await;
    }

    pub(super) async fn client(&self) -> Client {
        self.prepare().await;
        connect(&self.url(), LONG).await
    }

    pub(super) async fn proxied(&self, lease: Duration) -> (Client, Proxy) {
        self.prepare().await;
        let proxy = Proxy::start(self.database().address());
        (connect(&self.database().through(proxy.address()).url(), lease).await, proxy)
    }

    pub(super) async fn execute(&self, sql: &str) {
        if self.kind != Kind::Sqlite {
            return self.database().execute(sql).await;
        }
        let url = format!("sqlite:{}/fencepost.db", self.directory().display());
        let mut connection = SqliteConnection::connect(&url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();
    }

    /// Stores 10 to the power of `digits` tickets of a client that never leaves. `name` is an
    /// expression for text, in which `n` is the ticket's number.
    pub(super) async fn crowd(&self, digits: u32, name: &str) {
        let ten = (0..10).map(|digit| format!("SELECT {digit} AS d")).collect::<Vec<_>>();
        let places = |each: &dyn Fn(u32) -> String| (0..digits).map(each).collect::<Vec<_>>();
        let sum = places(&|place| format!("t{place}.d * {}", 10_u32.pow(place))).join(" + ");
        let tables = places(&|place| format!("({}) AS t{place}", ten.join(" UNION ALL ")));
        let name = match self.kind {
            Kind::Postgres => format!("convert_to({name}, 'UTF8')"),
            Kind::MySql => name.to_owned(),
            Kind::Sqlite => format!("CAST({name} AS BLOB)"),
        };
        self.execute(&format!(
            "INSERT INTO fencepost_tickets SELECT {digits}, n, 9000000000000000000 + n, 0, 0, \
             32503680000000000, {name}, {name} FROM (SELECT {sum} AS n FROM {}) AS numbers",
            tables.join(", ")
        ))
        .await;
    }

    /// The URL of a new user with `rights` on the tables that exist, and no others.
    pub(super) async fn user(&self, rights: &str) -> (String, String) {
        let (database, user) = (self.database(), format!("user_{}", fastrand::u32(..)));
        let (creation, tables) = match self.kind {
            Kind::Postgres => ("PASSWORD", "ALL TABLES IN SCHEMA public".to_owned()),
            _ => ("IDENTIFIED BY", format!("{}.*", database.name())),
        };
        let account = format!("CREATE USER {user} {creation} 'secret'");
        database.execute(&format!("{account}; GRANT {rights} ON {tables} TO {user}")).await;
        (database.url_as(&user, "secret"), user)
    }
}

/// Takes and releases a lock that nobody else wants.
pub(super) async fn attempt(client: &Client) -> Result<(), Error> {
    client.mutex(fastrand::u64(..).to_string()).lock().await?.release().await
}

/// How the first write of a new client ends.
pub(super) async fn first_write(url: impl AsRef<str>) -> Result<(), Error> {
    let client = Box::pin(Client::connect(url)).await?;
    attempt(&client).await?;
    client.close().await
}

/// Has the tables made.
pub(super) async fn prepare(url: &str) {
    first_write(url).await.unwrap();
}

/// A client with two idle connections, between a proxy for the one that it will use next and a
/// proxy for all of them.
pub(super) async fn with_two_connections(database: &Database) -> (Proxy, Client, Proxy) {
    prepare(&database.url()).await;
    let first = Proxy::start(database.address());
    let entrance = Proxy::start(first.address());
    let client = connect(&database.through(entrance.address()).url(), LONG).await;
    entrance.redirect(database.address());
    first.hold(Direction::Replies);
    let sent = first.bytes(Direction::Requests);
    let pending = tokio::spawn(client.mutex("pending").lock());
    wait::until("it is sent", || async { first.bytes(Direction::Requests) > sent }).await;
    client.list("").await.unwrap();
    first.heal();
    pending.await.unwrap().unwrap().release().await.unwrap();
    (first, client, entrance)
}

pub(super) async fn run_once(client: &Client, key: &str) -> Outcome<String> {
    let work = async |_| Ok::<_, Error>("new".to_owned());
    client.once("recharge", key).run(work).await.unwrap()
}

#[track_caller]
pub(super) fn assert_fails(outcome: Result<impl Debug, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    assert!(!format!("{error} {error:?}").contains("secret"), "{error:?}");
}
