//! `postgres://`, directly or through a pooler. It keeps nothing in a session but `LISTEN`, and
//! does without that where it cannot work.

mod diagnose;
mod listener;

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use self::listener::Listener;
use super::address::{Address, STATEMENT_CACHE, Spellings};
use super::backend::Backend;
use super::dialect::{Cell, Dialect, Lasting, joined};
use super::front::Stored;
use super::line::Line;
use super::link::Link;
use super::notice::Notices;
use super::statements::tag;
use super::store::SqlStore;
use super::tables::FORMAT;
use super::waiters::{Waiters, Wakeups};
use crate::diagnosis::Finding;
use crate::error::{Error, Result};
use crate::name::Name;
use crate::schema::{SqlDialect, schema};
use crate::store::{Context, Store, StoreUrl};
use crate::transaction::schema::CREATION_LOCK;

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
    options: PgConnectOptions,
    client: u64,
    listener: Listener,
}

pub(in crate::store) async fn connect(url: StoreUrl, context: Context) -> Result<Arc<dyn Store>> {
    let options = options(Address::of(url, OPTIONS, FILES)?)?;
    let client = context.identity.client;
    let waiters = Arc::new(Waiters::new(client, context.events));
    let listener = Listener::new(options.clone(), client, waiters.clone());
    let backend = Arc::new(Postgres { options, client, listener });
    SqlStore::connect(backend, context.identity, waiters).await
}

/// Goes through sqlx's own parser, which adds the `PG*` variables and the password file.
fn options(mut address: Address) -> Result<PgConnectOptions> {
    if address.options.contains(&("channel_binding", "require".to_owned())) {
        return Err(Error::invalid(
            "channel_binding=require is not supported: use sslmode=verify-full instead",
        ));
    }
    // libpq's, and often in a pasted URL. Connecting has our own time limit.
    address.options.retain(|(key, _)| !["connect_timeout", "channel_binding"].contains(key));
    let names_authority = address.has("sslrootcert");
    let parts = [
        ("host", address.host),
        ("port", address.port.map(|port| port.to_string())),
        ("user", address.user),
        ("password", address.password),
        ("dbname", address.database),
    ];
    let parts = parts.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let parts: Vec<_> = parts.chain(address.options).collect();
    // The protocol ends each at a NUL, and would take what follows for another parameter.
    if let Some((key, _)) = parts.iter().find(|(_, value)| value.contains('\0')) {
        return Err(Error::invalid(format!("the store URL's {key} contains a NUL")));
    }
    let invalid = |error: &dyn std::fmt::Display| {
        Error::invalid(format!("an option in the store URL has a bad value: {error}"))
    };
    let url = url::Url::parse_with_params("postgres://", parts).map_err(|error| invalid(&error))?;
    let mut options = PgConnectOptions::from_url(&url).map_err(|error| invalid(&error))?;
    // sqlx would ignore the authority in these modes, and trust any server.
    if names_authority && matches!(options.get_ssl_mode(), PgSslMode::Prefer | PgSslMode::Require) {
        options = options.ssl_mode(PgSslMode::VerifyCa);
    }
    if matches!(options.get_ssl_mode(), PgSslMode::VerifyCa) {
        super::address::prepare_to_verify_chains();
    }
    if options.get_application_name().is_none() {
        options = options.application_name("fencepost");
    }
    // PgBouncer refuses a client that asks for extra digits.
    Ok(options.extra_float_digits(None).disable_statement_logging())
}

impl Dialect for Postgres {
    fn now(&self) -> String {
        "(date_part('epoch', statement_timestamp()) * 1000000)::bigint".to_owned()
    }

    /// Clients outlive a crash of the server, so every commit is durable.
    fn write(&self, _: Lasting, statements: &str) -> String {
        format!("{BEGIN}SET LOCAL synchronous_commit = on;{statements}COMMIT;")
    }

    fn read(&self, queries: &str) -> String {
        format!("{BEGIN}SET LOCAL bytea_output = hex;{queries}COMMIT;")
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
        Ok(Box::new(self.options.connect().await?))
    }

    /// Even `CREATE INDEX IF NOT EXISTS` locks its table, so it could deadlock with a client
    /// that has begun to work. Those who lost the race therefore skip the statements.
    async fn create_tables(&self, link: &mut dyn Link) -> sqlx::Result<()> {
        let lacks = ["tickets", "counters", "records", "format"].map(|table| {
            format!(
                "NOT EXISTS (SELECT FROM pg_class \
                 WHERE relname = 'fencepost_{table}' AND pg_table_is_visible(oid))"
            )
        });
        let script = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;SET LOCAL client_min_messages = warning;\
             SELECT pg_advisory_xact_lock({CREATION_LOCK});\
             DO $$ BEGIN IF {} THEN {} END IF; END $$;\
             INSERT INTO fencepost_format (version) VALUES ({FORMAT}) ON CONFLICT DO NOTHING;\
             COMMIT;",
            lacks.join(" OR "),
            schema(SqlDialect::Postgres),
        );
        link.run(script).await.map(drop)
    }

    fn listen(&self, line: &Arc<Line>) -> Wakeups {
        self.listener.start(line)
    }

    /// A client that has never waited is seldom waited for, so its releases are spared the query.
    /// A read may prune a page, and its commit would then wait for the disk: see `tell`.
    fn tell_heads(&self, names: &[&Name]) -> String {
        if names.is_empty() || !self.listener.has_started() {
            return String::new();
        }
        let rows: Vec<_> = names.iter().map(|name| vec![Cell::name(name)]).collect();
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
