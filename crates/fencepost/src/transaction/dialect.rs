//! Where the three databases' SQL and error codes differ.

use super::session::Cause;
use super::{schema, schemas};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

impl Dialect {
    /// A literal. Users' data reaches a statement only like this, in hex.
    pub(super) fn bytes(self, bytes: impl AsRef<[u8]>) -> String {
        match self {
            Self::Postgres => format!("decode('{}', 'hex')", hex::encode(bytes)),
            Self::MySql | Self::Sqlite => format!("x'{}'", hex::encode(bytes)),
        }
    }

    /// An expression for a binary column in hex.
    pub(super) fn hex(self, column: &str) -> String {
        match self {
            Self::Postgres => format!("encode({column}, 'hex')"),
            Self::MySql | Self::Sqlite => format!("hex({column})"),
        }
    }

    /// The database's time in milliseconds since 1970, whatever the session's time zone.
    pub(super) fn now(self) -> &'static str {
        match self {
            Self::Postgres => "(extract(epoch FROM statement_timestamp()) * 1000)::bigint",
            Self::MySql => "(timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(3)) DIV 1000)",
            Self::Sqlite => "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
        }
    }

    /// Ends a query for a row that this transaction has locked. At REPEATABLE READ, MySQL would
    /// otherwise answer from the snapshot, or take one that later reads are stuck with.
    pub(super) fn latest(self) -> &'static str {
        if self == Self::MySql { "FOR UPDATE" } else { "" }
    }

    /// Creates the tables that are missing, safely beside others who do the same.
    pub(super) fn creation(self) -> String {
        match self {
            Self::Postgres => schemas::creation(),
            Self::MySql => schema::MYSQL.into(),
            Self::Sqlite => schema::SQLITE.into(),
        }
    }

    /// The meaning of an SQLSTATE on PostgreSQL, and of an error number elsewhere.
    pub(super) fn cause(self, code: &str, message: &str) -> Cause {
        match (self, code) {
            (Self::Postgres, "40001" | "40P01") => Cause::Conflict,
            (Self::Postgres, "55P03" | "57014") => Cause::Timeout,
            (Self::Postgres, "42P01") => Cause::MissingTable,
            (Self::Postgres, "42501" | "28000" | "28P01") => Cause::Denied,
            (Self::Postgres, schemas::ELSEWHERE) => Cause::OtherSchema,
            (Self::Postgres, "25P03" | "25P04") => Cause::Disconnected,
            (Self::Postgres, _) if code.starts_with("08") || code.starts_with("57P") => {
                Cause::Disconnected
            }
            // 1020 is MariaDB's snapshot check, and 3101 Group Replication's.
            (Self::MySql, "1213" | "1020" | "3101") => Cause::Conflict,
            // The server has ended the transaction without the driver's knowing. The word is not
            // translated, and the same number also stands for a missing procedure.
            (Self::MySql, "1305") if message.contains("SAVEPOINT") => Cause::Conflict,
            (Self::MySql, "1193") => Cause::UnknownSetting,
            (Self::MySql, "1205" | "1969") => Cause::Timeout,
            (Self::MySql, "1146") => Cause::MissingTable,
            (Self::MySql, "1044" | "1045" | "1142" | "1143") => Cause::Denied,
            (Self::MySql, "1053" | "1927" | "4031") => Cause::Disconnected,
            // SQLITE_BUSY_SNAPSHOT and SQLITE_LOCKED, then the other forms of SQLITE_BUSY.
            (Self::Sqlite, "517" | "6" | "262") => Cause::Conflict,
            (Self::Sqlite, "5" | "261" | "773") => Cause::Timeout,
            (Self::Sqlite, "8") => Cause::Denied,
            (Self::Sqlite, "1") if message.starts_with("no such table") => Cause::MissingTable,
            (Self::Sqlite, "1") if message.starts_with("no such savepoint") => Cause::Conflict,
            _ => Cause::Other,
        }
    }
}
