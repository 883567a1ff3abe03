//! The one write behind a row lock, a fence and a run-once claim: insert a name's row, or update
//! it if a condition holds. Either way the row stays locked until the transaction ends.
//!
//! `SELECT ... FOR UPDATE` would not do. It locks nothing on PostgreSQL if the row is missing, and
//! on MySQL it locks a gap in which different names deadlock.

mod first_use;
pub(super) mod mysql;
pub(super) mod postgres;
mod sqlite;

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::failure::Failure;
use super::schemas;
use super::session::{Session, query};
use crate::base::error::{Error, ErrorKind, Result};
use crate::sql::dialect::SqlDialect;
use crate::sql::fault::Fault;
use crate::sql::transaction_tables::{self, FENCES, FORMAT, ROW_LOCKS};

/// All three databases accept this as a time limit.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 24 * 60 * 60);

/// A limit on a whole statement leaves this much for its work, so that a free row is not
/// reported as busy.
const GRACE: Duration = Duration::from_millis(200);

/// What a row stands for.
pub(super) enum Purpose {
    Lock,
    /// A fence with an equal token leaves its row as it was. Where we must compare rows to notice
    /// it, it also writes `counter`.
    Fence {
        counter: Box<Upsert>,
    },
    Claim,
}

/// Every value is SQL text.
pub(super) struct Upsert {
    pub purpose: Purpose,
    pub table: &'static str,
    pub name: String,
    /// Columns that only a new row takes.
    pub constant: Vec<(&'static str, String)>,
    /// Columns that an old row takes too. Those that `only_if` reads come last, as MySQL assigns
    /// from left to right.
    pub changing: Vec<(&'static str, String)>,
    /// When an old row is changed. Columns are qualified with the table.
    pub only_if: String,
    /// True of the row afterwards just if it was written. MySQL's row count cannot tell.
    pub proof: String,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    /// For a transaction that has the row. Without it, the connection's settings say.
    pub wait: Option<Duration>,
    /// For each pause in the rest of this transaction. Only PostgreSQL has such a setting.
    pub idle: Option<Duration>,
}

impl Limits {
    pub(super) fn waiting(wait: Option<Duration>) -> Self {
        Self { wait, idle: None }
    }
}

impl Upsert {
    /// Changing the row, and not just locking it, is what lets the database refuse a later
    /// transaction whose snapshot lacks this one's writes.
    pub(super) fn row_lock(dialect: SqlDialect, name: String) -> Self {
        Self {
            purpose: Purpose::Lock,
            table: ROW_LOCKS,
            name,
            constant: Vec::new(),
            changing: vec![("used_ms", dialect.now_millis())],
            only_if: "true".into(),
            proof: "true".into(),
        }
    }

    /// The library gives it literals, and the database routine its variables.
    pub(super) fn fence(dialect: SqlDialect, name: &str, issuer: &str, token: &str) -> Self {
        let admitted = format!("{FENCES}.issuer = {issuer} AND {FENCES}.token <= {token}");
        // No row lock of the caller's can have this prefix.
        let counter = format!("CONCAT({}, {name})", dialect.bytes("fencepost:fence:"));
        Self {
            purpose: Purpose::Fence { counter: Box::new(Self::row_lock(dialect, counter)) },
            table: FENCES,
            name: name.to_owned(),
            constant: vec![("issuer", issuer.to_owned())],
            changing: vec![("token", token.to_owned())],
            only_if: admitted.clone(),
            proof: admitted,
        }
    }

    /// Whether the row was written.
    ///
    /// The transaction stays usable after any failure but a conflict or a lost connection.
    pub(super) async fn apply(
        &self,
        session: &mut dyn Session,
        limits: Limits,
    ) -> Result<bool, Failure> {
        let started = Instant::now();
        let left = || limits.wait.map(|it| it.min(LONGEST_WAIT).saturating_sub(started.elapsed()));
        match self.write(session, Limits { wait: left(), ..limits }).await {
            Err(missing) if missing.fault == Fault::MissingTable => {
                // Creating a table would commit the transaction there.
                if session.dialect() == SqlDialect::MySql {
                    return Err(missing);
                }
                make_tables(session, left()).await.map_err(|failure| match failure.fault {
                    Fault::Refused => failure.taken_as(Fault::MissingTable),
                    _ => failure,
                })?;
                self.write(session, Limits { wait: left(), ..limits }).await
            }
            outcome => outcome,
        }
    }

    async fn write(&self, session: &mut dyn Session, limits: Limits) -> Result<bool, Failure> {
        match session.dialect() {
            SqlDialect::Postgres => postgres::run(session, &self.on_conflict(), limits).await,
            SqlDialect::MySql => mysql::apply(self, session, limits.wait).await,
            SqlDialect::Sqlite => {
                let statement = format!("{} RETURNING 1", self.on_conflict());
                sqlite::run(session, vec![statement], limits.wait).await
            }
        }
    }

    /// Reads `columns` of a row that [`apply`](Self::apply) left as it was, as [`read_row`] does.
    pub(super) async fn obstacle(
        &self,
        session: &mut dyn Session,
        columns: &[&str],
        subject: &(impl Display + Sync),
    ) -> Result<String> {
        // At REPEATABLE READ, MySQL would otherwise answer from the snapshot, or take one that
        // later reads are stuck with.
        let latest = if session.dialect() == SqlDialect::MySql { "FOR UPDATE" } else { "" };
        let condition = format!("name = {} {latest}", self.name);
        let row = read_row(session, self.table, columns, &condition, subject).await?;
        row.ok_or_else(|| Failure::transaction_ended().about(subject))
    }

    fn insert(&self) -> String {
        format!("{} {}", self.insert_into(), self.row(""))
    }

    fn insert_into(&self) -> String {
        let columns: Vec<_> = self.constant.iter().chain(&self.changing).map(|it| it.0).collect();
        format!("INSERT INTO {} (name, format, {}) VALUES", self.table, columns.join(", "))
    }

    /// The values of a new row, with `suffix` after the last.
    fn row(&self, suffix: &str) -> String {
        let values: Vec<_> = self.constant.iter().chain(&self.changing).map(|it| &*it.1).collect();
        format!("({}, {FORMAT}, {}{suffix})", self.name, values.join(", "))
    }

    fn assignments(&self, value_of: impl Fn(&str, &str) -> String) -> String {
        let assign =
            |(column, value): &(&str, String)| format!("{column} = {}", value_of(column, value));
        self.changing.iter().map(assign).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn in_our_format(&self, condition: &str) -> String {
        format!("{}.format = {FORMAT} AND ({condition})", self.table)
    }

    /// The write on PostgreSQL and SQLite.
    pub(super) fn on_conflict(&self) -> String {
        format!(
            "{} ON CONFLICT (name) DO UPDATE SET {} WHERE {}",
            self.insert(),
            self.assignments(|_, value| value.to_owned()),
            self.in_our_format(&self.only_if)
        )
    }
}

/// Makes the missing tables inside the caller's transaction, which on MySQL commits it.
pub(super) async fn make_tables(
    session: &mut dyn Session,
    wait: Option<Duration>,
) -> Result<(), Failure> {
    use transaction_tables::{MYSQL, SQLITE, statements};
    match session.dialect() {
        SqlDialect::MySql => session.run(statements(MYSQL)).await.map(drop),
        SqlDialect::Postgres => {
            let limits = Limits::waiting(wait.or(Some(schemas::CHANGE_WAIT)));
            let created = postgres::run(session, &schemas::creation(), limits).await;
            created.map(drop).map_err(schemas::creation_failed)
        }
        SqlDialect::Sqlite => sqlite::run(session, statements(SQLITE), wait).await.map(drop),
    }
}

/// Reads `columns` of a row, with spaces between them, unless its format is another one than ours.
pub(super) async fn read_row(
    session: &mut dyn Session,
    table: &str,
    columns: &[&str],
    condition: &str,
    subject: &(impl Display + Sync),
) -> Result<Option<String>> {
    let values = match session.dialect() {
        SqlDialect::Sqlite => format!("format || ' ' || {}", columns.join(" || ' ' || ")),
        _ => format!("concat_ws(' ', format, {})", columns.join(", ")),
    };
    let reply = query(session, format!("SELECT {values} FROM {table} WHERE {condition}")).await;
    let Some(reply) = reply.map_err(|failure| failure.about(subject))? else { return Ok(None) };
    let (format, values) = reply.split_once(' ').unwrap_or((&reply, ""));
    let row = format!("the row of {subject} in {table}");
    match format.parse() {
        Ok(FORMAT) => Ok(Some(values.to_owned())),
        Ok(found) if found > FORMAT => Err(Error::newer_format(row, found, FORMAT)),
        _ => Err(Error::new(ErrorKind::Incompatible, format!("{row} has no known format"))),
    }
}
