//! The SQL that creates fencepost's tables, for teams that manage their schemas themselves.

use std::str::FromStr;

use super::{store_tables, transaction_tables};
use crate::base::error::Error;

/// A kind of SQL database.
///
/// It parses from `postgres`, `postgresql`, `mysql`, `mariadb`, `sqlite` or `local`, or from a
/// URL with one of those schemes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SqlDialect {
    /// PostgreSQL.
    Postgres,
    /// MySQL and MariaDB.
    MySql,
    /// SQLite.
    Sqlite,
}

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
    match dialect {
        SqlDialect::Postgres => [transaction_tables::POSTGRES, store_tables::POSTGRES].join("\n"),
        SqlDialect::MySql => [transaction_tables::MYSQL, store_tables::MYSQL].join("\n"),
        SqlDialect::Sqlite => transaction_tables::SQLITE.to_owned(),
    }
}

impl FromStr for SqlDialect {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let scheme = text.split(':').next().unwrap_or_default();
        match scheme.trim().to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => Ok(Self::Postgres),
            "mysql" | "mariadb" => Ok(Self::MySql),
            "sqlite" | "local" => Ok(Self::Sqlite),
            // The text is not quoted, since a mistyped URL may start with anything.
            _ => Err(Error::invalid("only postgres, mysql, mariadb and sqlite have a schema")),
        }
    }
}
