//! The few places where the databases' SQL differs.
//!
//! Statements are sent as plain text, since only that puts a whole transaction in one message
//! and passes through any pooler. **Nothing but integers and hexadecimal goes into that text.**

use std::borrow::Cow;
use std::fmt::Display;
use std::time::Duration;

use crate::base::name::Name;
use crate::sql::dialect::SqlDialect;

/// What a crash of the host may do to a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Durability {
    /// Nothing: it keeps a record, or is followed by a step that relies on it.
    Always,
    /// It matters only to running clients, so it may be lost in a crash that ends them all. That
    /// goes for a counter too, since tokens never fall behind the clock.
    WhileClientsRun,
}

/// A value in a [table](Dialect::table). The cells of one column are of one kind.
pub(super) enum Cell<'a> {
    Int(i64),
    Bytes(Cow<'a, [u8]>),
}

impl<'a> Cell<'a> {
    pub(super) fn count(count: usize) -> Self {
        Self::Int(count.try_into().unwrap_or(i64::MAX))
    }

    pub(super) fn name(name: &'a Name) -> Self {
        Self::Bytes(name.as_str().as_bytes().into())
    }
}

/// The defaults are what most of the databases share.
pub(super) trait Dialect: Send + Sync {
    fn sql(&self) -> SqlDialect;

    /// An expression for microseconds since 1970, read no sooner than the request was sent.
    fn now(&self) -> String {
        self.sql().now_micros().to_owned()
    }

    /// Makes `statements` one transaction, in which each sees all that is committed as it starts.
    fn write(&self, durability: Durability, statements: &str) -> String;

    /// Starts the statements of a write that must wait for a lock no longer than
    /// [`renewal_lock_wait`].
    fn brief_lock_wait(&self) -> String {
        String::new()
    }

    /// Makes each of `queries` see all that is committed as it starts.
    fn read(&self, queries: &str) -> String {
        queries.to_owned()
    }

    /// Lets `statements` find our tables outside a transaction of ours.
    fn standalone(&self, statements: &str) -> String {
        statements.to_owned()
    }

    fn bytes(&self, bytes: &[u8]) -> String {
        self.sql().bytes(bytes)
    }

    /// A condition on the column `name` that an index can serve.
    fn name_starts_with(&self, prefix: &str) -> String {
        // No byte of UTF-8 is 0xff.
        let end = self.bytes(&[prefix.as_bytes(), &[0xff]].concat());
        format!("name >= {} AND name < {end}", self.bytes(prefix.as_bytes()))
    }

    /// A condition that the bytes of `whole` have those of `part` among them.
    fn contains(&self, whole: &str, part: &str) -> String {
        format!("INSTR({whole}, {part}) > 0")
    }

    fn greatest(&self) -> &'static str {
        "GREATEST"
    }

    fn literal(&self, cell: &Cell<'_>) -> String {
        match cell {
            Cell::Int(number) => number.to_string(),
            Cell::Bytes(bytes) => self.bytes(bytes),
        }
    }

    /// A table of these rows, whose columns are `column1`, `column2` and so on.
    fn table(&self, rows: &[Vec<Cell<'_>>]) -> String {
        let rows = rows.iter().map(|row| joined(row.iter().map(|cell| self.literal(cell)), ","));
        format!("(VALUES ({}))", joined(rows, "),("))
    }

    /// Ends an `INSERT` so that a row whose `key` is taken gets the assignment that follows.
    fn or_update(&self, key: &str) -> String {
        format!("ON CONFLICT ({key}) DO UPDATE SET")
    }

    /// Ends an `INSERT` into `table` so that a row whose key is taken is left alone.
    fn or_skip(&self, _table: &str) -> String {
        "ON CONFLICT DO NOTHING".to_owned()
    }

    /// Whether `DELETE` takes `RETURNING`.
    fn returns_deleted_rows(&self) -> bool {
        true
    }

    /// Whether a subquery in `FROM` may use the tables before it.
    fn joins_laterally(&self) -> bool {
        false
    }
}

/// How long a statement waits for a lock, since a server does not notice that its client has left.
pub(super) const LOCK_WAIT: Duration = Duration::from_secs(4);

/// Short enough that a renewal fails while its guard is valid, so that the loss can name the lock.
pub(super) fn renewal_lock_wait(lease: Duration) -> Duration {
    (lease / 5).min(LOCK_WAIT)
}

pub(super) fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Capped at some 70,000 years, so that adding the time cannot overflow.
pub(super) fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX).min(i64::MAX / 4)
}

/// A span that a database has measured. A negative one is zero.
pub(super) fn span(micros: i64) -> Duration {
    Duration::from_micros(micros.try_into().unwrap_or(0))
}
