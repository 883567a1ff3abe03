//! The kinds of database, and the expressions in which they differ.
//!
//! Statements are sent as plain text, which passes through any pooler and any driver. **Users'
//! data goes into that text only as integers and hexadecimal.**

use std::str::FromStr;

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

impl SqlDialect {
    /// A binary literal.
    pub(crate) fn bytes(self, bytes: impl AsRef<[u8]>) -> String {
        match self {
            Self::Postgres => format!(r"E'\\x{}'::bytea", hex::encode(bytes)),
            Self::MySql | Self::Sqlite => format!("x'{}'", hex::encode(bytes)),
        }
    }

    /// An expression for a binary column in hex.
    pub(crate) fn hex(self, column: &str) -> String {
        match self {
            Self::Postgres => format!("encode({column}, 'hex')"),
            Self::MySql | Self::Sqlite => format!("hex({column})"),
        }
    }

    /// An expression for the database's time in microseconds since 1970, whatever the session's
    /// time zone. It is read no sooner than the statement was sent.
    pub(crate) fn now_micros(self) -> &'static str {
        match self {
            Self::Postgres => "(date_part('epoch', statement_timestamp()) * 1000000)::bigint",
            Self::MySql => "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
            // Another driver's SQLite may be too old for `unixepoch('subsec')`.
            Self::Sqlite => {
                "(CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000)"
            }
        }
    }

    /// The same in milliseconds.
    pub(crate) fn now_millis(self) -> String {
        let divided_by = if self == Self::MySql { "DIV" } else { "/" };
        format!("({} {divided_by} 1000)", self.now_micros())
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
