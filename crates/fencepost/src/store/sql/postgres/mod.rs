//! `postgres://`, directly or through a pooler. It keeps nothing in a session but `LISTEN`, and
//! does without that where it cannot work.

mod diagnose;
mod dialer;
mod fitness;
mod listener;
mod login;
mod schema;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;

use self::dialer::Dialer;
use self::listener::Listener;
use self::schema::Wanted;
use super::backend::Backend;
use super::connection::Connection;
use super::connector::{Connector, Fitness};
use super::dialect::{Cell, Dialect, Durability, LOCK_WAIT, joined, renewal_lock_wait};
use super::handover::Secret;
use super::lazy::LazyConnection;
use super::notice::Notices;
use super::snapshot::TicketRow;
use super::statements::tag;
use super::store::SqlStore;
use super::wakeup::{Inbox, Wakeups};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;
use crate::sql::dialect::SqlDialect;
use crate::store::{Context, Store, StoreUrl};

struct Postgres {
    dialer: Dialer,
    wanted: Wanted,
    /// Known once the tables have been found.
    schema: OnceLock<String>,
    client: u64,
    lease: Duration,
    listener: Listener,
}

pub(crate) fn open(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let Context { identity, lease, events, access } = context;
    let dialer = Dialer::parse(url, access)?;
    let (wanted, client) = (Wanted::by(dialer.address())?, identity.client);
    let inbox = Arc::new(Inbox::new(client, events));
    let listener = Listener::new(dialer.clone(), client, inbox.clone());
    let backend = Postgres { dialer, wanted, schema: OnceLock::new(), client, lease, listener };
    Ok(SqlStore::open(Arc::new(backend), identity, inbox))
}

impl Postgres {
    /// A queue's statistics are always out of date, so the planner is held to the indexes. An index
    /// scan also locks rows in a known order, and marks dead entries for later scans to skip.
    fn transaction(&self, setting: &str, statements: &str) -> String {
        format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL lock_timeout = {};\
             SET LOCAL enable_seqscan = off;SET LOCAL enable_bitmapscan = off;\
             SET LOCAL jit = off;SET LOCAL {setting};{}COMMIT;",
            LOCK_WAIT.as_millis(),
            self.standalone(statements),
        )
    }
}

impl Dialect for Postgres {
    fn sql(&self) -> SqlDialect {
        SqlDialect::Postgres
    }

    /// Clients outlive a crash of the server, so every commit is durable.
    fn write(&self, _: Durability, statements: &str) -> String {
        self.transaction("synchronous_commit = on", statements)
    }

    fn brief_lock_wait(&self) -> String {
        format!("SET LOCAL lock_timeout = {};", renewal_lock_wait(self.lease).as_millis())
    }

    fn read(&self, queries: &str) -> String {
        self.transaction("bytea_output = hex", queries)
    }

    /// The statements of one message are a transaction even without `BEGIN`. Until a schema has
    /// been chosen, they find none of our tables.
    fn standalone(&self, statements: &str) -> String {
        schema::enter(self.schema.get().map_or("pg_catalog", String::as_str)) + statements
    }

    fn contains(&self, whole: &str, part: &str) -> String {
        format!("position({part} IN {whole}) > 0")
    }

    /// An array for each column is parsed and planned as one value, however many rows there are.
    fn table(&self, rows: &[Vec<Cell<'_>>]) -> String {
        let element = |cell: &Cell<'_>| match cell {
            Cell::Int(number) => number.to_string(),
            Cell::Bytes(bytes) => format!(r"\\\\x{}", hex::encode(bytes)),
        };
        let columns = rows.first().into_iter().flatten().enumerate().map(|(index, first)| {
            let elements = joined(rows.iter().filter_map(|row| row.get(index)).map(element), ",");
            let kind = if matches!(first, Cell::Int(_)) { "bigint" } else { "bytea" };
            format!("unnest(E'{{{elements}}}'::{kind}[]) AS column{}", index + 1)
        });
        format!("(SELECT {})", joined(columns, ","))
    }

    fn joins_laterally(&self) -> bool {
        true
    }
}

#[async_trait]
impl Connector for Postgres {
    async fn open(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(self.dialer.connect().await?))
    }

    async fn examine(&self, connection: &mut dyn Connection) -> Result<Fitness> {
        if self.schema.get().is_none()
            && let Some(schema) = schema::find(connection, &self.wanted).await?
        {
            self.schema.get_or_init(|| schema);
        }
        fitness::examine(self, connection).await
    }

    async fn create_tables(&self, connection: &mut dyn Connection) -> Result<()> {
        schema::create(connection, &self.wanted, self.schema.get()).await
    }
}

#[async_trait]
impl Backend for Postgres {
    fn kind(&self) -> &'static str {
        "postgres"
    }

    fn listen(&self, connection: &Arc<LazyConnection>) -> Wakeups {
        self.listener.start(connection)
    }

    /// `NOTIFY` takes no right. A client that has never waited is spared the cost of proofs.
    fn needs_proof(&self) -> bool {
        self.listener.is_listening()
    }

    /// A client that has never waited is seldom waited for, so its releases are spared the query.
    /// A read may prune a page, and its commit would then wait for the disk: see `notify`.
    fn notify_heads(&self, vacated: &[(&Name, Option<Secret>)]) -> String {
        if vacated.is_empty() || !self.listener.has_started() {
            return String::new();
        }
        let rows = vacated.iter().map(|(name, secret)| {
            let secret = secret.as_ref().map_or(&[][..], |secret| &secret.0);
            vec![Cell::name(name), Cell::Bytes(secret.into())]
        });
        let rows: Vec<_> = rows.collect();
        format!(
            "SET LOCAL synchronous_commit = off;\
             SELECT {}, 0, {}, {} FROM {} AS vacated, LATERAL (SELECT * FROM fencepost_tickets \
             WHERE name = column1 ORDER BY token LIMIT 1) AS head WHERE client <> {};",
            tag::NOTIFIED,
            TicketRow::columns(&self.now()),
            listener::GRANT_ROW,
            self.table(&rows),
            self.client.cast_signed(),
        )
    }

    /// In a transaction of its own, because `NOTIFY` holds a lock of the whole server through
    /// its commit, and one that writes would hold it while it waits for the disk.
    async fn notify(&self, connection: &LazyConnection, notices: &Notices) -> Result<()> {
        connection.query(listener::statements(notices)).await.map(drop)
    }

    async fn diagnose(&self, connection: &Arc<LazyConnection>) -> Result<(String, Vec<Finding>)> {
        diagnose::run(connection, &self.listener).await
    }

    fn close(&self) {
        self.listener.stop();
    }
}
