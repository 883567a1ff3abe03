//! The SQL that creates fencepost's tables, for teams that manage their schemas themselves.

use super::dialect::SqlDialect;
use super::{store_tables, transaction_tables};

/// The statements that create every table that fencepost uses in a database of yours.
///
/// Put them in a migration, and the application's role needs only `SELECT`, `INSERT`, `UPDATE`
/// and `DELETE` on the tables. They are safe to run twice. For SQLite they cover
/// [`transaction`](crate::transaction) alone, since `local:` keeps a database of its own.
///
/// ```
/// let sql = fencepost::schema("postgres://db.internal/shop".parse()?);
/// assert!(sql.contains("CREATE TABLE IF NOT EXISTS fencepost_tickets"));
/// # Ok::<_, fencepost::Error>(())
/// ```
pub fn schema(dialect: SqlDialect) -> String {
    tables(dialect)
}

/// A script that creates the tables of the store and of transactions, and nothing else.
pub(crate) fn tables(dialect: SqlDialect) -> String {
    match dialect {
        SqlDialect::Postgres => [transaction_tables::POSTGRES, store_tables::POSTGRES].join("\n"),
        SqlDialect::MySql => [transaction_tables::MYSQL, store_tables::MYSQL].join("\n"),
        SqlDialect::Sqlite => transaction_tables::SQLITE.to_owned(),
    }
}
