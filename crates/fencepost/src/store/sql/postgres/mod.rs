//! `postgres://`, directly or through a pooler. It keeps nothing in a session but `LISTEN`, and
//! does without that where it cannot work.

mod diagnose;
mod dialer;
mod fitness;
mod listener;
mod login;
mod schema;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use sqlx::ConnectOptions;

use self::dialer::Dialer;
use self::listener::Listener;
use self::schema::Wanted;
use super::address::{Address, STATEMENT_CACHE, Spellings};
use super::backend::{Backend, Fitness};
use super::connection::Link;
use super::dialect::{Cell, Dialect, Lasting, joined};
use super::handover::Secret;
use super::lazy::Line;
use super::notice::Notices;
use super::snapshot::Stored;
use super::statements::tag;
use super::store::SqlStore;
use super::wakeup::{Waiters, Wakeups};
use crate::base::diagnosis::Finding;
use crate::base::error::Result;
use crate::base::name::Name;
use crate::store::{Context, Store, StoreUrl};

const OPTIONS: &[Spellings] = &[
    &["sslmode", "ssl-mode"],
    &["host"],
    &["hostaddr"],
    &["port"],
    &["dbname"],
    &["user"],
    &["password"],
    &["application_name"],
    &["options"],
    &["schema"],
    &["connect_timeout"],
    &["channel_binding"],
    STATEMENT_CACHE,
];
const FILES: &[Spellings] = &[
    &["sslrootcert", "ssl-root-cert", "ssl-ca"],
    &["sslcert", "ssl-cert"],
    &["sslkey", "ssl-key"],
];

/// A queue's statistics are always out of date, so the planner is held to the indexes. An index
/// scan also locks rows in a known order, and marks dead entries for later scans to skip. The
/// timeout ends a blocked statement, since the server would not notice that its client has left.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL lock_timeout = 4000;\
    SET LOCAL enable_seqscan = off;SET LOCAL enable_bitmapscan = off;SET LOCAL jit = off;";

struct Postgres {
    dialer: Dialer,
    wanted: Wanted,
    /// Known from the first connection on.
    schema: OnceLock<String>,
    client: u64,
    listener: Listener,
}

pub(in crate::store) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let address = Address::of(url, OPTIONS, FILES)?;
    let (wanted, dialer) = (Wanted::by(&address)?, Dialer::new(address)?);
    let client = context.identity.client;
    let waiters = Arc::new(Waiters::new(client, context.events));
    let listener = Listener::new(dialer.clone(), client, waiters.clone());
    let backend = Arc::new(Postgres { dialer, wanted, schema: OnceLock::new(), client, listener });
    SqlStore::connect(backend, context.identity, waiters).await
}

impl Postgres {
    fn schema(&self) -> &str {
        self.schema.get().map_or("", String::as_str)
    }
}

impl Dialect for Postgres {
    fn now(&self) -> String {
        "(date_part('epoch', statement_timestamp()) * 1000000)::bigint".to_owned()
    }

    /// Clients outlive a crash of the server, so every commit is durable.
    fn write(&self, _: Lasting, statements: &str) -> String {
        format!("{BEGIN}SET LOCAL synchronous_commit = on;{}COMMIT;", self.standalone(statements))
    }

    fn read(&self, queries: &str) -> String {
        format!("{BEGIN}SET LOCAL bytea_output = hex;{}COMMIT;", self.standalone(queries))
    }

    /// The statements of one message are a transaction even without `BEGIN`.
    fn standalone(&self, statements: &str) -> String {
        schema::enter(self.schema()) + statements
    }

    /// The `E` form reads the same whatever `standard_conforming_strings` is.
    fn bytes(&self, bytes: &[u8]) -> String {
        format!(r"E'\\x{}'::bytea", hex::encode(bytes))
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
impl Backend for Postgres {
    fn kind(&self) -> &'static str {
        "postgres"
    }

    async fn open(&self) -> sqlx::Result<Box<dyn Link>> {
        Ok(Box::new(self.dialer.dial(|options| async move { options.connect().await }).await?))
    }

    async fn examine(&self, link: &mut dyn Link) -> Result<Fitness> {
        if self.schema.get().is_none() {
            let schema = schema::settle(link, &self.wanted).await?;
            self.schema.get_or_init(|| schema);
        }
        fitness::examine(self, link).await
    }

    async fn create_tables(&self, link: &mut dyn Link) -> sqlx::Result<()> {
        link.run(schema::creation(self.schema(), &self.wanted)).await.map(drop)
    }

    fn listen(&self, line: &Arc<Line>) -> Wakeups {
        self.listener.start(line)
    }

    /// `NOTIFY` takes no right. A client that has never waited is spared the cost of proofs.
    fn needs_proof(&self) -> bool {
        self.listener.is_hearing()
    }

    /// A client that has never waited is seldom waited for, so its releases are spared the query.
    /// A read may prune a page, and its commit would then wait for the disk: see `tell`.
    fn tell_heads(&self, vacated: &[(&Name, Option<Secret>)]) -> String {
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
            tag::TOLD,
            Stored::columns(&self.now()),
            listener::GRANT_ROW,
            self.table(&rows),
            self.client.cast_signed(),
        )
    }

    /// In a transaction of its own, because `NOTIFY` holds a lock of the whole server through
    /// its commit, and one that writes would hold it while it waits for the disk.
    async fn tell(&self, line: &Line, notices: &Notices) {
        if let Err(error) = line.run(listener::statements(notices)).await {
            tracing::debug!(%error, "waiters were not woken, and will poll");
        }
    }

    async fn diagnose(&self, line: &Arc<Line>) -> Result<(String, Vec<Finding>)> {
        diagnose::run(line, &self.listener).await
    }

    async fn close(&self) {
        self.listener.stop();
    }
}
