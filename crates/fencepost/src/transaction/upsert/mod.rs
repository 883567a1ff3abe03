//! The one write behind a row lock, a fence and a run-once claim: insert a name's row, or update
//! it if a condition holds. Either way the row stays locked until the transaction ends.
//!
//! `SELECT ... FOR UPDATE` would not do. It locks nothing on PostgreSQL if the row is missing, and
//! on MySQL it locks a gap in which different names deadlock.

mod mysql;
mod postgres;
mod sqlite;

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::dialect::Dialect;
use super::schema::FORMAT;
use super::session::{Cause, Failure, Session};
use crate::base::error::{Error, ErrorKind, Result};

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

impl Upsert {
    /// Whether the row was written. It waits up to `wait` for a transaction that has the row, or
    /// without one as long as the connection's settings say.
    ///
    /// The transaction stays usable after any failure but a conflict or a lost connection.
    pub(super) async fn apply(
        &self,
        session: &mut dyn Session,
        wait: Option<Duration>,
    ) -> Result<bool, Failure> {
        let started = Instant::now();
        let left = || wait.map(|wait| wait.min(LONGEST_WAIT).saturating_sub(started.elapsed()));
        let dialect = session.dialect();
        let write = match dialect {
            Dialect::Postgres => postgres::write,
            Dialect::Sqlite => sqlite::write,
            // Creating a table would commit the transaction there.
            Dialect::MySql => return mysql::apply(self, session, left()).await,
        };
        let statement = self.on_conflict();
        match write(session, statement.clone(), left()).await {
            Err(failure) if failure.cause == Cause::MissingTable => {
                write(session, dialect.creation(), left()).await.map_err(|refusal| {
                    let denied = refusal.cause == Cause::Denied;
                    if denied { Failure::new(failure.cause, refusal.message) } else { refusal }
                })?;
                write(session, statement, left()).await
            }
            outcome => outcome,
        }
    }

    /// Reads `columns` of a row that [`apply`](Self::apply) left as it was, unless its format is
    /// another one than ours. They come with spaces between them.
    pub(super) async fn obstacle(
        &self,
        session: &mut dyn Session,
        columns: &str,
        subject: &(impl Display + Sync),
    ) -> Result<String> {
        let Self { table, name, .. } = self;
        let latest = session.dialect().latest();
        let query = format!(
            "SELECT concat_ws(' ', format, {columns}) FROM {table} WHERE name = {name} {latest}"
        );
        let reply = session.run(query).await.map_err(|failure| failure.about(subject))?;
        let (format, values) = reply.last().split_once(' ').unwrap_or((reply.last(), ""));
        let row = format!("the row of {subject} in {table}");
        match format.parse() {
            Ok(FORMAT) => Ok(values.to_owned()),
            Ok(found) if found > FORMAT => Err(Error::newer_format(row, found, FORMAT)),
            _ => Err(Error::new(ErrorKind::Incompatible, format!("{row} has no known format"))),
        }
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

    fn in_our_format(&self, condition: &str) -> String {
        format!("{}.format = {FORMAT} AND ({condition})", self.table)
    }

    fn on_conflict(&self) -> String {
        format!(
            "{} ON CONFLICT (name) DO UPDATE SET {} WHERE {}",
            self.insert(),
            self.assignments(|_, value| value.to_owned()),
            self.in_our_format(&self.only_if)
        )
    }
}
